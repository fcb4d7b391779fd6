"""Decides every verdict. It uses NumPy only, runs no model, and asks its rows for what it needs.

Start with `forward.py`. docs/development.md has a map, and says how to add a rule.
"""
