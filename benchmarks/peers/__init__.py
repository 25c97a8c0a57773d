"""metagrad against its PyTorch peers and hand-written JAX."""
