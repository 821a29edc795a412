"""An accelerated model on a mesh of ranks."""
