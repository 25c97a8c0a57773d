"""Choose how many measurements share the device, and how many states to store."""

import errno
import math
import shutil
from typing import Literal, TypeAlias

from metagrad._checks import spell_bytes, whole_number
from metagrad._drivers.replay.programs import Programs
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.shelves import InMemory, OnDisk
from metagrad._jaxpr.memory import free_device_bytes
from metagrad._limits import free_memory
from metagrad._store.hosts import Hosts

Budget: TypeAlias = int | Literal["auto"]

_LARGEST_GROUP = 16  # beyond which the work that a group shares hardly counts
_MOST_STATES = 4096  # with which 8 million steps are recomputed only once
_MEMORY_SHARE, _DISK_SHARE = 0.6, 0.8


def checked(value: Budget, name: str) -> int | None:
    """A number of at least 1, or None for "auto"."""
    if not isinstance(value, str):
        return whole_number(value, name, least=1)
    if value != "auto":
        raise ValueError(f'`{name}` is {value!r}. Pass "auto" or a number.')
    return None


def compile_groups(programs: Programs, rows: Rows, hosts: Hosts, asked: int | None) -> int:
    """Compile for the largest even groups that fit, and return the bytes that one needs."""
    count = math.prod(programs.shape)
    states = 3 * programs.state_bytes
    room = _agreed(hosts, int(_MEMORY_SHARE * free_device_bytes()) - states)
    # A guess, so that most runs compile once.
    size = asked or min(_LARGEST_GROUP, room // max(1, 3 * programs.cotangent_bytes()))
    shares = bool(programs.kept_types)
    while True:
        size = max(1, min(size, count))
        size = size if asked else -(-count // -(-count // size))
        shares &= size > 1
        needed = programs.compile_group(size, rows.example, has_steps=rows.steps > 0, shares=shares)
        if shares and needed > room:
            shares = False
            continue
        if asked or size == 1 or needed <= room:
            return needed + states
        size = min(size - 1, size * room // needed)


def choose_slots(
    programs: Programs, rows: Rows, shelf: InMemory | OnDisk, asked: int | None, working: int
) -> tuple[int, int]:
    """How many states to store, and the bytes that the shelf will then take."""
    groups = -(-math.prod(programs.shape) // programs.group)
    state = max(1, programs.state_bytes)
    cotangent = programs.group * programs.cotangent_bytes()
    every = max(0, rows.steps - 1)

    def needed(slots: int) -> int:
        # With every state stored, each group runs to its end, and none waits with its cotangent.
        waiting = groups if groups > 1 and slots < every else 0
        saves = 2 * state + (waiting + 2) * cotangent if isinstance(shelf, OnDisk) else 0
        results = groups * programs.group * programs.meta_bytes
        return slots * state + waiting * cotangent + saves + results + rows.stream_bytes

    if isinstance(shelf, OnDisk):
        free = shutil.disk_usage(shelf.path).free + sum(
            x.stat().st_size for x in shelf.store.entries()
        )
        room = int(_DISK_SHARE * free)
    else:
        free = free_memory() - working * (programs.device.platform == "cpu")
        room = int(_MEMORY_SHARE * free)
    free, room = _agreed(shelf.hosts, free), _agreed(shelf.hosts, room)
    fitting = every if needed(every) <= room else (room - needed(0)) // state
    slots = min(every, asked or max(1, min(fitting, _MOST_STATES)))
    if needed(slots) > free and (isinstance(shelf, OnDisk) or asked):
        raise _no_room(shelf, slots, needed(slots), free, (free - needed(0)) // state)
    return slots, needed(slots)


def _no_room(shelf: InMemory | OnDisk, slots: int, needed: int, free: int, most: int) -> Exception:
    place = f"on the disk of {shelf.path}" if isinstance(shelf, OnDisk) else "in memory"
    message = (
        f"Storing {slots} states needs {spell_bytes(needed)}, but there is only "
        f"{spell_bytes(free)} of free space {place}. "
        + (f"Pass `checkpoints={most}` or fewer, free" if most > 0 else "Free")
        + " some space, or choose a `directory` on a larger disk"
    )
    return (
        OSError(errno.ENOSPC, message) if isinstance(shelf, OnDisk) else ValueError(f"{message}.")
    )


def _agreed(hosts: Hosts, count: int) -> int:
    """The least of the processes' counts of bytes, to a kibibyte."""
    count = max(0, count)
    return (
        int(hosts.gather(min(count >> 10, 2**32 - 1)).min()) << 10 if hosts.are_several else count
    )
