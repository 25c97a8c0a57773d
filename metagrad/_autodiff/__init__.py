"""Jaxpr rewriting and custom derivative rules: the only user of JAX's extension APIs."""
