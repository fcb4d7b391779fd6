"""The `kerasdebug` command."""
