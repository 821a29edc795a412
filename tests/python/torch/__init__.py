"""fovea as a PyTorch library: its API, tracing, streams and the drop-in functions."""
