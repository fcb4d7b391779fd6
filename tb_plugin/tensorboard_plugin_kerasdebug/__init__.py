"""The TensorBoard tab of kerasdebug."""
