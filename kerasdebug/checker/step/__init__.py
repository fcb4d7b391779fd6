"""Runs the rest of a training step on both sides: layer state, losses, updates and metrics."""
