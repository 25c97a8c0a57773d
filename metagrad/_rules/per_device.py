"""Run a traced function on each device's rows, whatever it closes over.

`shard_map` refuses a closure whose type has explicit axes, and cannot differentiate a loop over one
with automatic axes. Tracing first hoists the closure, but types the program and its derivative
rules for the outer mesh. So derivatives are taken outside, as further programs, and only values are
retyped and run inside.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn, primitives
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh, use_abstract_mesh

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.equations import body_of
from metagrad._jaxpr.interpreter import bind, interpret, retyped
from metagrad._jaxpr.program import trace
from metagrad._jaxpr.slopes import Sparse, pull, push
from metagrad._rules.custom_rule import Derivative, with_backward_pass
from metagrad._rules.linear_map import linear_map_p

ShardMap: TypeAlias = Callable[[Callable[[Arrays, Arrays], Arrays], Arrays, Arrays], Arrays]


def per_device(
    shard_map: ShardMap, mesh: Any, devices: int, fn: Callable[[PyTree], PyTree], rows: PyTree
) -> PyTree:
    """Join the results of `fn` on each share of `rows`. Its backward pass runs `fn` again.

    `shard_map(f, shared, rows)` must call `f` with all of `shared` and a share of `rows`.
    """

    def share(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec(None, *tuple(jax.typeof(leaf).sharding.spec)[1:])
        shape = len(leaf) // devices, *leaf.shape[1:]
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    def spread(fn: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
        return per_device(shard_map, mesh, devices, fn, rows)

    with use_abstract_mesh(mesh):
        program = trace(fn, jax.tree.map(share, rows))
    code, start = program.code, len(program.closure)

    def plain(inputs: Arrays) -> Arrays:
        def run(shared: Arrays, rows: Arrays) -> Arrays:
            return _run_here(mesh, code.jaxpr, [*shared, *rows])

        return shard_map(run, inputs[:start], inputs[start:])

    def of_rows(tangents: Sparse) -> Sparse:
        return {i: tangent for i, tangent in tangents.items() if i >= start}

    def derive(inputs: Arrays, wanted: list[int]) -> Derivative:
        reached = code.reached_from(wanted)

        def forward(inputs: Arrays, _: None, tangents: Sparse) -> Sparse:
            def local(share: tuple[Arrays, Sparse]) -> Sparse:
                _, pushed = push(code, [*inputs[:start], *share[0]], tangents | share[1])
                return {i: pushed[i] for i in reached}

            return spread(local, (inputs[start:], of_rows(tangents)))

        def backward(inputs: Arrays, _: None, cotangents: Sparse) -> Sparse:
            def local(share: tuple[Arrays, Sparse]) -> Sparse:
                _, grads = pull(code, [*inputs[:start], *share[0]], wanted, share[1])
                return {i: grad[None] for i, grad in grads.items() if i < start} | of_rows(grads)

            grads = spread(local, (inputs[start:], cotangents))
            return {i: grad.sum(0) for i, grad in grads.items() if i < start} | of_rows(grads)

        results = with_backward_pass(plain, derive, inputs)
        return Derivative(results, reached, backward, forward=forward)

    return program.result(with_backward_pass(plain, derive, program.inputs(rows)))


def _run_here(traced_under: Any, jaxpr: Any, inputs: Arrays) -> Arrays:
    """Evaluate `jaxpr` under the present mesh."""
    here = get_abstract_mesh()

    def move(value: Any, mesh: Any = here) -> Any:
        if isinstance(value, jax.core.ShapedArray):
            return value.update(sharding=move(value.sharding, mesh))
        return NamedSharding(mesh, value.spec) if isinstance(value, NamedSharding) else value

    def apply(equation: JaxprEqn, operands: list[Any]) -> Arrays:
        params, is_call = equation.params, equation.primitive is not primitives.remat_p
        with use_abstract_mesh(traced_under):
            body = body_of(equation) if is_call else None  # only values are wanted here
        if equation.primitive is linear_map_p:  # its function is not traced yet
            avals = [move(jax.typeof(x), traced_under) for x in operands]
            with use_abstract_mesh(traced_under):
                inner = jax.make_jaxpr(lambda *args: equation.primitive.impl(*args, **params))
                body = inner(*avals)
        with use_abstract_mesh(here):
            if body is not None:
                return run(body, operands)
            return bind(equation, operands, **{k: retyped(v, move, run) for k, v in params.items()})

    def run(jaxpr: Any, inputs: Arrays) -> Arrays:
        return interpret(apply, jaxpr, inputs)

    return run(jaxpr, inputs)
