"""Benchmarks through PyTorch: `python -m kingpost.bench.pytorch --help`."""
