"""The sparse methods."""
