"""A scan whose backward pass follows the binomial schedule of Griewank and Walther (2000).

With `s` stored states and at most `r` repeats of any step, `C(s + r, s)` steps can be reversed.
Splitting at those numbers recomputes the least that `s` allows. The splits are worked out while
the program runs, so it holds no table of them.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays, row_at, row_shapes, zeros_of
from metagrad._jaxpr.program import Code, Program, trace
from metagrad._jaxpr.slopes import Sparse, pull, push
from metagrad._rules.custom_rule import Derivative, with_backward_pass
from metagrad._rules.forward_only import forward_only

_Advance: TypeAlias = Callable[[jax.Array, Arrays, PyTree], tuple[Arrays, PyTree]]


def step_evaluations(steps: int, slots: int) -> int:
    """How often a value and gradient run the step: Revolve's count, and one for the last output."""
    repeats = next(r for r in itertools.count() if math.comb(slots + r, slots) >= steps)
    return (repeats + 1) * steps - math.comb(slots + repeats, slots + 1) + 1


def binomial_scan(
    body: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    carry: PyTree,
    xs: PyTree,
    steps: int,
    slots: int,
    refusal: str,
) -> tuple[PyTree, PyTree]:
    """`lax.scan(body, carry, xs, steps)`, whose backward pass stores `slots` carries.

    Reverse mode of a derivative could not keep to that, and raises `ValueError(refusal)`.
    """
    program = trace(body, carry, row_shapes(xs))
    code, start = program.code, len(program.closure)
    carried = range(start, start + len(jax.tree.leaves(carry)))

    def scan_of(inputs: Arrays) -> _Scan:
        return _Scan(Program(list(inputs[:start]), code), list(inputs[carried.stop :]), steps)

    def plain(inputs: Arrays) -> Arrays:
        return scan_of(inputs).plainly(inputs[start : carried.stop])

    def derive(inputs: Arrays, wanted: list[int]) -> Derivative:
        live, reached = _spread(code, wanted, carried)

        def guarded(inputs: Arrays) -> Arrays:
            return [forward_only(x, refusal) if i in live else x for i, x in enumerate(inputs)]

        def forward(inputs: Arrays, _: _Stack, tangents: Sparse) -> Sparse:
            return dict(enumerate(push(plain, guarded(inputs), tangents)[1]))

        def backward(inputs: Arrays, stack: _Stack, cotangents: Sparse) -> Sparse:
            grads = scan_of(guarded(inputs)).backward(stack, live, cotangents)
            return {i: forward_only(grads[i], refusal) for i in wanted}

        inputs = guarded(inputs)
        results, stack = scan_of(inputs).storing(inputs[start : carried.stop], slots)
        return Derivative(results, reached, backward, stack, forward)

    inputs = program.inputs(jax.tree.map(jnp.asarray, (carry, xs)))
    return program.result(with_backward_pass(plain, derive, inputs))


def _spread(step: Code, wanted: Sequence[int], carried: range) -> tuple[list[int], list[int]]:
    """The inputs and the results of a step that have a derivative at some step of the loop."""
    live = set(wanted)
    while True:
        reached = step.reached_from(live)
        handed_on = {carried[i] for i in reached if i < len(carried)}
        if handed_on <= live:
            varying = {*reached, *(i - carried.start for i in live if i in carried)}
            return sorted(live), sorted(varying)
        live |= handed_on


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stack:
    """The carry in hand, and the earlier ones that are stored."""

    carry: Arrays
    position: jax.Array  # how many steps led to `carry`
    stored: Arrays  # per leaf, a row for each slot
    positions: jax.Array
    used: jax.Array

    def pushed(self) -> "_Stack":
        stored, positions = _put(
            (self.stored, self.positions), (self.carry, self.position), self.used
        )
        return _Stack(self.carry, self.position, stored, positions, self.used + 1)

    def popped(self) -> "_Stack":
        top = jnp.maximum(self.used - 1, 0)
        carry, position = row_at((self.stored, self.positions), top)
        return _Stack(carry, position, self.stored, self.positions, top)

    def moved_to(self, target: Any, advance: _Advance, extra: PyTree) -> tuple["_Stack", PyTree]:
        """Run on to position `target`, storing the carries from which to reverse it best."""

        def leg(pair: tuple[_Stack, PyTree]) -> tuple[_Stack, PyTree]:
            stack, extra = pair
            free = len(stack.positions) - stack.used
            end = stack.position + first_leg(target + 1 - stack.position, free)
            stack = stack.pushed()
            carry, extra = lax.fori_loop(
                stack.position, end, lambda i, pair: advance(i, *pair), (stack.carry, extra)
            )
            return dataclasses.replace(stack, carry=carry, position=end), extra

        return lax.while_loop(lambda pair: pair[0].position < target, leg, (self, extra))


