"""Trace an optimizer's update, and check what it reads and returns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metagrad._checks import PyTree, first_difference, same_structure, strongly_typed
from metagrad._jaxpr.program import Program, trace_directly

_apply_updates = jax.jit(optax.apply_updates, inline=True)  # which is traced only once
_OFFERED = (
    "A Learner gives its optimizer one gradient shaped like the trainable parameters, and the "
    "extra arguments `value`, `grad`, `value_fn` and those passed to `step`. An optimizer that "
    "needs more (per-example gradients, a pair of parameter trees) needs a step function of your "
    "own, with `optim.safe`; `unroll` takes any."
)


def require_gates(gates: dict[str, Any]) -> None:
    """Only of arrays can a trace tell whether they were read."""
    for name, gate in gates.items():
        leaves = jax.tree.leaves(gate)
        if not leaves or not all(isinstance(x, int | float) or hasattr(x, "dtype") for x in leaves):
            raise TypeError(
                f"`{name}` is a {type(gate).__name__}, but `step` takes only numbers and arrays. "
                "Give any other setting to the optimizer when you make it."
            )
        try:
            jax.tree.map(jax.typeof, gate)
        except (TypeError, OverflowError) as error:
            raise TypeError(f"`{name}` must be numbers that JAX can hold: {error}") from error


def applied(
    update: Callable[..., Any], value_fn: Any, gates: dict[str, Any], *args: PyTree
) -> tuple[PyTree, PyTree]:
    """From the parameters, the state, the gradient and the value, the first two anew."""
    params, before, grads, value = args
    # The direction of steepest ascent.
    grads = jax.tree.map(lambda x: x.conj() if x.dtype.kind == "c" else x, grads)
    extra = {"value": value, "grad": grads, "value_fn": value_fn} | gates
    try:
        changes, after = update(grads, before, params, **extra)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"The optimizer's update failed: {error}\n{_OFFERED}") from error
    if difference := first_difference(params, changes, "params", dtypes=False):
        raise ValueError(f"In the optimizer's update, {difference}. {_OFFERED}")
    return _apply_updates(params, changes), _keep_dtypes(before, after)


def traced(update: Callable[..., Any], value_fn: Any, *args: PyTree) -> Program:
    """`applied`, as a program of the gates and the rest."""
    return trace_directly(lambda *args: applied(update, value_fn, *args), *args)


def checked(program: Program, gates: dict[str, Any]) -> Program:
    """What `traced` gave, with its gates filled in. It must read each."""
    if names := [path[0].key for path, _ in jax.tree.leaves_with_path(gates)]:
        read = program.needed_for(range(len(jax.tree.leaves(program.outputs))))
        if ignored := set(names) - {names[i] for i in read if i < len(names)}:
            raise ValueError(
                f"The optimizer ignores `{min(ignored)}`, as optax's own do with any extra "
                f"argument. Use `optim.gated(make, {min(ignored)}=...)`, which reads it."
            )
    return program.given(gates)


def _keep_dtypes(old: PyTree, new: PyTree) -> PyTree:
    def cast(was: jax.Array, now: jax.Array) -> jax.Array:
        # Only precision is adjusted; a change of kind would lose the value, and is reported.
        if all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in (was, now)):
            return jnp.asarray(now, was.dtype)
        return now

    is_strong = all(isinstance(x, jax.Array) and not x.weak_type for x in jax.tree.leaves(new))
    if is_strong and not first_difference(old, new, "opt_state"):
        return new
    if same_structure(old, new):
        new = jax.tree.map(cast, old, strongly_typed(new, "opt_state"))
    if difference := first_difference(old, new, "opt_state"):
        raise ValueError(
            f"In the optimizer's update, {difference}. Its `init` must give the structure, shapes "
            f"and dtypes that its `update` returns. {_OFFERED}"
        )
    return new
