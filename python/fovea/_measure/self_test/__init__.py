"""Checking every kernel of a device against float64."""