@jax.jit
def first_leg(steps: ArrayLike, slots: ArrayLike) -> jax.Array:
    """How far to run before storing again, to reverse `steps` steps with `slots` free slots."""
    steps, slots = jnp.int32(steps), jnp.int32(slots)

    def one_more_repeat(counts: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        repeats, _, fewer, reach = counts
        repeats += 1
        whole, rest = jnp.divmod(reach, repeats)  # `reach * slots` could overflow
        return repeats, fewer, reach, reach + whole * slots + rest * slots // repeats

    start = tuple(map(jnp.int32, (0, 0, 0, 1)))
    _, two_fewer, fewer, _ = lax.while_loop(lambda c: c[-1] < steps, one_more_repeat, start)
    return jnp.minimum(fewer, steps - fewer + two_fewer)


@dataclasses.dataclass(frozen=True)
class _Scan:
    """A scan over flat lists. Its results are the last carry, then the stacked outputs."""

    body: Program
    xs: Arrays
    steps: int

    def step(self, carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        carry, output = map(jax.tree.leaves, self.body(carry, x))
        return carry, output

    def plainly(self, carry: Arrays) -> Arrays:
        return jax.tree.leaves(lax.scan(self.step, list(carry), self.xs, self.steps))

    def storing(self, carry: Arrays, slots: int) -> tuple[Arrays, _Stack]:
        """The results, and the stack as it is before the last step."""

        def advance(index: Any, carry: Arrays, outputs: Arrays) -> tuple[Arrays, Arrays]:
            carry, output = self.step(carry, row_at(self.xs, index))
            return carry, _put(outputs, output, index)

        zero, carry = jnp.int32(0), list(carry)
        stack = _Stack(carry, zero, _repeated(carry, slots), _repeated(zero, slots), zero)
        outputs = _repeated(zeros_of(jax.tree.leaves(self.body.outputs[1])), self.steps)
        stack, outputs = stack.moved_to(self.steps - 1, advance, outputs)
        return jax.tree.leaves(advance(self.steps - 1, stack.carry, outputs)), stack

    def backward(
        self, stack: _Stack, live: Sequence[int], cotangents: dict[int, jax.Array]
    ) -> dict[int, jax.Array]:
        """From the cotangents of some results, those of the `live` inputs, both by position."""
        closure, start, width = self.body.closure, len(self.body.closure), len(stack.carry)

        def advance(index: jax.Array, carry: Arrays, _: None) -> tuple[Arrays, None]:
            return self.step(carry, row_at(self.xs, index))[0], None

        def reverse(running: Any, of_outputs: dict[int, jax.Array]) -> Any:
            stack, sums, of_carry = running
            inputs = [*closure, *stack.carry, *row_at(self.xs, stack.position)]
            _, grads = pull(self.body.code, inputs, live, of_carry | of_outputs)
            sums = {i: total + grads.pop(i) for i, total in sums.items()}
            of_carry = {i: grads.pop(start + i) for i in of_carry}
            stack, _ = stack.popped().moved_to(stack.position - 1, advance, None)
            return (stack, sums, of_carry), grads

        sums = {i: jnp.zeros_like(closure[i]) for i in live if i < start}
        of_carry = {
            i: cotangents[i] if i in cotangents else jnp.zeros_like(leaf)
            for i, leaf in enumerate(stack.carry)
            if start + i in live
        }
        of_outputs = {i: cotangent for i, cotangent in cotangents.items() if i >= width}
        (_, sums, of_carry), of_xs = lax.scan(
            reverse, (stack, sums, of_carry), of_outputs, self.steps, reverse=True
        )
        return sums | {start + i: grad for i, grad in of_carry.items()} | of_xs


def _repeated(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (count,)), tree)


def _put(stacked: PyTree, row: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), stacked, row)
