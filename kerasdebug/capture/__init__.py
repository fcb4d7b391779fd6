"""Sees inside a running model."""
