"""Save a run into a directory, and resume it from there.

A save only adds: a new state folder, and rows at the ends of files. Replacing the manifest then
commits it, so a kill at any moment leaves the earlier save whole. Of several processes, all read
and only the first writes.
"""

import contextlib
import dataclasses
import json
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metagrad._checks import local_path
from metagrad._core.loop.loop import Leaves
from metagrad._jaxpr.traits import Trait
from metagrad._training import fingerprint, history, identity, manifest, storage
from metagrad._training.arrays import as_bytes, on_host, placed_like, plain
from metagrad._training.batches import Streamed
from metagrad._training.blocks import Blocks
from metagrad._training.hosts import Hosts
from metagrad._training.manifest import FitManifest, state_name

_STATE = re.compile(r"state-\d+(\.orbax-checkpoint-tmp.*)?")
_OUTPUTS = re.compile(r"outputs-\d+\.bin")


class Directory:
    """The saves of one run. Nothing is written until the run there is known to be this one."""

    def __init__(self, path: Path, blocks: Blocks, hosts: Hosts, settings: dict[str, Any]) -> None:
        self.path = path
        self.saved = FitManifest()
        self.reported = 0  # the step of the history's last line
        self._blocks, self._hosts = blocks, hosts
        loop = blocks.untuned_loop()
        self._programs = identity.of_programs(loop.step, loop.load, shared=loop.fixed)
        self._calls_host = loop.step.has(Trait.CALLBACK) or loop.load.has(Trait.CALLBACK)
        self._fingerprinter = fingerprint.Fingerprinter(blocks)
        self._identity: dict[str, Any] = {
            "settings": settings,
            "state": identity.of_types(blocks.state_types, "state"),
            "outputs": identity.of_types(blocks.output_types, "outputs"),
        }

    def resume(self, rows: list[np.ndarray]) -> Leaves:
        """Return the saved carry, and read the outputs so far into `rows`."""
        with self._hosts.jointly():
            if self._hosts.leads and not FitManifest.is_in(self.path):
                self._begin()
        self._hosts.require_shared(self.path / FitManifest.NAME)
        with self._hosts.jointly():
            self.saved = FitManifest.read(self.path)
        self._hosts.require_same(self.saved.step, "directories")
        carry = self._blocks.initial
        if self.saved.step:
            self._require_same_kind()
            carry = self._read_state()
            self._require_same_computation(carry)
            for index, leaf in enumerate(rows):
                with (self.path / _outputs_name(index)).open("rb") as file:
                    file.readinto(as_bytes(leaf[: self.saved.step]))
        with self._hosts.jointly():
            if self._hosts.leads:
                self._drop_uncommitted()
        self.reported = int(self._hosts.gather(self.reported)[0, 0])
        return carry

    def _begin(self) -> None:
        if found := [*self._entries(_STATE), *self._entries(_OUTPUTS), *self._history()]:
            raise manifest.damaged(self.path, f"it has {found[0].name} but no {FitManifest.NAME}")
        self.saved.write(self.path)

    def save(self, step: int, carry: Leaves, rows: list[np.ndarray], seconds: float) -> None:
        """Commit the state after `step` steps, and the outputs up to there."""
        if step == self.saved.step:
            return
        arrays = list(map(on_host, jax.tree.leaves(plain(self._blocks.state(carry)))))
        saved = FitManifest(
            step=step,
            seconds=seconds,
            fingerprint=self._fingerprinter.take(step, carry),
            environment=fingerprint.environment(),
            programs=self._programs,
            best=self.saved.best,
            **self._identity,
        )
        with self._hosts.jointly():
            files = self._write(step, arrays, rows) if self._hosts.leads else {}
            self._commit(dataclasses.replace(saved, files=self.saved.files | files))

    def mark(self, **fields: Any) -> None:
        """Note that the saved state is the best so far, or that the run stops there."""
        with self._hosts.jointly():
            self._commit(dataclasses.replace(self.saved, **fields))

    def _commit(self, saved: FitManifest) -> None:
        kept = _kept_states(saved)
        files = {
            name: extent
            for name, extent in saved.files.items()
            if not name.startswith("state-") or name.partition("/")[0] in kept
        }
        saved = dataclasses.replace(saved, files=files)
        if self._hosts.leads:
            saved.write(self.path)
        self.saved = saved
        if self._hosts.leads:
            self._drop_other_states()

    def _write(
        self, step: int, arrays: list[np.ndarray], rows: list[np.ndarray]
    ) -> dict[str, storage.Extent]:
        folder = self.path / state_name(step)
        storage.write_arrays(folder, arrays)
        written = [*self._history(), *sorted(folder.rglob("*")), *self.path.glob(folder.name)]
        for index, leaf in enumerate(rows):
            written.append(self.path / _outputs_name(index))
            storage.append(written[-1], as_bytes(leaf[self.saved.step : step]))
        files = {}
        for path in (*written, self.path):
            storage.flush(path)
            if path.is_file():
                name = path.relative_to(self.path).as_posix()
                files[name] = storage.measure(path, known=self._committed(name))
        return files

    def report(self, figures: dict[str, Any]) -> None:
        """Add a line to the history."""
        if self._hosts.leads:
            storage.append(self.path / history.NAME, f"{json.dumps(figures)}\n".encode())
        self.reported = figures["step"]

    def _require_same_kind(self) -> None:
        for field, current in self._identity.items():
            saved = getattr(self.saved, field)
            if saved != current:
                raise manifest.another_run(self.path, identity.first_change(saved, current, field))
        if self.saved.step > self._blocks.steps:
            raise ValueError(
                f"The run in {self.path} has taken {self.saved.step} steps, but only "
                f"{self._blocks.steps} are asked for. Ask for at least as many, or choose "
                "another directory. It was left untouched."
            )

    def _require_same_computation(self, carry: Leaves) -> None:
        """Equal programs settle it. Otherwise, what a step does has a say."""
        saved, current = self.saved.programs, self._programs
        if saved and self.saved.environment is None:  # the user says that the machine has changed
            saved = saved | {"software": None}
        is_same = bool(saved) and saved | {"software": ""} == current | {"software": ""}
        is_certain = bool(saved) and identity.is_certain(saved, current)
        of_steps = self._calls_host or not (is_same or is_certain)
        difference = self._other_behaviour(carry, of_steps)
        if difference and self.saved.environment == fingerprint.environment():
            raise self._refusal(difference)
        if saved and (is_certain or identity.other_numbers(saved, current)):
            identity.require_same_programs(self.path, saved, current)
        if difference:
            identity.warn_of(self.path, difference, self.saved.environment)

    def _other_behaviour(self, carry: Leaves, of_steps: bool) -> str | None:
        step, saved = self.saved.step, self.saved.fingerprint
        if (current := self._fingerprinter.take(step, carry)) == saved:
            return None
        again = fingerprint.Fingerprinter(self._blocks).take(step, carry)
        return fingerprint.difference(saved, current, again, of_steps=of_steps)

    def _refusal(self, difference: str) -> ValueError:
        error = manifest.another_run(self.path, difference)
        if isinstance(self._blocks.batches, Streamed):
            error.add_note("Seed the stream so that it repeats, or use `replay=False` throughout.")
        error.add_note(
            f'If only the machine has changed, set "environment" to null in {FitManifest.NAME}.'
        )
        return error

    def _read_state(self) -> Leaves:
        blocks = self._blocks
        like = jax.tree.leaves(plain(blocks.state(blocks.initial)))
        arrays = blocks.carry_of(storage.read_arrays(self.path / state_name(self.saved.step), like))
        return jax.tree.map(placed_like, arrays, blocks.initial)

    def _drop_uncommitted(self) -> None:
        """Remove what a killed run wrote after its last save."""
        self._drop_other_states()
        for path in self._entries(_OUTPUTS):
            storage.cut(path, self._committed(path.name)[0])
        for path in self._history():
            content, size = path.read_bytes(), self._committed(path.name)[0]
            lines = content[:size].splitlines(keepends=True)
            # A step is reported after it is saved, so its own line is the first beyond the save.
            following = content[size:].splitlines(keepends=True)[:1]
            lines += [line for line in following if history.step_of(line) == self.saved.step]
            storage.cut(path, sum(map(len, lines)))
            self.reported = (history.step_of(lines[-1]) or 0) if lines else 0

    def _drop_other_states(self) -> None:
        for path in self._entries(_STATE):
            if path.name not in _kept_states(self.saved):
                shutil.rmtree(path)

    def _committed(self, name: str) -> storage.Extent:
        return self.saved.files.get(name, storage.EMPTY)

    def _entries(self, pattern: re.Pattern[str]) -> list[Path]:
        return [path for path in self.path.iterdir() if pattern.fullmatch(path.name)]

    def _history(self) -> list[Path]:
        return list(self.path.glob(history.NAME))


@contextlib.contextmanager
def opened(directory: Any, blocks: Blocks, hosts: Hosts, settings: Any) -> Iterator[Directory]:
    """Check the arguments of `fit`, and hold the directory for this run alone."""
    path = local_path(directory, "directory")
    try:
        if not isinstance(settings, Mapping | None):
            raise TypeError(f"it is a {type(settings).__name__}")
        settings = json.loads(json.dumps(dict(settings or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`settings` must be a dict of JSON values ({error}). Convert them, as with `float`."
        ) from error
    hosts.require_same(zlib.crc32(json.dumps(settings, sort_keys=True).encode()), "`settings`")
    with hosts.holding(path):
        yield Directory(path, blocks, hosts, settings)


def _kept_states(saved: FitManifest) -> set[str]:
    return {state_name(saved.step), state_name(saved.best.get("step", saved.step))}


def _outputs_name(index: int) -> str:
    return f"outputs-{index}.bin"
