"""What the adapters of all model libraries share."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeAlias

from metagrad._checks import PyTree
from metagrad._core.state import Context
from metagrad.models._layout import Name

Method: TypeAlias = str | Callable[..., Any] | None

NO_KEY = (
    "The model draws random numbers, as dropout does, but `ctx.key` is None. Start with "
    "`learner.init(params, key=...)`, and give each task a key of its own."
)


def mode_flags(training: bool) -> dict[str, Any]:
    """The customary names for a model's mode, each with its value."""
    return {
        **dict.fromkeys(("train", "training", "is_training"), training),
        **dict.fromkeys(("deterministic", "inference", "use_running_average"), not training),
    }


@dataclasses.dataclass(frozen=True)
class Call:
    """Which method of a model to call, and with what."""

    method: Method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def target(self, model: Any) -> Callable[..., Any]:
        """The method, bound to `model`."""
        if callable(self.method):
            return functools.partial(self.method, model)
        name = self.method or "__call__"
        if not isinstance(name, str) or not callable(getattr(model, name, None)):
            raise TypeError(
                f"{type(model).__name__} has no method {name!r}. Pass `method=` with the name of "
                "one, or with a function of the model and its inputs."
            )
        return getattr(model, name)

    def open_arguments(self, model: Any) -> list[str]:
        """The named arguments of the method that the caller did not give."""
        signature = inspect.signature(self.target(model))
        given = signature.bind_partial(*self.args, **self.kwargs).arguments
        return [
            name
            for name, slot in signature.parameters.items()
            if name not in given and slot.kind in (slot.POSITIONAL_OR_KEYWORD, slot.KEYWORD_ONLY)
        ]

    def offer(self, model: Any, **values: Any) -> Self:
        """Add those of `values` that the method takes and the caller did not give."""
        taken = {name: values[name] for name in self.open_arguments(model) if name in values}
        return dataclasses.replace(self, kwargs={**self.kwargs, **taken})

    def __call__(self, model: Any) -> Any:
        return self.target(model)(*self.args, **self.kwargs)


class Role(enum.Enum):
    """How a model uses a weight."""

    INPUTS_FIRST = enum.auto()  # as in `x @ weight`
    OUTPUTS_FIRST = enum.auto()  # as in `weight @ x`
    TABLE = enum.auto()  # as in `weight[x]`


class Adapter(Protocol):
    """The part of a `SplitModel` that knows its library. Its `params` include the frozen ones."""

    def role(self, path: Name) -> Role:
        """How the model uses a weight."""

    def apply(self, params: PyTree, ctx: Context, call: Call) -> tuple[Any, PyTree]:
        """The output and the next `model_state`."""

    def merge(self, params: PyTree, model_state: PyTree) -> Any:
        """The library's own form of these values."""


def interpose(layer: Any, variant: type) -> None:
    """Make a private copy of a layer run `variant`, a subclass of the library's class for it.

    An attribute would not do, since a model may override it with an argument of the call.
    """
    object.__setattr__(layer, "__class__", _beneath(layer.__class__, variant))


@functools.cache
def _beneath(cls: type, variant: type) -> type:
    if issubclass(variant, cls):
        return variant
    return type(variant)(cls.__name__, (cls, variant), {})  # type: ignore[misc]
