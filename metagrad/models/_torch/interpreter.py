"""Run an exported graph on JAX arrays."""

import operator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node, map_arg

from metagrad.models._adapter import NO_KEY
from metagrad.models._torch import (
    elementwise,
    indexing,
    layers,
    linear_algebra,
    loops,
    random,
    reductions,
    tensors,
)
from metagrad.models._torch.export import Graph

_PLAIN = indexing.OPERATIONS | layers.OPERATIONS | reductions.OPERATIONS | elementwise.OF_ANY_TYPE
_PLAIN |= linear_algebra.OPERATIONS
_OF_RESULT_TYPE = elementwise.OF_RESULT_TYPE | reductions.OF_RESULT_TYPE
# The graph has the type of each result, and JAX chooses where it lies.
_SETTLED = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


def run(
    graph: Graph, values: dict[str, jax.Array], inputs: list[jax.Array], key: jax.Array | None
) -> tuple[Any, dict[str, jax.Array]]:
    """The output, and the buffers that changed. `values` are the parameters and buffers."""
    program, given = graph.program, iter(inputs)
    results: dict[str, Any] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            results[spec.arg.name] = next(given)
        elif spec.kind == InputKind.TOKEN:  # which orders the checks that a solve makes
            results[spec.arg.name] = None
        elif spec.target in graph.first_names:
            results[spec.arg.name] = values[graph.first_names[spec.target]]
        else:
            results[spec.arg.name] = tensors.to_jax(program.constants[spec.target])
    starts, marks = loops.loops_in(graph), filter(loops.is_mark, program.graph.nodes)
    templates = {like for mark in marks for like in mark.args[1]}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for number, node in enumerate(program.graph.nodes):
            args, kwargs = map_arg((node.args, node.kwargs), lambda node: results.get(node.name))
            if node in starts:
                loops.run_loop(_run_layer, starts[node], values, results, key)
            elif node.op == "call_function" and not loops.is_mark(node) and node not in templates:
                with jax.named_scope(_module_of(node)[0]):
                    results[node.name] = _apply(node, args, kwargs, key, number)
    outputs, changed = [], {}
    for spec, value in zip(program.graph_signature.output_specs, args[0], strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif spec.kind == OutputKind.BUFFER_MUTATION:
            changed[graph.first_names[spec.target]] = value
        elif spec.kind != OutputKind.TOKEN:
            raise TypeError(
                f"The module changes {str(spec.target).removeprefix('model.')} as it runs, which "
                "only a buffer may do. Register it with `register_buffer`."
            )
    leaves = [outputs.pop(0) if leaf is torch.Tensor else leaf for leaf in graph.leaves]
    return jax.tree.unflatten(graph.structure, leaves), changed


def _run_layer(graph: Graph, values: dict[str, Any], inputs: list[Any], key: Any) -> list[Any]:
    pairs = zip(jax.tree.leaves(run(graph, values, inputs, key)[0]), graph.leaves, strict=True)
    return [leaf for leaf, kind in pairs if kind is torch.Tensor]


def _apply(node: Node, args: Any, kwargs: Any, key: jax.Array | None, number: int) -> Any:
    if node.target is operator.getitem:
        return args[0][args[1]]
    if "with_effects" in str(node.target) and "_linalg_check" in str(args[1]):
        return None, None
    library, _, rest = str(node.target).partition(".")
    name = rest.partition(".")[0] if library == "aten" else ""
    if name.startswith(("_assert", "_linalg_check")):
        return None
    kwargs = {option: value for option, value in kwargs.items() if option not in _SETTLED}
    types = node.meta.get("val")

    def draw_key() -> jax.Array:
        if key is None:
            raise ValueError(NO_KEY)
        return jax.random.fold_in(key, number)

    try:
        if name in _PLAIN:
            result = _PLAIN[name](*args, **kwargs)
        elif name in _OF_RESULT_TYPE:
            dtype = _type_of(types).dtype
            args = [x.astype(dtype) if isinstance(x, jax.Array) else x for x in args]
            result = _OF_RESULT_TYPE[name](*args, **kwargs)
        elif name == "as_strided":
            result = indexing.as_strided(node.all_input_nodes[0].meta["val"], *args, **kwargs)
        elif name in elementwise.FACTORIES:
            result = elementwise.FACTORIES[name](_type_of(types), *args, **kwargs)
        elif name in random.OPERATIONS:
            result = random.OPERATIONS[name](draw_key, _type_of(types), *args, **kwargs)
        else:
            raise NotImplementedError
    except NotImplementedError as error:
        path, kind = _module_of(node)
        raise TypeError(
            f"The operation {node.target}{f' with {error}' * bool(error.args)}, in {path} (a "
            f"{kind}), has no JAX form in metagrad. Replace that module, or write it with other "
            "operations. A shape must not depend on the values in a tensor."
        ) from None
    except OverflowError as error:
        raise TypeError(
            f"In {_module_of(node)[0]}, {node.target} has an integer of more than 32 bits. Set "
            "`jax_enable_x64`."
        ) from error
    if isinstance(types, torch.Tensor):
        return _checked(node, result, types)
    return [x if x is None else _checked(node, x, t) for x, t in zip(result, types, strict=True)]


def _checked(node: Node, result: Any, like: torch.Tensor) -> jax.Array:
    result = jnp.asarray(result, tensors.jax_dtype(like.dtype))
    chex.assert_shape(result, tuple(like.shape), custom_message=str(node.target))
    return result


def _type_of(types: Any) -> jax.ShapeDtypeStruct:
    first = types if isinstance(types, torch.Tensor) else types[0]
    return jax.ShapeDtypeStruct(tuple(first.shape), tensors.jax_dtype(first.dtype))


def _module_of(node: Node) -> tuple[str, str]:
    """The path and the class of the innermost module that made a node."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", "Module")
    return path.partition(".")[2] or "the top module", str(kind).rpartition(".")[2]
