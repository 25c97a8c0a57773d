"""A run's directory: its lock, its identity, atomic saves, and older formats."""
