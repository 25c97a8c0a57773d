"""Training driven from the host: progress, callbacks, saving and resuming."""
