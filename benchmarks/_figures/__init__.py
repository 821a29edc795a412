"""The parts of benchmarks/figures.py."""
