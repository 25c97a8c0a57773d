"""Run a traced function on each device's rows, whatever it closes over.

`shard_map` refuses a closure whose type has explicit axes, and cannot differentiate a loop over one
with automatic axes. Tracing first hoists the closure, but types the program and its derivative
rules for the outer mesh. So derivatives are taken outside, as further programs, and only values are
retyped and run inside.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn, primitives
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh, use_abstract_mesh

from metagrad._checks import PyTree
from metagrad._jaxpr.interpreter import bind, interpret, retyped
from metagrad._jaxpr.program import Program, trace
from metagrad._rules.custom_rule import Tangents, with_rule
from metagrad._rules.linear_map import Arrays, linear_map, substitute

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

    def local(inputs: Arrays) -> Arrays:
        return jax.tree.leaves(Program(list(inputs[:start]), code)(inputs[start:]))

    def plain(inputs: Arrays) -> Arrays:
        def run(shared: Arrays, rows: Arrays) -> Arrays:
            return _run_here(mesh, code.jaxpr, [*shared, *rows])

        return shard_map(run, inputs[:start], inputs[start:])

    def rule(inputs: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        live = list(tangents)
        varying, shared = program.reached_from(live), sum(i < start for i in live)

        def near(point: Arrays, rows: Arrays, wanted: Sequence[int]) -> tuple[Any, Arrays]:
            """Some of one device's results as a function of its live inputs, and those inputs."""
            own = [*point[:start], *rows]

            def moved(chosen: Arrays) -> Arrays:
                results = local(substitute(own, live, chosen))
                return [results[i] for i in wanted]

            return moved, [own[i] for i in live]

        def apply(point: Arrays, vector: Arrays) -> Arrays:
            def push(rows: tuple[Arrays, Arrays]) -> Arrays:
                moved, at = near(point, rows[0], varying)
                return jax.jvp(moved, (at,), ([*vector[:shared], *rows[1]],))[1]

            return spread(push, (point[start:], vector[shared:]))

        def transpose(point: Arrays, cotangents: Sequence[Any]) -> Arrays:
            given = {i: c for i, c in zip(varying, cotangents, strict=True) if c is not None}

            def pull(rows: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
                (grads,) = jax.vjp(*near(point, rows[0], list(given)))[1](rows[1])
                return [grad[None] for grad in grads[:shared]], grads[shared:]

            parts, of_rows = spread(pull, (point[start:], list(given.values())))
            return [*(part.sum(0) for part in parts), *of_rows]

        results = on_devices(inputs)
        types = [jax.typeof(results[i]).to_tangent_aval() for i in varying]
        pushed = linear_map(apply, transpose, inputs, list(tangents.values()), types)
        return results, dict(zip(varying, pushed, strict=True))

    on_devices: Callable[[Arrays], Arrays] = with_rule(plain, rule)
    results = on_devices([*program.closure, *jax.tree.leaves(rows)])
    return jax.tree.unflatten(jax.tree.structure(program.outputs), results)


def _run_here(traced_under: Any, jaxpr: Any, inputs: Arrays) -> Arrays:
    """Evaluate `jaxpr` under the present mesh."""
    here = get_abstract_mesh()

    def move(value: Any, mesh: Any = here) -> Any:
        if isinstance(value, jax.core.ShapedArray):
            return value.update(sharding=move(value.sharding, mesh))
        return NamedSharding(mesh, value.spec) if isinstance(value, NamedSharding) else value

    def apply(equation: JaxprEqn, operands: list[Any]) -> Arrays:
        params = equation.params
        if equation.primitive.name == "linear_map":  # its function is not traced yet
            avals = [move(jax.typeof(x), traced_under) for x in operands]
            with use_abstract_mesh(traced_under):
                inner = jax.make_jaxpr(lambda *args: equation.primitive.impl(*args, **params))
                params = {"jaxpr": inner(*avals)}
        with use_abstract_mesh(here):
            if params is not equation.params or equation.primitive is primitives.jit_p:
                return run(params["jaxpr"], operands)
            return bind(equation, operands, **{k: retyped(v, move, run) for k, v in params.items()})

    def run(jaxpr: Any, inputs: Arrays) -> Arrays:
        return interpret(apply, lambda constant: constant, jaxpr, inputs)

    return run(jaxpr, inputs)
