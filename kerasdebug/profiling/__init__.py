"""Records a trace of some training steps, and reads each layer's time from it."""
