"""Records, metrics, verdicts and reports. NumPy only."""
