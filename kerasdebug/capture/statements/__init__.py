"""Watches the statements of the user's own code inside one row."""
