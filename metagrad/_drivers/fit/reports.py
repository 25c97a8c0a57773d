"""What `fit` asks of the user's functions at each report, and what follows from their answers."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from metagrad._checks import PyTree, named_leaves
from metagrad._store.arrays import on_host

Callback: TypeAlias = Callable[[int, Any, PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class Watchers:
    """The arguments of `fit` that look at a run."""

    callback: Callback | None
    stop: Callable[[int, PyTree], Any] | None
    best: str | None
    logger: Callable[[int, dict[str, Any]], Any] | None

    def __post_init__(self) -> None:
        _require_signature(self.callback, "callback", "steps_done", "state", "outputs")
        _require_signature(self.stop, "stop", "steps_done", "numbers")
        _require_signature(self.logger, "logger", "steps_done", "numbers")
        if not isinstance(self.best, str | None):
            raise TypeError(f'`best` is {self.best!r}. Pass a name, such as "held_out".')
        if self.best is not None and self.callback is None:
            raise ValueError(f"`best` needs a `callback` that returns {{{self.best!r}: number}}.")

    def __bool__(self) -> bool:
        return any(x is not None for x in (self.callback, self.stop, self.logger))

    def score(self, returned: PyTree) -> float:
        """The number that `best` names. Infinite if there is no `best`, or the number is NaN."""
        if self.best is None:
            return math.inf
        found = {
            name.removeprefix("callback/"): x for name, x in named_leaves(returned, "callback")
        }
        value = found.get(self.best.removeprefix("callback/"))
        if value is None or np.shape(value):
            known = [name for name, leaf in found.items() if not np.shape(leaf)]
            raise ValueError(
                f"`best` is {self.best!r}, but the single numbers that the callback returned are "
                f"{known}. Name one of them."
            )
        number = float(on_host(value))
        return number if math.isfinite(number) else math.inf


def _require_signature(fn: Any, name: str, *arguments: str) -> None:
    """Reject a wrong function now, and not after the first thousand steps."""
    if fn is None:
        return
    try:
        inspect.signature(fn).bind(*arguments)
    except ValueError:
        pass  # a built-in that does not tell
    except TypeError as error:
        raise TypeError(
            f"`{name}` cannot be called as `{name}({', '.join(arguments)})`: {error}. "
            "Pass a function of those arguments."
        ) from error
