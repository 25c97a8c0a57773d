"""Loops that are driven from the host, and can resume."""
