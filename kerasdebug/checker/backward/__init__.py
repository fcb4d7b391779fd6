"""Compares each row's gradients, given the reference's inputs and output gradient."""
