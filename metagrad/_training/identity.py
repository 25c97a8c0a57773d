"""Know a run by what it computes: its programs, and the values that they close over."""

import functools
import importlib.metadata
import warnings
import zlib
from pathlib import Path
from typing import Any

import jax

from metagrad._checks import PyTree, describe, named_leaves
from metagrad._jaxpr.program import Program
from metagrad._jaxpr.spelling import Spelling
from metagrad._training.arrays import as_bytes, canonical
from metagrad._training.manifest import another_run
from metagrad.config import is_tuning


def of_programs(*programs: Program) -> dict[str, Any]:
    """Checksums of `programs`, which only the same `software` is sure to reproduce."""
    spelling = Spelling(*programs)
    closed_over = [*jax.tree.leaves(programs), *spelling.arrays]
    arrays = {id(array): array for array in closed_over}  # programs share their large arrays
    checksums = {key: of_values(array) for key, array in arrays.items()}
    return {
        "software": software(),
        "operations": spelling.operations,
        "numbers": list(dict.fromkeys(spelling.numbers)),
        "order of numbers": zlib.crc32(" ".join(spelling.numbers).encode()),
        "arrays": [[describe(array), checksums[id(array)]] for array in closed_over],
    }


def of_values(tree: PyTree) -> int:
    """One CRC-32 of all leaves. If they are split among processes, all of those must ask."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(as_bytes(canonical(leaf)), total)
    return total


def of_types(tree: PyTree, root: str) -> list[list[str]]:
    """Each leaf's path and type."""
    return [[name, describe(leaf)] for name, leaf in named_leaves(tree, root)]


def first_change(saved: Any, current: Any, field: str) -> str:
    """Say how two unequal dicts or lists of pairs differ."""
    saved, current = dict(saved), dict(current)
    for name in saved | current:
        was, now = saved.get(name, "absent"), current.get(name, "absent")
        if was != now:
            return f"{name} was {was} and is now {now}"
    return f"the leaves of the {field} are in another order"


def require_same_programs(folder: Path, saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuse other programs, or warn if other software may have traced the same code that way."""
    if not (difference := _difference(saved, current)):
        return
    if saved["software"] == current["software"]:
        raise another_run(folder, difference)
    warnings.warn(
        f"Resuming the run in {folder} although {difference}, because other software may explain "
        f"that: it was saved with {saved['software']}. If a setting has changed, stop now and "
        "choose another directory.",
        stacklevel=2,
    )


def _difference(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    if saved["operations"] != current["operations"]:
        return "the optimizer, the schedule or the loss does other operations"
    if saved["order of numbers"] != current["order of numbers"]:
        was = [x for x in saved["numbers"] if x not in current["numbers"]]
        now = [x for x in current["numbers"] if x not in saved["numbers"]]
        numbers = f" ({', '.join(now[:3])} in place of {', '.join(was[:3])})" if was and now else ""
        return f"the optimizer, the schedule or the loss has other numbers{numbers}"
    for before, after in zip(saved["arrays"], current["arrays"], strict=False):
        if before != after:
            return f"a {after[0]} that the run closes over has other values"
    return None


def software() -> str:
    """What may change a traced program when the user's code has not changed."""
    versions = [f"{name} {version(name)}" for name in ("jax", "optax", "flax")]
    return ", ".join([f"metagrad {_own_checksum():08x}", *versions, f"tuning {is_tuning()}"])


def version(package: str) -> str:
    """The installed version of a package."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


@functools.cache
def _own_checksum() -> int:
    """Installs from git differ while the version stays the same."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))
