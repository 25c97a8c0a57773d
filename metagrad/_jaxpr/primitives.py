"""Define new primitives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import mlir, partial_eval

from metagrad._jaxpr.equations import walk
from metagrad._jaxpr.notes import noted


def define(
    name: str, run: Callable[..., Any], typed: Callable[..., Any] | None, *, several: bool = False
) -> Primitive:
    """A primitive that computes `run`, with results of the types `typed(*types, **params)`."""
    primitive = Primitive(name)
    primitive.multiple_results = several
    primitive.def_impl(run)
    primitive.to_lojax = run  # type: ignore[method-assign]  # if it holds a high-level operation
    if typed is not None:
        primitive.def_abstract_eval(typed)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=several))
    return primitive


@dataclasses.dataclass(frozen=True)
class _Original:
    primitive: Primitive
    run: Callable[..., Any]


_ORIGINALS: dict[Primitive, _Original] = {}


def stand_in(
    name: str,
    original: Primitive,
    native: Callable[..., jax.Array],
    on_cpu: Callable[..., jax.Array],
    typed: Callable[..., Any],
    note: str,
) -> Primitive:
    """A primitive that becomes `on_cpu` when it is lowered for a CPU, and `native` elsewhere.

    `native` is JAX's own spelling, around one `original`. A checkpoint policy is asked about that.
    """
    primitive = define(name, native, typed)

    def labelled(*args: jax.Array, **params: Any) -> jax.Array:
        with noted(note, "rewrite"):
            return on_cpu(*args, **params)

    mlir.register_lowering(primitive, mlir.lower_fun(labelled, multiple_results=False), "cpu")
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _store_or_recompute
    _ORIGINALS[primitive] = _Original(original, native)
    return primitive


def policies_see_stand_ins() -> bool:
    """Under `jax_remat3`, a checkpoint asks its policy only about JAX's own primitives."""
    return not jax.config.values["jax_remat3"]


def original_of(equation: JaxprEqn) -> JaxprEqn:
    """The equation of JAX's own that `equation` stands for, which may be itself."""
    if equation.primitive not in _ORIGINALS:
        return equation
    avals = tuple(atom.aval for atom in equation.invars)
    with equation.ctx.manager:
        return _traced_original(equation.primitive, avals, tuple(equation.params.items()))


@functools.lru_cache(maxsize=1024)
def _traced_original(primitive: Primitive, avals: tuple[Any, ...], params: Any) -> JaxprEqn:
    original = _ORIGINALS[primitive]
    jaxpr = jax.make_jaxpr(functools.partial(original.run, **dict(params)))(*avals).jaxpr
    return [equation for equation, _ in walk(jaxpr) if equation.primitive is original.primitive][-1]


def _store_or_recompute(
    policy: Callable[..., Any], unknown: Sequence[bool], at_hand: Sequence[bool], equation: JaxprEqn
) -> tuple[Any, ...]:
    """Split an equation between a checkpoint's two passes, as JAX would split its original."""
    pairs = zip(equation.invars, at_hand, strict=True)
    needed = [atom for atom, has in pairs if not has and not isinstance(atom, Literal)]
    if any(unknown):
        return None, equation, [True], [True], needed
    original = original_of(equation)
    answer = policy(original.primitive, *(atom.aval for atom in original.invars), **original.params)
    if answer is False or answer is Recompute:
        return equation, equation, [False], [True], needed
    return equation, None, [False], [False], []
