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
from metagrad._jaxpr.traits import Trait
from metagrad._training.arrays import as_bytes, canonical
from metagrad._training.manifest import another_run

_PARTS = "the optimizer, the schedule or the loss"


def of_programs(*programs: Program, shared: PyTree = None) -> dict[str, Any]:
    """Checksums of `programs`, which only the same `software` is sure to reproduce."""
    spelling = Spelling(*programs)
    closed_over = [*jax.tree.leaves((programs, shared)), *spelling.arrays]
    arrays = {id(array): array for array in closed_over}  # programs share their large arrays
    checksums = {key: of_values(array) for key, array in arrays.items()}
    return {
        "software": software(any(program.has(Trait.MESH) for program in programs)),
        "operations": spelling.operations,
        "numbers": list(dict.fromkeys(spelling.numbers)),
        "order of numbers": zlib.crc32(" ".join(spelling.numbers).encode()),
        "arrays": [[describe(array), checksums[id(array)]] for array in closed_over],
    }


def of_derivatives(*programs: Program) -> int:
    """A checksum of backward passes. It shows a hook, a solver or a rule that no value does."""
    spelling = Spelling(*programs)
    return zlib.crc32(f"{spelling.operations} {spelling.numbers}".encode())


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
    if not (difference := other_numbers(saved, current) or _other_parts(saved, current)):
        return
    if is_certain(saved, current):
        raise another_run(folder, difference)
    warn_of(folder, difference, saved["software"])


def is_certain(saved: dict[str, Any], current: dict[str, Any]) -> bool:
    """Whether a difference must be the user's: no upgrade changes a number and no operation."""
    has_same_operations = saved["operations"] == current["operations"]
    has_other_numbers = saved["order of numbers"] != current["order of numbers"]
    # Another JAX may round the user's arrays otherwise, but another metagrad does not.
    libraries = {str(x["software"]).partition(", ")[2] for x in (saved, current)}
    has_other_arrays = saved["arrays"] != current["arrays"] and len(libraries) == 1
    is_changed = has_same_operations and (has_other_numbers or has_other_arrays)
    return saved["software"] == current["software"] or is_changed


def warn_of(folder: Path, difference: str, saved_with: str | None) -> None:
    """Say that a run resumes in spite of a difference."""
    warnings.warn(
        f"Resuming the run in {folder} although {difference}, because other software or hardware "
        f"may explain that: it was saved with {saved_with}. If a setting has changed, stop now "
        "and choose another directory.",
        stacklevel=3,
    )


def other_numbers(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Name the scalars or the array that have taken the place of others, if any."""
    was = [x for x in saved["numbers"] if x not in current["numbers"]]
    now = [x for x in current["numbers"] if x not in saved["numbers"]]
    if was and now:
        return f"{_PARTS} has other numbers ({', '.join(now[:3])} in place of {', '.join(was[:3])})"
    lost = {kind for kind, checksum in saved["arrays"] if [kind, checksum] not in current["arrays"]}
    for kind, checksum in current["arrays"]:
        if kind in lost and [kind, checksum] not in saved["arrays"]:
            return f"a {kind} that the run closes over has other values"
    return None


def _other_parts(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    if saved["operations"] != current["operations"]:
        return f"{_PARTS} does other operations"
    if saved["order of numbers"] != current["order of numbers"]:
        return f"{_PARTS} has other numbers"
    if saved["arrays"] != current["arrays"]:
        return "the run closes over other arrays"
    if saved.get("derivatives", current.get("derivatives")) != current.get("derivatives"):
        return "a hook, a solver or a custom rule gives another derivative"
    return None


def software(has_mesh: bool) -> str:
    """What may change a traced program when the user's code has not changed."""
    versions = [f"{name} {version(name)}" for name in ("jax", "optax", "flax")]
    devices = f"{jax.device_count()} x " * has_mesh + jax.devices()[0].device_kind
    return ", ".join([f"metagrad {_own_checksum():08x}", *versions, devices])


def precision() -> list[str]:
    """The precision of products, if one has been set."""
    chosen = jax.config.values["jax_default_matmul_precision"]
    return [f"precision {chosen}"] if chosen else []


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
