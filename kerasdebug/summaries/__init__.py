"""Turns tensors into summaries for TensorBoard's own dashboards."""
