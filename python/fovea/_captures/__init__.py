"""Captures: a model's Q, K and V, recorded layer by layer and kept in a file."""
