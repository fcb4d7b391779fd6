"""Decides every verdict. NumPy only: it runs no model, and asks its rows for what it needs."""
