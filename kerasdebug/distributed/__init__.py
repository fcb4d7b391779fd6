"""Training on several devices and workers: what each holds, and how workers confer."""
