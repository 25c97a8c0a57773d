"""PyTorch modules: exported to core ATen, and interpreted as JAX."""
