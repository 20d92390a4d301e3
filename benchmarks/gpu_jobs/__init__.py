"""The jobs that `benchmarks/gpu.py` runs."""
