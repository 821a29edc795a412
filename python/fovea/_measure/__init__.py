"""Measuring attention: inputs, float64 answers, timers and reports.

The tuner, the command line and benchmarks/ all measure with it.
"""
