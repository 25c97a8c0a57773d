"""Switches that change how fast a program runs, and never its answer."""

import contextlib
import os
from collections.abc import Iterator

import jax

__all__ = ["tuning"]


def _tuning_by_default() -> bool:
    value = os.environ.get("METAGRAD_TUNING") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"METAGRAD_TUNING is {value!r}. Set it to 0 for off, or to 1 for on.")
    return value == "1"


# JAX keys its caches by this, so whatever was traced under the other value is traced again.
_tuning = jax.make_user_context(_tuning_by_default())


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
