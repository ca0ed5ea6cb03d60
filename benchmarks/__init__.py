"""The benchmark: `python -m benchmarks --help`. docs/benchmarking.md explains the method."""
