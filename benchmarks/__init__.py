"""Benchmarks, on the public API and the commands alone.

`peers/` races other libraries, `speed/` times metagrad against itself, and `published/` reproduces
results from papers. `python -m benchmarks.NAME` finds NAME in either of the last two.
"""

from pathlib import Path

__path__ += [str(Path(__file__).with_name(folder)) for folder in ("speed", "published")]
