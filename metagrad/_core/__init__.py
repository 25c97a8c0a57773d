"""One optimizer step, one loop, and what is composed directly from them."""
