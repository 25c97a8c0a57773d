"""Reading and rewriting JAX programs. All that differs between versions of JAX is here."""
