"""Finds the fewest layers to keep in float32, and writes the model that keeps them."""
