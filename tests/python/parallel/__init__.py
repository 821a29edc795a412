"""Attention and models sharded over several ranks."""
