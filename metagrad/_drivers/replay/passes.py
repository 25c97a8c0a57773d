"""The two passes of a replay.

State t is the one after t steps. The measurement is the last thing to read a state, so each group
of measurements passes through states `steps`, ..., 0. What to do next follows from what is stored
and how far each group is, which makes every moment one to resume from.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from metagrad._drivers.replay import repeats
from metagrad._drivers.replay.programs import Programs
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.shelves import DIGESTS, SKETCHES, InMemory, OnDisk
from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.memory import return_freed_memory
from metagrad._jaxpr.slopes import Sparse
from metagrad._jaxpr.traits import Trait
from metagrad._rules.revolve import first_leg
from metagrad._store.arrays import on_host, placed

_DIGEST = [jax.ShapeDtypeStruct((), np.uint32)]
# A step of pure JAX fails to repeat itself only through the hardware, which then does so often.
_SPOT_CHECK_EVERY = 32
_LARGE_BYTES = 2**27


class RoundsOtherwise(Exception):
    """An earlier process stored states that this one does not repeat bit for bit."""


class NotFinite(Exception):
    """A measurement or its gradient is not finite, for a reason that is yet to be found."""


class Passes:
    """A replay in progress. If it `traces_faults`, it checks each step for NaN and infinities."""

    def __init__(
        self, programs: Programs, rows: Rows, shelf: InMemory | OnDisk, check_finite: bool
    ) -> None:
        self._programs, self._rows, self._shelf = programs, rows, shelf
        self._check_finite, self.traces_faults = check_finite, False
        self.slots = 0
        self.on_trained: Callable[[Arrays], None] | None = None  # gets the last state
        self.stored: list[int] = []  # in order; state 0 is made again, and is never among them
        self.latest: int | None = None  # a state that a save kept beside those
        self.remaining: list[int] = []  # per group, how many states it has yet to pass
        self.seen = 0  # how many states have their digest on the shelf
        self._has_sketches = not programs.repeats_exactly
        self._inherited = 0  # how many of those an earlier process left
        self._hand: tuple[int, Arrays] | None = None  # the state being worked on
        self._active: tuple[int, jax.Array, Sparse] | None = None  # a group, on the device
        self._parked: dict[int, str] = {}  # the record of each group's values and cotangent

    def resume(self, saved: dict[str, Any], shelf: OnDisk) -> None:
        """Go on from a save. A state that has gone is computed again."""
        self.stored = [step for step in saved["stored"] if (shelf.path / _state(step)).exists()]
        self.latest = saved["latest"] if (shelf.path / _latest(saved["latest"])).exists() else None
        self.remaining = list(saved["remaining"])
        self.seen = self._inherited = shelf.store.files.get(DIGESTS, (0, 0))[0] // 4
        if self.seen:
            self._has_sketches = SKETCHES in shelf.store.files
        self._parked = {
            group: _cotangent(group, left)
            for group, left in enumerate(self.remaining)
            if 0 < left <= self._rows.steps
        }

    def confirm(self, shelf: OnDisk) -> None:
        """Train up to the last stored state again. Those stored are kept if every bit agrees."""
        programs, last = self._programs, max([self.latest or 0, *self.stored])
        carry, is_exact = programs.start(), last > 0
        for step in range(last):
            carry = programs.advance(carry, self._rows.at(step, shelf))
            is_exact &= self._is_known(step + 1, carry, programs.digest(carry))
        if not is_exact:
            names = programs.pieces.names
            saved, again = (dict(zip(names, x, strict=False)) for x in (self._load(last), carry))
            shelf.store.confirm(saved, again, "")
            self.forget_states()

    def turn_back(self) -> None:
        """Put the groups that are on their way back before the measurement again."""
        for name in self._parked.values():
            self._shelf.drop(name)
        self.remaining = [left and self._rows.steps + 1 for left in self.remaining]
        self._hand, self._active, self._parked = None, None, {}

    def forget_states(self) -> None:
        """Have training begin again. Finished groups stay so."""
        self.turn_back()
        for name in (*self.state_names(), DIGESTS, SKETCHES):
            self._shelf.drop(name)
        self.stored, self.latest, self.seen, self._inherited = [], None, 0, 0
        self._has_sketches = not self._programs.repeats_exactly

    def state_names(self) -> list[str]:
        """The records that hold states."""
        return [*map(_state, self.stored), _latest(self.latest)]

    def run(self) -> Iterator[None]:
        """Do all that remains, a step at a time. It may be saved between any two."""
        while top := max(self.remaining):
            yield from self._advance_to(top - 1)
            if self.on_trained and self._hand and top > self._rows.steps:
                self.on_trained(self._hand[1])
            # Each group takes all the states that are in a row, so that it is swapped least often.
            low, stored = top - 1, {0, *self.stored}
            while low - 1 in stored:
                low -= 1
            groups = [group for group, left in enumerate(self.remaining) if left > low]
            for group in groups:
                yield from self._reverse(group, low, is_last=group == groups[-1])

    def put_down(self) -> None:
        """Put all that is only on the device on the shelf too."""
        if self._hand is not None and self._hand[0] not in (0, self.latest, *self.stored):
            self._shelf.put(_latest(self._hand[0]), self._hand[1])
            self.latest = self._hand[0]
        self._park()

    def _advance_to(self, target: int) -> Iterator[None]:
        # A kept run needs later states for its next measurements, and drops them only for room.
        keeps_all = self.on_trained is not None and self.slots >= self._rows.steps - 1
        while not keeps_all and self.stored and self.stored[-1] > target:
            self._shelf.drop(_state(self.stored.pop()))
        step = stop = max((x for x in self.stored if x <= target), default=0)
        stops: list[int] = []
        while stop < target:
            free = max(0, self.slots - len(self.stored) - len(stops))
            stops.append(stop := stop + int(first_leg(target + 1 - stop, free + 1)))
        if self.latest is not None and step < self.latest <= target:
            step = self.latest
        self._hand = step, self._checked(step, self._load(step))
        to_store = set(stops[:-1])
        while step < target:
            self._read_through(step)
            following = self._programs.advance(self._hand[1], self._rows.at(step, self._shelf))
            digest = self._programs.digest(following)
            # The device is busy with that while the host writes and reads.
            if step in to_store:
                self._shelf.put(_state(step), self._hand[1])
                bisect.insort(self.stored, step)
            self._read_through(step + 1)
            self._compare(step + 1, following, digest)
            if self.traces_faults:
                self._require_finite_state(step, self._hand[1], following)
            self._hand = (step := step + 1), following
            del following
            yield

    def _reverse(self, group: int, low: int, *, is_last: bool) -> Iterator[None]:
        programs, shelf, last = self._programs, self._shelf, self._rows.steps
        self._activate(group)
        step = self.remaining[group] - 1
        is_in_hand = self._hand is not None and self._hand[0] == step
        carry = self._hand[1] if self._hand and is_in_hand else self._load(step)
        # What the step from `carry` kept, which is stored with the state after it.
        kept: Arrays | None = None if programs.kept_types else []
        calls_host = programs.pieces.step.has(Trait.CALLBACK)
        while True:
            if not is_in_hand:
                self._checked(step, carry)
            is_in_hand = False
            if self._active is None:
                self._active = group, *programs.seed(carry, group)
                self._require_finite(self._active[1], "`measure` gave such a value")
            else:
                x = self._rows.at(step, shelf)
                is_spot = not group and (last - 1 - step) % _SPOT_CHECK_EVERY == 0
                is_checked = calls_host or (is_spot and step + 1 >= self._inherited)
                if is_checked or kept is None:
                    following = programs.advance(carry, x)
                    kept = following[programs.own : -1]
                    if is_checked:
                        self._compare(step + 1, following, programs.digest(following))
                    del following
                self._make_room()
                _, values, cotangent = self._active
                self._active = group, values, programs.retreat(carry, x, kept, cotangent, group)
                del cotangent
            if self.traces_faults:
                place = "`measure`" if step == last else self._place(step + 1)
                self._require_finite(
                    self._active[2], f"the derivative of {place} gave such a value"
                )
            self.remaining[group] = step
            self._hand = None if is_last else self._hand
            kept = programs.kept_in(carry, is_trusted=isinstance(shelf, InMemory))
            del carry
            if step > max(low, 1):
                carry = self._load(step - 1)  # while the device is busy
            jax.block_until_ready(self._active)  # or the host would run ahead, and fill the device
            self._make_room()
            if step == 1 > low:
                carry = self._load(0)  # which is computed, and takes its room at once
            if not step:
                self._finish()
            yield
            if (step := step - 1) < low:
                return

    def _make_room(self) -> None:
        """What the allocator keeps of one large step would add to the next one's peak."""
        if isinstance(self._shelf, OnDisk) and self._programs.cotangent_bytes() > _LARGE_BYTES:
            return_freed_memory()

    def _activate(self, group: int) -> None:
        if self._active is not None and self._active[0] == group:
            return
        self._park()
        self._active = None
        if group in self._parked:
            types = self._programs.value_type, self._programs.cotangent_types
            leaves, layout = jax.tree.flatten(types)
            arrays = self._shelf.get(self._parked[group], leaves)
            values, cotangent = jax.tree.unflatten(layout, placed(arrays, leaves, own=True))
            self._active = group, values, cotangent

    def _park(self) -> None:
        if self._active is None:
            return
        group, before = self._active[0], self._parked.get(self._active[0])
        if (name := _cotangent(group, self.remaining[group])) != before:
            self._shelf.put(name, jax.tree.leaves(self._active[1:]))
            self._parked[group] = name
            if before:
                self._shelf.drop(before)

    def _finish(self) -> None:
        assert self._active is not None
        (group, values, cotangent), self._active = self._active, None
        leaves = list(map(on_host, self._programs.finish(cotangent)))
        self._require_finite(leaves, "the derivative of `make` gave such a value")
        gradient = [np.broadcast_to(leaf, (len(values), *leaf.shape[1:])) for leaf in leaves]
        self._shelf.put(gradient_name(group), [values, *gradient])  # type: ignore[list-item]
        if group in self._parked:
            self._shelf.drop(self._parked.pop(group))

    def _read_through(self, step: int) -> None:
        read = self._rows.read_through(step, self._shelf)
        if read:
            self._shelf.hosts.require_same(read, "batches")

    def _require_finite(self, tree: Any, cause: str) -> None:
        if self._check_finite and not _is_finite(tree):
            raise _not_finite(cause) if self.traces_faults else NotFinite

    def _require_finite_state(self, step: int, before: Arrays, after: Arrays) -> None:
        # A leaf that starts with an infinity uses it as a value.
        for name, was, now in zip(self._programs.pieces.names, before, after, strict=False):
            if not _is_finite(now) and _is_finite(was):
                raise _not_finite(f"{self._place(step + 1)} put such a value into {name}")

    def _place(self, step: int) -> str:
        return f"step {step} of {self._rows.steps} (batch {step - 1}, counting from 0)"

    def _load(self, step: int) -> Arrays:
        """A state that may still be on its way to the device, and is not yet checked."""
        types, spare = self._programs.carry_types, self._programs.kept_types
        if not step:
            return self._programs.start()
        arrays = self._shelf.get(self._name_of(step), types, spare)
        return placed(arrays, [*types, *spare][: len(arrays)])

    def _checked(self, step: int, carry: Arrays) -> Arrays:
        programs, shelf = self._programs, self._shelf
        if not step:
            self._compare(0, carry, programs.digest(carry))
        elif isinstance(shelf, OnDisk) and not self._is_known(step, carry, programs.digest(carry)):
            raise shelf.bad_state(self._name_of(step))
        return carry

    def _name_of(self, step: int) -> str:
        return _latest(step) if step == self.latest else _state(step)

    def _digest_of(self, step: int) -> np.ndarray:
        return self._shelf.row(DIGESTS, step, _DIGEST)[0]

    def _is_known(self, step: int, carry: Arrays, digest: jax.Array) -> bool:
        if (is_same := on_host(digest) == self._digest_of(step)) or not self._has_sketches:
            return bool(is_same)
        before, was = (
            self._shelf.row(SKETCHES, max(0, i), repeats.SKETCH)[0] for i in (step - 1, step)
        )
        return repeats.has_come_again(
            before, was, on_host(repeats.sketch(carry[: self._programs.own]))
        )

    def _compare(self, step: int, carry: Arrays, digest: jax.Array) -> None:
        if step == self.seen:
            self._shelf.append(DIGESTS, [on_host(digest)])
            if self._has_sketches:
                self._shelf.append(SKETCHES, [on_host(repeats.sketch(carry[: self._programs.own]))])
            self.seen += 1
        elif not self._is_known(step, carry, digest):
            if step < self._inherited:
                raise RoundsOtherwise
            raise RuntimeError(
                f"Training does not repeat itself: {self._place(step) if step else '`make`'} gave "
                "another state than it did the first time, so the gradient would be wrong. Draw "
                "all randomness from `ctx.key`, and make callbacks return the same each time."
            )


def _is_finite(tree: Any) -> bool:
    return all(np.isfinite(on_host(leaf)).all() for leaf in jax.tree.leaves(tree))


def _not_finite(cause: str) -> FloatingPointError:
    return FloatingPointError(
        f"The measurement or its gradient is NaN or infinite: {cause}. Check that batch, lower the "
        "learning rate or clip the gradients; `diagnostics.check_gradient` names the operation. "
        "To get such values back, pass `check_finite=False`."
    )


def _state(step: int) -> str:
    return f"state-{step}.bin"


def _latest(step: int | None) -> str:
    return f"latest-{step}.bin"


def _cotangent(group: int, step: int) -> str:
    return f"cotangent-{group}-{step}.bin"


def gradient_name(group: int) -> str:
    """The record of a finished group's values and gradient."""
    return f"gradient-{group}.bin"
