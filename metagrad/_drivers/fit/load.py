"""Read the state that `fit` saved."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, local_path, named_leaves
from metagrad._drivers.fit.directory import state_name
from metagrad._store import files, identity, manifest
from metagrad._store.arrays import is_key, placed_like, plain
from metagrad._store.manifest import FIT

_KEY_KINDS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def load(directory: str | os.PathLike[str], like: PyTree = None, *, best: bool = False) -> PyTree:
    """The latest state that `fit` saved in `directory`. The run may still be going.

    Args:
        directory: As given to `fit`, or a command's `--out`.
        like: A state of that run, such as its first, or the shapes of one. The result has its
            structure and placement. Without it, the result is nested dicts with string keys.
        best: Take the state that `fit(best=...)` kept.

    >>> import tempfile, metagrad as mg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     step = lambda state, x: ({"total": state["total"] + x}, None)
    ...     _ = mg.fit(step, {"total": 0}, mg.repeat(2, 5), directory=folder, progress=False)
    ...     int(load(folder)["total"])
    10
    """
    saved, leaves = _read_while_running(local_path(directory, "directory"), best)
    if like is None:
        return _nested([name for name, _ in saved["state"]], leaves)
    wanted = {name: list(np.shape(leaf)) for name, leaf in named_leaves(like, "state")}
    found = {name: _parsed(kind)[1] for name, kind in saved["state"]}
    if list(wanted.items()) != list(found.items()):
        raise ValueError(
            f"`like` is no state of the run in {directory}: from that to it, "
            f"{identity.first_change(found, wanted, 'state')}. Pass the state that the run began "
            "with, or leave `like` out."
        )
    return jax.tree.map(_placed, jax.tree.unflatten(jax.tree.structure(like), leaves), like)


def _read_while_running(path: Path, best: bool) -> tuple[dict[str, Any], list[Any]]:
    if manifest.kind_in(path) != FIT:
        raise FileNotFoundError(f"{path} holds no run. Pass the `directory` that `fit` was given.")
    while True:
        before = (path / FIT.manifest).read_bytes()
        try:
            return _read(path, best)
        except Exception:  # whatever Orbax makes of a state that a newer save has removed
            if (path / FIT.manifest).read_bytes() == before:
                raise


def _read(path: Path, best: bool) -> tuple[dict[str, Any], list[Any]]:
    saved = manifest.read(path, FIT)
    manifest.require_whole(path, saved["files"])
    if not saved["identity"]:
        raise ValueError(f"The run in {path} has saved nothing yet. Wait for its first save.")
    if best and not saved["best"]:
        raise ValueError(
            f"The run in {path} has kept no best state. Pass `best` to `fit`, or load the latest."
        )
    kinds = [_parsed(kind) for _, kind in saved["state"]]
    types = [
        jax.ShapeDtypeStruct(shape, "uint32" if name in _KEY_KINDS else jnp.dtype(name))
        for name, shape in kinds
    ]
    folder = path / state_name((saved["best"] if best else saved)["step"])
    arrays = files.read_arrays(folder, types)
    return saved, [_typed(array, name) for array, (name, _) in zip(arrays, kinds, strict=True)]


def _parsed(kind: str) -> tuple[str, list[int]]:
    """Undo `describe`."""
    dtype, bracket, shape = kind.partition("[")
    return dtype, json.loads(bracket + shape)


def _typed(array: np.ndarray, dtype: str) -> Any:
    if dtype in _KEY_KINDS:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=_KEY_KINDS[dtype])
    is_too_wide = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype  # with 64 bits off
    return array if is_too_wide else jnp.asarray(array)


def _placed(leaf: Any, like: Any) -> Any:
    if isinstance(like, jax.ShapeDtypeStruct) and like.sharding is not None:
        return jax.device_put(leaf, like.sharding)
    if not isinstance(like, jax.Array) or not like.committed or is_key(leaf) != is_key(like):
        return leaf
    return placed_like(np.asarray(plain(leaf)), like)


def _nested(names: list[str], leaves: list[Any]) -> PyTree:
    tree: dict[str, Any] = {}
    for name, leaf in zip(names, leaves, strict=True):
        *parents, last = name.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or last in node:
            raise ValueError(f"Two leaves of the state both spell {name}. Pass `like`.")
        node[last] = leaf
    return tree.get("state", {})
