"""The entry point `describe`."""
