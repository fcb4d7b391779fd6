"""Runs one check: both sides, the own and carried passes, and the second looks."""
