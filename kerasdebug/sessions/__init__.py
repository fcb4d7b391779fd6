"""Sees inside the training runs of a TensorFlow 1 graph, and checks them. Imports no Keras."""
