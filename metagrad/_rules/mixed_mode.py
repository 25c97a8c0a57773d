"""A gradient whose own backward pass is reverse mode over forward mode.

For `g = grad_p f(p, c)` and a cotangent `v`, `v . g` is the slope of `f` along `v`, which a `jvp`
gives with no inner backward pass. So the backward pass of `g` is the gradient of that slope, and
stores what one checkpointed gradient does. Kemaev et al. (2025, arXiv 2505.00793) nest the modes
the other way round, which needs a symmetric Hessian and so is wrong for a surrogate gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays, zeros_of
from metagrad._jaxpr.costs import costliest, is_more_than_a_sum, measure
from metagrad._jaxpr.equations import checkpoint_of, opened
from metagrad._jaxpr.memory import accelerator_bytes
from metagrad._jaxpr.program import Code, Program, trace
from metagrad._jaxpr.recompute import recomputed
from metagrad._jaxpr.rewrite import Rewriter
from metagrad._jaxpr.slopes import Sparse, gradient, pull, push
from metagrad._jaxpr.traits import Trait
from metagrad._rules.custom_rule import Derivative, with_backward_pass

# Under it, the backward pass will run for many cotangents. JAX keys its caches by it.
for_many_cotangents = jax.make_user_context(False)
_MOST_PRODUCT_BYTES = 3 * 2**28  # of one loop, on a CPU
_PRODUCT_SHARE = 1 / 8  # of an accelerator's memory


def mixed_mode_gradient(loss: Program, params: PyTree, *, stores: bool) -> tuple[PyTree, PyTree]:
    """`loss(params)`, and the gradient of its first leaf. It `stores` products, if they fit."""
    checkpointed = with_products_stored if stores else with_checkpointed_scans
    inputs, count = loss.inputs(params), len(jax.tree.leaves(loss.outputs))
    trained = range(len(loss.closure), len(inputs))
    blank = Program([], loss.code)  # the rule must not hold on to the closure

    def with_gradient(code: Code, inputs: Arrays) -> Arrays:
        results, grads = gradient(code, inputs, trained)
        return [*results, *grads]

    def backward(inputs: Arrays, _: None, cotangents: Sparse, wanted: list[int]) -> Sparse:
        given = {i: c for i, c in cotangents.items() if i < count}
        # All parameters move, so that the `jvp` uses up just the rules that the gradient did.
        direction: Any = {
            i: cotangents.get(count + n, zeros_of(inputs[i])) for n, i in enumerate(trained)
        }

        def with_slope(inputs: Arrays) -> Arrays:
            results, slopes = push(blank.code, inputs, direction)
            return [*results, slopes[0]]

        program = checkpointed(trace(with_slope, list(inputs)))
        given[count] = jnp.ones_like(program.outputs[count])
        return pull(program, inputs, wanted, given)[1]

    def derive(inputs: Arrays, wanted: list[int]) -> Derivative | None:
        if for_many_cotangents.value and stores and _stores_all(blank):
            return None  # JAX's own stores what all cotangents share
        lean = functools.partial(with_gradient, checkpointed(blank).code)
        return Derivative(
            results=with_backward_pass(lean, derive, inputs),
            reached=[*blank.code.reached_from(wanted), *range(count, count + len(trained))],
            backward=functools.partial(backward, wanted=wanted),
        )

    # Training that is not differentiated computes no product twice.
    alone = checkpointed(blank) if stores and _stores_all(blank) else blank
    found = with_backward_pass(functools.partial(with_gradient, alone.code), derive, inputs)
    return loss.result(found[:count]), jax.tree.unflatten(jax.tree.structure(params), found[count:])


def _stores_all(loss: Program) -> bool:
    return not loss.has(Trait.CHECKPOINT) and measure(loss).costly_bytes <= _room()


def _room() -> float:
    limit = accelerator_bytes()
    return _MOST_PRODUCT_BYTES if limit is None else _PRODUCT_SHARE * limit


def _checkpointing(policy_for: Callable[[JaxprEqn], Any]) -> Rewriter:
    """Make a scanned model store less of each layer, unless its author has seen to that."""

    def rule(scan: JaxprEqn, _: Jaxpr) -> Sequence[JaxprEqn] | None:
        if scan.primitive is not primitives.scan_p or scan.effects:
            return None
        if any(map(checkpoint_of, (body := scan.params["jaxpr"]).eqns)):
            return None
        again = recomputed(jaxpr_as_fun(body), prevent_cse=False, policy=policy_for(scan))
        return [scan.replace(params=scan.params | {"jaxpr": jax.make_jaxpr(again)(*body.in_avals)})]

    return Rewriter(rule)


with_checkpointed_scans = _checkpointing(lambda scan: None)
with_products_stored = _checkpointing(
    lambda scan: costliest(opened(scan.params["jaxpr"]), _room() / max(1, scan.params["length"]))
)
with_sums_recomputed = _checkpointing(lambda scan: is_more_than_a_sum)
