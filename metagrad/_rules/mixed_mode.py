"""A gradient whose own backward pass is a forward-over-reverse Hessian product.

For `g = grad_p f(p, c)` and a cotangent `v`, symmetry of second derivatives gives
`v . dg/d(p, c) = d/dt grad_(p, c) f(p + t v, c)`. The right side is a `jvp`, which stores nothing
of the inner backward pass (Kemaev et al. 2025, arXiv 2505.00793).
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun, primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.rewrite import Rewriter
from metagrad._rules.custom_rule import Tangents, with_rule
from metagrad._rules.linear_map import Arrays, LinearMap, linear_map, substitute


def mixed_mode_grad(fn: Callable[[PyTree], jax.Array]) -> Callable[[PyTree], PyTree]:
    """`jax.grad(fn)`, for a function that may close over values being differentiated."""

    def gradient(params: PyTree) -> PyTree:
        program = trace(fn, params)
        code, start = program.code, len(program.closure)
        leaves, structure = jax.tree.flatten(params)
        inputs = [*program.closure, *leaves]
        trained = range(start, len(inputs))

        def partial_grad(point: Arrays, wanted: Sequence[int]) -> Arrays:
            def value(chosen: Arrays) -> jax.Array:
                moved = substitute(point, wanted, chosen)
                return Program(moved[:start], code)(moved[start:])

            return jax.grad(value)([point[i] for i in wanted])

        def hessian_block(rows: Sequence[int], columns: Sequence[int]) -> LinearMap:
            def product(point: Arrays, vector: Arrays) -> Arrays:
                pairs = zip(columns, vector, strict=True)
                return jax.jvp(
                    lambda chosen: partial_grad(substitute(point, columns, chosen), rows),
                    ([point[i] for i in columns],),
                    ([jnp.zeros_like(point[i]) if v is None else v for i, v in pairs],),
                )[1]

            return product

        def rule(point: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
            moving = list(tangents)
            pushed = linear_map(
                hessian_block(trained, moving),
                hessian_block(moving, trained),
                point,
                list(tangents.values()),
                [jax.typeof(point[i]).to_tangent_aval() for i in trained],
            )
            return grads(point), dict(enumerate(pushed))

        grads = with_rule(lambda point: partial_grad(point, trained), rule)
        return jax.tree.unflatten(structure, grads(inputs))

    return gradient


def _checkpoint_body(equation: JaxprEqn) -> Sequence[JaxprEqn] | None:
    """Make a scanned model store one carry per layer, unless its author has seen to that."""
    if equation.primitive is not primitives.scan_p or equation.effects:
        return None
    body = equation.params["jaxpr"]
    if any(inner.primitive is primitives.remat_p for inner in body.eqns):
        return None
    recomputed = jax.make_jaxpr(jax.checkpoint(jaxpr_as_fun(body), prevent_cse=False))
    return [equation.replace(params=equation.params | {"jaxpr": recomputed(*body.in_avals)})]


with_checkpointed_scans = Rewriter(_checkpoint_body)
