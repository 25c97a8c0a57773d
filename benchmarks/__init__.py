"""Benchmarks, on the public API and the commands alone.

`peers/` races other libraries, `speed/` times metagrad against itself, and `published/` reproduces
results from papers.
"""
