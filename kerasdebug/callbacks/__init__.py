"""Keras callbacks. They decide when to look, and nothing else."""
