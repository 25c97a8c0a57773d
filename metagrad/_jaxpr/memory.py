"""How much memory a device has."""

import contextlib
import ctypes
import platform

import jax
import numpy as np

from metagrad._limits import free_memory

_ASSUMED_BYTES = 12 * 2**30  # what JAX takes of a 16 GiB card


def accelerator_bytes() -> int | None:
    """All that JAX may use of the default device, or None for a CPU."""
    return _statistics().get("bytes_limit")


def allowance(share: float) -> int:
    """A share of the accelerator's memory, or of a small one's if there is none to ask."""
    return int(share * (accelerator_bytes() or _ASSUMED_BYTES))


def free_device_bytes() -> int:
    """The memory that is free on the default device. A CPU's is the host's."""
    if (limit := accelerator_bytes()) is None:
        return free_memory()
    return limit - _statistics()["bytes_in_use"]


def return_freed_memory() -> None:
    """glibc keeps what the compiler or a step has freed: half a gigabyte for a transformer."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def expect_to_fill(size: int) -> None:
    """Have so many bytes of the heap come in huge pages, which take half as long to get.

    NumPy asks Linux for those, and after `use_cores` the heap keeps what NumPy has freed.
    """
    with contextlib.suppress(MemoryError):
        np.empty(size, np.uint8)


def _statistics() -> dict[str, int]:
    return jax.local_devices()[0].memory_stats() or {}
