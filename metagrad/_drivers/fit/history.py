"""`history.jsonl`: a line of figures for each report."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, named_leaves, require_arrays
from metagrad._store import files
from metagrad._store.arrays import on_host

NAME = "history.jsonl"


def line(step: int, seconds: float, outputs: PyTree, returned: PyTree) -> dict[str, Any]:
    """The mean of each scalar output, and all that the callback `returned`."""
    require_arrays(returned, "callback(...)")
    figures: dict[str, Any] = {"step": step, "seconds": round(seconds, 3)}
    with np.errstate(all="ignore"):
        for name, values in _real_leaves(outputs, "outputs"):
            if values.ndim == 1:
                figures[name] = _for_json(values.astype(np.float64).mean())
    return figures | {name: _for_json(x) for name, x in _real_leaves(returned, "callback")}


def cut(path: Path, committed: int, step: int) -> int:
    """Drop the lines that follow the save of `step`, and return the step of the last one left."""
    if not path.exists():
        return 0
    content = path.read_bytes()
    lines = content[:committed].splitlines(keepends=True)
    # A step is reported after it is saved, so its own line is the first beyond the save.
    lines += [x for x in content[committed:].splitlines(keepends=True)[:1] if _step_of(x) == step]
    files.cut(path, sum(map(len, lines)))
    return (_step_of(lines[-1]) or 0) if lines else 0


def _step_of(line: bytes) -> int | None:
    """The step that a line reports; None if a kill cut it short."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError):
        return None


def _real_leaves(tree: PyTree, root: str) -> list[tuple[str, np.ndarray]]:
    others = jax.dtypes.prng_key, jnp.complexfloating
    return [
        (name, on_host(leaf))
        for name, leaf in named_leaves(tree, root)
        if not any(jnp.issubdtype(jax.typeof(leaf).dtype, kind) for kind in others)
    ]


def _for_json(values: Any) -> Any:
    """Numbers or lists of them, with null for what JSON cannot spell."""
    if values.dtype.kind in "biu":
        return values.tolist()
    values = np.asarray(values, np.float64)
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
