"""Statistics of tensors, loss averages and pictures. NumPy only."""
