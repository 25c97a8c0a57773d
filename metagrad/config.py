"""Switches that change how fast a program runs, and never its answer."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from metagrad._checks import whole_number
from metagrad._limits import available_cores

__all__ = ["tuning", "use_cores"]

Result = TypeVar("Result")


def _tuning_by_default() -> bool:
    value = os.environ.get("METAGRAD_TUNING") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"METAGRAD_TUNING is {value!r}. Set it to 0 for off, or to 1 for on.")
    return value == "1"


# JAX keys its caches by this, so whatever was traced under the other value is traced again.
_tuning = jax.make_user_context(_tuning_by_default())
_outlining = jax.make_user_context(False)
_measuring = jax.make_user_context(False)
_cores = 1
# glibc gives a large block back when it is freed, so each call would get its working memory from
# the system page by page. M_MMAP_MAX and M_TRIM_THRESHOLD make the main thread's heap keep it.
_REUSING_MEMORY = {-4: 0, -1: -1}


@contextlib.contextmanager
def tuning(enabled: bool) -> Iterator[None]:
    """Switch the rewrites for the CPU on or off, in this thread.

    With them off, a loss reaches XLA as JAX's own operations, as it always does on a GPU or TPU.
    They are on unless the environment has `METAGRAD_TUNING=0`. `plan` lists those in force.

    >>> import metagrad as mg, optax
    >>> learner = mg.Learner(lambda w, x, ctx: jax.lax.conv(x, w, [1], "SAME").sum(), optax.sgd(1))
    >>> x = jax.numpy.ones((1, 1, 4))
    >>> mg.plan(learner.step, learner.init(x), x).rewrites
    ('channels last', 'convolutions')
    >>> with tuning(False):
    ...     mg.plan(learner.step, learner.init(x), x).rewrites
    ()
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"`enabled` is {enabled!r}, but it must be a bool. Pass True or False.")
    with _tuning(enabled):
        yield


def is_tuning() -> bool:
    """Whether tuning is on."""
    return _tuning.value


@contextlib.contextmanager
def outlining() -> Iterator[None]:
    """Trace what the user wrote, to tell runs apart: no rewrites, derivatives or cost options.

    Such a trace holds stand-ins for gradients, and must never be run.
    """
    with _tuning(False), _outlining(True):
        yield


def is_outlining() -> bool:
    """Whether this is traced under `outlining`."""
    return _outlining.value


def measuring(enabled: bool = True) -> Any:
    """A context for tracing what is measured: its derivative is true, and trains nothing."""
    return _measuring(enabled)


def is_measuring() -> bool:
    """Whether this is traced under `measuring`."""
    return _measuring.value


def use_cores(count: int | None = None) -> None:
    """Make a JAX device of each CPU core, over which `map_tasks` may then spread its tasks.

    Call it before JAX computes anything. What a jitted function with spread tasks returns lies on
    all those devices, so its arguments must not be committed to a single one. On Linux, the process
    then also keeps the memory that a call frees, for the next call.

    Args:
        count: The most cores to use. By default, all that the process may run on.

    >>> use_cores()  # doctest: +SKIP
    """
    global _cores
    cores = available_cores()
    if count is not None:
        cores = min(cores, whole_number(count, "count", least=1))
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError as error:
        raise RuntimeError(
            "JAX has started, and can make no more devices. Call `config.use_cores()` right after "
            "the imports, before any array is made. In a notebook, restart the kernel first."
        ) from error
    _cores = cores
    if platform.libc_ver()[0] == "glibc":
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that thread allocates
        for option, value in _REUSING_MEMORY.items():
            ctypes.CDLL(None).mallopt(option, value)


def cores_in_use() -> int:
    """How many devices `use_cores` has made, or 1."""
    return _cores


def at_full_precision(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn`, whose products an accelerator does not round unless the user has asked for that."""

    def run(*args: Any, **kwargs: Any) -> Result:
        asked = jax.config.values["jax_default_matmul_precision"]
        with jax.default_matmul_precision(asked or "highest"):
            return fn(*args, **kwargs)

    return run
