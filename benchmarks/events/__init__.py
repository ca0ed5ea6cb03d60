"""What users see when workers come and go or the network fails: `python -m benchmarks events --help`."""
