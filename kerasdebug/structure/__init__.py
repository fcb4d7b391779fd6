"""Models as graphs and text."""
