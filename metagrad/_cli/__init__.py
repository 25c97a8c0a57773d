"""The command line: short, complete uses of the public API."""
