"""Weights that are a base plus a low-rank term, and operations that never add the two."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import scan_operands
from metagrad._jaxpr.interpreter import bind, enter, interpret
from metagrad._jaxpr.primitives import original_of
from metagrad._jaxpr.program import Program

_RANK = 50  # an axis's label for `einsum`, beyond those of any operand


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """`base`, if any, plus the product of two factors, whose leading axes are summed over.

    `axes` has, for each axis of the weight, its number among the factors' other axes.
    """

    base: jax.Array | None
    first: jax.Array
    last: jax.Array
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def factors(self, labels: list[int]) -> list[Any]:
        """The arguments of `einsum` for the low-rank term, whose axes have these labels."""
        own, cut = [labels[self.axes.index(n)] for n in range(len(labels))], self.first.ndim - 1
        dtype = (self.first if self.base is None else self.base).dtype
        first, last = (x.astype(dtype) for x in (self.first, self.last))
        return [first, [_RANK, *own[:cut]], last, [_RANK, *own[cut:]]]


class _Layers(NamedTuple):
    """Like weights for a `scan`, with a row in each of their arrays for each layer."""

    rows: LowRank


def summed(value: Any) -> Any:
    """The weight that a `LowRank` stands for. Any other value as it is."""
    if not isinstance(value, LowRank):
        return jax.vmap(summed)(value.rows) if isinstance(value, _Layers) else value
    labels = list(range(len(value.axes)))
    term = jnp.einsum(*value.factors(labels), labels)
    return term if value.base is None else value.base + term


def run_with_low_rank(program: Program, weights: list[LowRank]) -> PyTree:
    """`program(weights)`. An operation that cannot use the factors gets the sum."""
    return program.result(list(map(summed, _run(program.code.jaxpr, [*program.closure, *weights]))))


def _run(jaxpr: Any, inputs: list[Any]) -> list[Any]:
    return interpret(_apply, jaxpr, inputs)


def _apply(equation: Any, operands: list[Any]) -> Sequence[Any]:
    if not any(isinstance(operand, LowRank | _Layers) for operand in operands):
        return bind(equation, operands)
    if equation.primitive is lax.stack_p and not equation.params["axis"]:
        return _stacked(operands) or bind(equation, map(summed, operands))
    if equation.primitive is lax.scan_p:
        shared, carry, rows = scan_operands(equation, operands)
        operands = [
            *shared,
            *carry,
            *(x.rows if isinstance(x, _Layers) else summed(x) for x in rows),
        ]
    if (results := enter(_run, equation, operands, summed)) is not None:
        return results
    is_plain = not any(isinstance(operand, _Layers) for operand in operands)
    return (is_plain and on_factors(equation, operands)) or bind(equation, map(summed, operands))


def _stacked(weights: list[Any]) -> list[_Layers] | None:
    adapted = [x for x in weights if isinstance(x, LowRank)]
    if len({(x.first.shape, x.last.shape, x.axes) for x in adapted}) != 1:
        return None
    if len(adapted) < len(weights):  # the others get a term of zero
        zero = jax.tree.map(jnp.zeros_like, dataclasses.replace(adapted[0], base=None))
        weights = [
            x if isinstance(x, LowRank) else dataclasses.replace(zero, base=summed(x))
            for x in weights
        ]
    return [_Layers(jax.tree.map(lambda *rows: lax.stack(rows), *weights))]


def on_factors(equation: Any, operands: list[Any]) -> list[Any] | None:
    """The result of an operation on one `LowRank`, or None if that needs the sum."""
    adapted = [i for i, operand in enumerate(operands) if isinstance(operand, LowRank)]
    primitive, weight = original_of(equation).primitive, operands[adapted[0]]

    def on_base() -> Any:
        bases = [x.base if isinstance(x, LowRank) else x for x in operands]
        return None if weight.base is None else bind(equation, bases)[0]

    if primitive in (lax.transpose_p, lax.convert_element_type_p):
        axes = tuple(weight.axes[i] for i in equation.params.get("permutation", ())) or weight.axes
        return [dataclasses.replace(weight, base=on_base(), axes=axes)]
    term = None
    if primitive is lax.dot_general_p and len(adapted) == 1:
        term = _product(equation, operands)
    elif equation.primitive is lax.conv_general_dilated_p and adapted == [1]:
        term = _convolution(equation, *operands)
    if term is None:
        return None
    term = term.astype(equation.outvars[0].aval.dtype)
    return [term if weight.base is None else on_base() + term]


def _product(equation: Any, operands: list[Any]) -> jax.Array:
    summed, batch = equation.params["dimension_numbers"]
    sizes = [atom.aval.ndim for atom in equation.invars]
    left, right = list(range(sizes[0])), list(range(sizes[0], sum(sizes)))
    for mine, theirs in zip([*summed[0], *batch[0]], [*summed[1], *batch[1]], strict=True):
        right[theirs] = mine
    result = [*batch[0], *(n for n in left + right if (n in left) != (n in right))]
    arguments: list[Any] = []
    for operand, labels in zip(operands, (left, right), strict=True):
        arguments += operand.factors(labels) if isinstance(operand, LowRank) else [operand, labels]
    return jnp.einsum(*arguments, result, precision=equation.params["precision"])


def _convolution(equation: Any, x: jax.Array, kernel: LowRank) -> jax.Array | None:
    """A convolution to as many channels as the rank, and a product from there."""
    params, count = equation.params, len(kernel.axes)
    _, (outputs, *_), (_, channels, *_) = params["dimension_numbers"]
    is_grouped = params["feature_group_count"] * params["batch_group_count"] > 1
    factors = kernel.factors(list(range(count)))
    if factors[1] == [_RANK, outputs]:
        factors = factors[2:] + factors[:2]
    down, labels, up, up_labels = factors
    if is_grouped or up_labels != [_RANK, outputs]:
        return None
    thin = jnp.einsum(down, labels, [_RANK if n == outputs else n for n in range(count)])
    (narrow,) = bind(equation, [x, thin])
    return jnp.moveaxis(jnp.tensordot(narrow, up, (channels, 0)), -1, channels)
