"""A run's directory, and the one policy for what is found in it.

The same run resumes. Another is refused. If it cannot be told which, the caller computes the
saved part again, and `confirm` decides. Nothing is written before that is settled.

A save only adds files, or bytes at their ends. Replacing the manifest then commits it, so a kill
at any moment leaves the earlier save whole. Of several processes, all read and the first writes.
"""

import collections
import contextlib
import errno
import json
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, local_path, named_leaves
from metagrad._store import files, manifest
from metagrad._store.arrays import on_host, plain
from metagrad._store.hosts import Hosts
from metagrad._store.identity import Identity, first_change
from metagrad._store.manifest import Kind


class Saving:
    """The checked arguments `directory`, `settings` and `assume_same`."""

    def __init__(self, directory: Any, settings: Any, assume_same: bool) -> None:
        self.path = None if directory is None else local_path(directory, "directory")
        self.assume_same = assume_same
        try:
            if not isinstance(settings, Mapping | None):
                raise TypeError(f"it is a {type(settings).__name__}")
            self.settings = json.loads(json.dumps(dict(settings or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"`settings` must be a dict of JSON values ({error}). Convert them, as by `float`."
            ) from error

    @contextlib.contextmanager
    def opened(
        self, kind: Kind, hosts: Hosts, identity: Identity, **facts: Any
    ) -> Iterator["Store"]:
        """Hold the directory for this run alone. Its `facts` are pairs that may never change."""
        assert self.path is not None
        hosts.require_same(_spelled(self.settings), "`settings`")
        with contextlib.ExitStack() as stack:
            with hosts.jointly():
                if hosts.leads:
                    stack.enter_context(files.locked(self.path))
            facts = {"settings": self.settings, **facts}
            yield Store(self.path, kind, hosts, identity, facts, self.assume_same)


class Store:
    """The saves of one run.

    Attributes:
        saved: The fields of the last commit. Empty for a new run.
        files: The good part of each file that it lists.
        is_doubted: Whether the saved part must be computed again, for `confirm`, before `adopt`.
    """

    def __init__(
        self,
        path: Path,
        kind: Kind,
        hosts: Hosts,
        identity: Identity,
        facts: dict[str, Any],
        assume_same: bool,
    ) -> None:
        self.path, self.hosts, self.assume_same, self._kind = path, hosts, assume_same, kind
        self._header = facts | {"identity": identity.record}
        fields = self._read()
        self.files: dict[str, files.Extent] = fields.pop("files")
        self.saved: dict[str, Any] = fields if fields["identity"] else {}
        for name, current in facts.items():
            if (was := self.saved.get(name, current)) != current:
                raise self.refusal(first_change(was, current, name), can_be_waived=False)
        self._difference = identity.difference(fields["identity"]) if self.saved else None
        self.is_doubted = self._difference is not None and not assume_same
        if self._difference and self.is_doubted and self._difference.is_certain:
            raise self.refusal(self._difference.what)

    def _read(self) -> dict[str, Any]:
        path, kind = self.path, self._kind
        with self.hosts.jointly():
            if (found := manifest.kind_in(path)) not in (None, kind):
                raise ValueError(
                    f"{path} holds a run of `{found and found.writer}`, so `{kind.writer}` cannot "
                    "use it. Choose another directory. It was left untouched."
                )
            if self.hosts.leads and not found:
                if stray := self.entries():
                    raise manifest.damaged(path, f"it has {stray[0].name} but no {kind.manifest}")
                manifest.write(path, kind, {"identity": None, "files": {}})
        self.hosts.require_shared(path / kind.manifest)
        with self.hosts.jointly():
            fields = manifest.read(path, kind)
            manifest.require_whole(path, fields["files"])
        self.hosts.require_same(_spelled(fields), "directories")
        return fields

    def refusal(self, difference: str, *, can_be_waived: bool = True) -> ValueError:
        """The error for a directory that belongs to another run."""
        return ValueError(
            f"{self.path} holds another run: {difference}. Choose another directory, or go back to "
            "the code, data and settings that began it. It was left untouched."
            + " If you know that it is the same run, pass `assume_same=True`."
            * can_be_waived
        )

    def require_same(self, name: str, current: Any, difference: str) -> None:
        """Refuse the run if a saved field has changed, unless the user vouches for it."""
        if self.saved[name] != current and not self.assume_same:
            raise self.refusal(difference)

    def announce_doubt(self, work: str, *, is_possible: bool = True) -> None:
        """Say why `work` is done again, or refuse the run if it cannot be."""
        assert self._difference is not None
        if not is_possible:
            raise self.refusal(f"{self._difference.what}, and {work} cannot be computed again")
        if self.hosts.leads:
            print(
                f"Computing {work} in {self.path} again, to see if this is the same run: "
                f"{self._difference.what}. To skip that, pass `assume_same=True`.",
                file=sys.stderr,
            )

    def confirm(self, saved: PyTree, again: PyTree, root: str) -> None:
        """Refuse the run unless what was computed `again` is what was `saved`, but for rounding."""
        leaves = [(name.lstrip("/"), on_host(x)) for name, x in named_leaves(plain(saved), root)]
        sizes = collections.defaultdict(list)
        for name, was in leaves:
            sizes[*name.split("/")[:2]].append(_largest(was))
        for (name, was), now in zip(leaves, jax.tree.leaves(plain(again)), strict=True):
            # A leaf may be all rounding error, as a bias before a norm is, so its siblings count.
            if not is_close(was, on_host(now), np.median(sizes[*name.split("/")[:2]])):
                raise self.refusal(f"computed again, {name} has other values")

    def adopt(self, **progress: Any) -> None:
        """Note that the saved run is this one, so that the next call need not ask."""
        self.is_doubted = False
        if self.saved and (self._difference or self.assume_same):
            with files.unless_read_only():
                self.commit(**progress)

    def commit(self, names: Collection[str] | None = None, **progress: Any) -> None:
        """Make `progress`, with the files of these `names`, the point to resume from."""
        before, saved = self.files, self.saved | self._header | progress
        listed = before if names is None else {x: before.get(x, files.EMPTY) for x in names}
        with self.writing() as is_mine:
            if is_mine:
                paths = [self.path / name for name in names or ()]
                for path in {*paths, *(path.parent for path in paths)}:
                    files.flush(path)
                for name in names or ():
                    listed[name] = files.measure(self.path / name, known=listed[name])
                manifest.write(self.path, self._kind, saved | {"files": listed})
            self.saved, self.files = saved, listed
            for name in _tops(before) - _tops(listed) if is_mine else ():
                _remove(self.path / name)

    def clear(self) -> None:
        """Forget a run that has failed, so that it binds nobody."""
        with self.writing() as is_mine:
            if is_mine:
                manifest.write(self.path, self._kind, {"identity": None, "files": {}})
        self.saved, self.files = {}, {}
        self.tidy()

    def tidy(self, spared: Collection[str] = ()) -> None:
        """Remove what a killed run wrote after its last save."""
        with self.writing() as is_mine:
            for path in self.entries() if is_mine else ():
                if path.name not in {*spared, *_tops(self.files)}:
                    _remove(path)
                elif path.name not in spared and path.is_file():
                    files.cut(path, self.files[path.name][0])

    def append(self, name: str, content: bytes | memoryview) -> None:
        """Add to the end of a file."""
        with self.writing() as is_mine:
            if is_mine:
                files.append(self.path / name, content)

    def entries(self) -> list[Path]:
        """The run's files and folders, beside the manifest."""
        return [x for x in self.path.iterdir() if re.fullmatch(self._kind.entries, x.name)]

    @contextlib.contextmanager
    def writing(self) -> Iterator[bool]:
        """Yield whether this process is the one to write. All wait for it."""
        try:
            with self.hosts.jointly():
                yield self.hosts.leads
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            remedy = "Free some space and make the same call: it resumes from the last save"
            message = f"The disk that holds {self.path} is full. {remedy}"
            raise OSError(error.errno, message) from error


def is_close(was: Any, now: Any, least_size: float = 0) -> bool:
    """Whether two arrays differ by no more than another order of operations explains."""
    if not jnp.issubdtype(was.dtype, jnp.inexact):
        return np.array_equal(was, now)
    share = max(4 * float(jnp.finfo(was.dtype).eps), 1e-6 if was.real.itemsize == 8 else 1e-3)
    was, now = (x.astype(np.result_type(np.float32, x.dtype)) for x in (was, now))
    return np.allclose(was, now, 0, share * max(_largest(was), least_size), equal_nan=True)


def _largest(array: Any) -> float:
    is_inexact = jnp.issubdtype(array.dtype, jnp.inexact)
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if is_inexact else 0.0


def _spelled(fields: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(json.dumps(fields, sort_keys=True).encode(), np.uint8)


def _tops(names: Collection[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()
