"""Finds where a run's first NaN began, by training its last steps again."""
