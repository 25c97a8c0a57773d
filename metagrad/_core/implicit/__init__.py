"""Derivatives by the implicit function theorem."""
