"""Run a traced model on weights that are a base plus a low-rank term, without adding the two."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import called, checkpoint_of, scan_operands
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.program import Program

_RANK = 50  # an axis's label for `einsum`, beyond those of any operand


@dataclasses.dataclass(frozen=True)
class LowRank:
    """`base` plus the product of two factors, whose last axes are summed over.

    `axes` has, for each axis of `base`, its number among the factors' other axes.
    """

    base: jax.Array
    first: jax.Array
    last: jax.Array
    axes: tuple[int, ...]

    def factors(self, labels: list[int]) -> list[Any]:
        """The arguments of `einsum` for the low-rank term, whose axes have these labels."""
        own, cut = [labels[self.axes.index(n)] for n in range(len(labels))], self.first.ndim - 1
        first, last = (x.astype(self.base.dtype) for x in (self.first, self.last))
        return [first, [*own[:cut], _RANK], last, [*own[cut:], _RANK]]

    def summed(self) -> jax.Array:
        """The weight itself."""
        labels = list(range(self.base.ndim))
        return self.base + jnp.einsum(*self.factors(labels), labels)


def run_with_low_rank(program: Program, weights: list[LowRank]) -> PyTree:
    """`program(weights)`. An operation that cannot use the factors gets the sum."""
    return program.result(_summed(_run(program.code.jaxpr, [*program.closure, *weights])))


def _run(jaxpr: Any, inputs: list[Any]) -> list[Any]:
    return interpret(_apply, lambda constant: constant, jaxpr, inputs)


def _summed(values: list[Any]) -> list[Any]:
    return [value.summed() if isinstance(value, LowRank) else value for value in values]


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    adapted = [i for i, operand in enumerate(operands) if isinstance(operand, LowRank)]
    if not adapted:
        return bind(equation, operands)
    primitive, weight = equation.primitive, operands[adapted[0]]
    if checkpoint := checkpoint_of(equation):
        return checkpoint.wrap(lambda: _summed(_run(checkpoint.jaxpr, operands)))()
    if (body := called(equation)) is not None:
        return _run(body, operands)
    if primitive is lax.scan_p:
        return _scan(equation, operands)
    bases = [x.base if isinstance(x, LowRank) else x for x in operands]
    if primitive in (lax.transpose_p, lax.convert_element_type_p):
        axes = tuple(weight.axes[i] for i in equation.params.get("permutation", ())) or weight.axes
        return [dataclasses.replace(weight, base=bind(equation, bases)[0], axes=axes)]
    term = None
    if primitive is lax.dot_general_p and len(adapted) == 1:
        term = _product(equation, operands)
    elif primitive is lax.conv_general_dilated_p and adapted == [1]:
        term = _convolution(equation, *operands)
    if term is None:
        return bind(equation, _summed(operands))
    (result,) = bind(equation, bases)
    return [result + term.astype(result.dtype)]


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
    if factors[1] == [outputs, _RANK]:
        factors = factors[2:] + factors[:2]
    down, labels, up, up_labels = factors
    if is_grouped or up_labels != [outputs, _RANK]:
        return None
    thin = jnp.einsum(down, labels, [_RANK if n == outputs else n for n in range(count)])
    (narrow,) = bind(equation, [x, thin])
    return jnp.moveaxis(jnp.tensordot(narrow, up, (channels, 1)), -1, channels)


def _scan(equation: Any, operands: list[Any]) -> list[Any]:
    shared, start, rows = scan_operands(equation, operands)

    def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _summed(_run(equation.params["jaxpr"], [*shared, *carry, *row]))
        return results[: len(start)], results[len(start) :]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(body, _summed(start), _summed(rows), **options)
    return [*carry, *stacked]
