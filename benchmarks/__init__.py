"""The benchmark: `python -m benchmarks --help`. docs/benchmarks.md explains the method."""
