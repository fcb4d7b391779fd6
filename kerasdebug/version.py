"""The release number, read by setup.py and stored in every log."""

__version__ = "0.1.0"
