"""Find the calls of like layers that follow each other, and run them as one `scan`."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from torch.fx import Node

from metagrad.models._torch.export import Graph

_LONGEST_PERIOD = 8  # of kinds that take turns


@dataclasses.dataclass(frozen=True)
class Call:
    """One layer's mark. Each of its `sources` is a node, or the number of the last's result."""

    node: Node
    graph: Graph
    names: dict[str, str]  # from those of the layer's tensors to the module's
    sources: tuple[Node | int, ...]

    @property
    def inputs(self) -> list[Node]:
        return self.node.args[0]  # type: ignore[return-value]


def is_mark(node: Node) -> bool:
    """Whether it stands for the call of a layer."""
    return str(node.target) == "metagrad.layer.default"


def loops_in(graph: Graph) -> dict[Node, list[list[Call]]]:
    """By the node at which each loop begins, the calls in each of its passes."""
    order = {node: number for number, node in enumerate(graph.program.graph.nodes)}
    calls: list[Call] = []
    for node in filter(is_mark, order):
        inputs, _, number = node.args
        last = calls[-1].node if calls else None
        sources = [
            x.args[1] if x.target is operator.getitem and x.args[0] is last else x for x in inputs
        ]
        own, names = graph.layers[number]
        calls.append(Call(node, own, names, tuple(sources)))
    loops = {}
    while calls:
        options = (_passes(calls, period, order) for period in range(1, _LONGEST_PERIOD + 1))
        passes = max([[calls[:1]], *options], key=lambda x: sum(map(len, x)))
        loops[calls[0].node], calls = passes, calls[sum(map(len, passes)) :]
    return loops


def _passes(calls: list[Call], period: int, order: dict[Node, int]) -> list[list[Call]]:
    passes = [calls[i : i + period] for i in range(0, len(calls) - period + 1, period)]
    if len(passes) < 2 or passes[1][0].graph is not calls[0].graph:
        return []
    model, starts = passes[1], dict[int, Node]()
    for source, node in zip(model[0].sources, calls[0].inputs, strict=True):
        if node is not (starts.setdefault(source, node) if isinstance(source, int) else source):
            return []
    shared = [x for call in model for x in call.sources if isinstance(x, Node)]
    if any(order[node] > order[calls[0].node] for node in shared):
        return []
    passes[0][0] = dataclasses.replace(calls[0], sources=model[0].sources)

    def is_like(calls: list[Call]) -> bool:
        return all(
            a.graph is b.graph and a.sources == b.sources for a, b in zip(calls, model, strict=True)
        )

    count = next((i for i, x in enumerate(passes) if not is_like(x)), len(passes))
    return passes[:count] if count > 1 else []


def run_loop(
    run: Callable[[Graph, dict[str, Any], list[Any], Any], list[Any]],
    passes: list[list[Call]],
    values: dict[str, jax.Array],
    results: dict[str, Any],
    key: jax.Array | None,
) -> None:
    """Add the results of all calls. `run(graph, values, inputs, key)` makes one."""
    model, marks = passes[0], {call.node for calls in passes for call in calls}
    pairs = zip(model[0].sources, model[0].inputs, strict=True)
    carry = {source: results[node.name] for source, node in pairs if isinstance(source, int)}
    if len(passes) == 1:
        (call,), own = model, None if key is None else _key_of(key, model[0].node.args[2])
        weights = {name: values[full] for name, full in call.names.items()}
        results[call.node.name] = run(
            call.graph, weights, [results[x.name] for x in call.inputs], own
        )
        return

    def read_elsewhere(call: Call) -> set[Any]:
        numbers = {x.args[1] for x in call.node.users if x.users.keys() - marks}
        return numbers - carry.keys() if call is passes[-1][-1] else numbers

    is_read = [set().union(*map(read_elsewhere, same)) for same in zip(*passes, strict=True)]

    def one_pass(last: Any, row: Any) -> tuple[Any, list[Any]]:
        kept = []
        for call, wanted, (weights, number) in zip(model, is_read, row, strict=True):
            inputs = [last[x] if isinstance(x, int) else results[x.name] for x in call.sources]
            own = None if key is None else _key_of(key, number)
            last = run(call.graph, weights, inputs, own)
            kept.append({i: last[i] for i in wanted})
        return {i: last[i] for i in carry}, kept

    def of_all(same: tuple[Call, ...]) -> tuple[dict[str, Any], jax.Array]:
        weights = {name: lax.stack([values[x.names[name]] for x in same]) for name in same[0].names}
        return weights, jnp.array([x.node.args[2] for x in same], jnp.int32)

    rows = list(map(of_all, zip(*passes, strict=True)))
    last, kept = lax.scan(one_pass, carry, rows)
    for number, calls in enumerate(passes):
        for call, stacks in zip(calls, kept, strict=True):
            found = {i: stack[number] for i, stack in stacks.items()}
            found |= last if call is passes[-1][-1] else {}
            results[call.node.name] = [found.get(i) for i in range(len(call.node.args[1]))]


def _key_of(key: jax.Array, call: Any) -> jax.Array:
    """An operation's key counts up from 0, and so a call's counts down."""
    return jax.random.fold_in(key, 2**31 - 1 - call)
