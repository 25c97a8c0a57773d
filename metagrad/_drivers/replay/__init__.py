"""A meta-gradient driven from the host, with its states in host memory or on disk."""
