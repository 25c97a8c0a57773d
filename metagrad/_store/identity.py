"""Know a run by what it computes, and judge whether a saved one is the same."""

import functools
import importlib.metadata
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, describe, named_leaves
from metagrad._jaxpr.digest import Digest
from metagrad._jaxpr.sources import source_of
from metagrad._jaxpr.traits import Trait
from metagrad._rules.exact import trace_as_written
from metagrad._store.arrays import as_bytes, canonical, checksum
from metagrad.config import outlining

BY_SETTINGS = "known by its settings"  # in place of a digest
_TRACERS_OF_CODE = "jax", "optax", "flax", "equinox", "torch", "transformers"
_FOLD, _ROUNDING = 4093, 1e-5


class Difference(NamedTuple):
    """Why a saved run may be another. If that is not certain, only computing it again can tell."""

    what: str
    is_certain: bool


class Identity:
    """The digest of `run(*args)` as the user wrote it, with the values that it reads.

    `exact` and `computed` are further trees by name. Another processor may round the latter
    otherwise. `record` is what a directory stores.
    """

    def __init__(
        self,
        run: Callable[..., PyTree],
        *args: PyTree,
        exact: Mapping[str, PyTree] | None = None,
        computed: Mapping[str, PyTree] | None = None,
    ) -> None:
        with outlining():
            program = trace_as_written(run, *args)
        digest = Digest(program.code.jaxpr, program.closure)
        named = [x for root, tree in (computed or {}).items() for x in named_leaves(tree, root)]
        self._array_names = [*(name for name, _ in named), *digest.arrays]
        self._first_use, self.calls_host = digest.first_use, digest.calls_host
        self.record: dict[str, Any] = {
            "program": digest.value,
            "software": _software(program.has(Trait.MESH)),
            "numbers": [name for kind, name in digest.first_use if kind == "numbers"],
            "operations": sorted(name for kind, name in digest.first_use if kind == "operations"),
            "values": {name: checksum(tree) for name, tree in (exact or {}).items()},
            "arrays": list(map(_summary, [*(leaf for _, leaf in named), *digest.arrays.values()])),
        }

    def difference(self, saved: dict[str, Any]) -> Difference | None:
        """The gravest way in which the run with the record `saved` differs from this one."""
        return max(self._differences(saved), key=lambda found: found.is_certain, default=None)

    def _differences(self, saved: dict[str, Any]) -> Iterator[Difference]:
        now = self.record
        for name, value in saved["values"].items():
            if now["values"][name] != value:
                yield Difference(f"{name} holds other values", True)
        if saved["program"] not in (now["program"], BY_SETTINGS):
            yield self._other_program(saved)
        yield from self._other_arrays(saved["arrays"], saved["program"] == now["program"])
        if self.calls_host:
            yield Difference("it calls Python code, whose results no trace shows", False)

    def _other_program(self, saved: dict[str, Any]) -> Difference:
        now = self.record
        if saved["program"] is None:
            return Difference("an earlier release of metagrad saved it", False)
        gone = [x for x in saved["numbers"] if x not in now["numbers"]]
        new = [x for x in now["numbers"] if x not in saved["numbers"]]
        added = [x for x in now["operations"] if x not in saved["operations"]]
        is_same_software = saved["software"] == now["software"]
        # An upgrade may spell the same code otherwise, but hardly changes numbers alone.
        if gone and new and (is_same_software or saved["operations"] == now["operations"]):
            swapped = f"{', '.join(new[:3])} in place of {', '.join(gone[:3])}"
            return Difference(f"it has other numbers ({swapped}){self._at('numbers', new)}", True)
        if not is_same_software:
            return Difference(f"it was saved with other software ({saved['software']})", False)
        where = self._at("operations", added) or self._at("numbers", new)
        return Difference(f"its loss, optimizer or a derivative rule has changed{where}", True)

    def _other_arrays(self, saved: list[list[Any]], is_aligned: bool) -> Iterator[Difference]:
        now = self.record["arrays"]
        checksums, saved_checksums = ({tuple(x[:2]) for x in arrays} for arrays in (now, saved))
        gone = [was for was in saved if tuple(was[:2]) not in checksums]
        for index, (name, summary) in enumerate(zip(self._array_names, now, strict=True)):
            if is_aligned:
                replaced = [saved[index]] * (saved[index][:2] != summary[:2])
            else:
                is_new = tuple(summary[:2]) not in saved_checksums
                replaced = [was for was in gone if is_new and was[0] == summary[0]]
            if replaced:
                what = f"{name} has other values"
                if ("arrays", name) in self._first_use:
                    what = f"it reads other data or weights{self._at('arrays', [name])}"
                yield Difference(what, not any(_may_be_rounding(x, summary) for x in replaced))

    def _at(self, kind: str, names: list[str]) -> str:
        equation = self._first_use[kind, names[0]] if names else None
        source = equation and source_of(equation)
        return f", in {source}" if source else ""


def types_of(tree: PyTree, root: str) -> list[list[Any]]:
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


def _summary(leaf: Any) -> list[Any]:
    """An array's type and CRC-32, and for floats two sums that rounding hardly moves."""
    flat = canonical(leaf).reshape(-1)
    summary: list[Any] = [describe(leaf), zlib.crc32(as_bytes(flat))]
    if not jnp.issubdtype(flat.dtype, jnp.floating):
        return summary
    whole = flat.size - flat.size % _FOLD
    with np.errstate(all="ignore"):
        folded = flat[:whole].reshape(-1, _FOLD).sum(0, np.float64)
        folded[: flat.size - whole] += flat[whole:].astype(np.float64)
        folded = np.where(np.abs(folded) < 1e100, folded, 0)
    weights = np.sin(np.arange(1.0, _FOLD + 1) ** 2)
    return [*summary, float(np.linalg.norm(folded)), float(folded @ weights)]


def _may_be_rounding(was: list[Any], now: list[Any]) -> bool:
    pairs = zip(was[2:], now[2:], strict=False)  # older formats have no sums
    return len(now) > 2 and all(abs(a - b) <= _ROUNDING * now[2] for a, b in pairs)


def _software(has_mesh: bool) -> str:
    """What may change a traced program when the user's code has not changed."""
    found = (x for name in _TRACERS_OF_CODE for x in importlib.metadata.distributions(name=name))
    devices = f"{jax.device_count()} x " * has_mesh + jax.devices()[0].device_kind
    return ", ".join([_own_version(), *(f"{x.name} {x.version}" for x in found), devices])


@functools.cache
def _own_version() -> str:
    """Installs from git differ while the version stays the same."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"metagrad {zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"
