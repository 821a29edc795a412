"""The command line, configs, the tuner, and the scripts and benchmarks."""
