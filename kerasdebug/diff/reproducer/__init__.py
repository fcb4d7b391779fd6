"""Writes a fault as a short script that needs only Keras, and makes its input small."""
