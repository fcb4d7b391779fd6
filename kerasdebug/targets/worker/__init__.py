"""Another Keras backend as one side. Keras has one backend per process, so it runs in a worker."""
