"""Derivatives that must be right on every platform."""
