"""The parts of a training step that are no layers, as operations that any side can run."""
