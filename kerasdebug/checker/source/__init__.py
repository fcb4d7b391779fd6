"""Finds the line of code at which a faulty row goes wrong."""
