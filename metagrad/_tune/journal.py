"""Keep the runs of `tune` in a directory."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metagrad._checks import PyTree
from metagrad._training import identity, records, storage
from metagrad._training.hosts import Hosts
from metagrad._training.manifest import TuneManifest, another_run

_RUNS = "runs.bin"


class Journal:
    """A row of arrays for each run. It refuses a directory whose search began otherwise."""

    def __init__(self, folder: Path, hosts: Hosts, like: PyTree, fresh: TuneManifest) -> None:
        self._folder, self._hosts, self._like = folder, hosts, like
        with hosts.jointly():
            saved = TuneManifest.read(folder) if TuneManifest.is_in(folder) else fresh
            if saved is fresh and (folder / _RUNS).exists():
                raise ValueError(f"{folder} has a {_RUNS} but no {fresh.NAME}. Choose another.")
        if saved.types != fresh.types:
            raise another_run(folder, identity.first_change(saved.types, fresh.types, "start"))
        if saved.space != fresh.space:
            raise another_run(folder, "`start` or `bounds` has other values")
        identity.require_same_programs(folder, saved.programs, fresh.programs)
        self._saved = saved
        with hosts.jointly():
            if hosts.leads and saved is fresh:
                saved.write(folder)

    def read(self) -> list[Any]:
        """The saved runs, each a tree like the one given."""
        types, structure = jax.tree.flatten(self._like)
        rows = (records.read_row(self._folder / _RUNS, i, types) for i in range(self._saved.runs))
        return [jax.tree.unflatten(structure, row) for row in rows]

    def add(self, run: PyTree) -> None:
        """Save one more."""
        path, known = self._folder / _RUNS, self._saved.files.get(_RUNS, storage.EMPTY)
        with self._hosts.jointly():
            if self._hosts.leads:
                path.touch()
                storage.cut(path, known[0])
                storage.append(path, records.as_row([np.asarray(x) for x in jax.tree.leaves(run)]))
                storage.flush(path)
                files = {_RUNS: storage.measure(path, known=known)}
                self._saved = dataclasses.replace(
                    self._saved, files=files, runs=self._saved.runs + 1
                )
                self._saved.write(self._folder)
