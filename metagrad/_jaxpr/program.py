"""A traced function as a pytree whose leaves are the values that it closed over."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives
from jax.interpreters import ad

from metagrad._checks import PyTree
from metagrad._jaxpr.signature import identity, signature


class Code:
    """A jaxpr whose constants are its leading inputs. Equal when the operations are the same."""

    def __init__(self, jaxpr: Jaxpr, outputs: PyTree, origin: Hashable = None) -> None:
        self.jaxpr = jaxpr
        self.outputs = outputs  # a tree of ShapeDtypeStruct
        self.origin = origin or object()  # stands for the traced function

    @functools.cached_property
    def _signature(self) -> Hashable:
        return signature(self.jaxpr, self.origin), jax.tree.structure(self.outputs)

    @functools.cached_property
    def primitive_names(self) -> frozenset[str]:
        @functools.cache  # one jitted function may be called from very many places
        def within(jaxpr: Jaxpr) -> frozenset[str]:
            nested = (within(inner) for e in jaxpr.eqns for inner in jaxprs_in_params(e.params))
            return frozenset(equation.primitive.name for equation in jaxpr.eqns).union(*nested)

        return within(self.jaxpr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._signature == other._signature

    def __hash__(self) -> int:
        return hash(self._signature)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A function with its closure made explicit, so that it can be differentiated or stopped."""

    closure: list[Any]
    code: Code = dataclasses.field(metadata={"static": True})

    @property
    def outputs(self) -> PyTree:
        """The shapes and dtypes of the result."""
        return self.code.outputs

    def __call__(self, *args: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.closure, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

    def uses(self, name: str) -> bool:
        """Whether the primitive called `name` occurs, at any depth."""
        return name in self.code.primitive_names

    def passes_through(self, position: int) -> bool:
        """Whether the output leaf at `position` is the argument leaf there, untouched."""
        return _source(self.code.jaxpr, position) == len(self.closure) + position

    def reached_from(self, inputs: Collection[int]) -> list[int]:
        """The output leaves that may have a derivative by these inputs. The closure comes first."""
        jaxpr = self.code.jaxpr
        flags = _reached(jaxpr, [i in inputs for i in range(len(jaxpr.invars))])
        return [i for i, flag in enumerate(flags) if flag]


def trace(fn: Callable[..., PyTree], *args: PyTree) -> Program:
    """Trace `fn` on arrays or shapes, hoisting all that it closes over: integers and keys too."""
    # JAX remembers a function's trace, and would miss that a variable it reads has been rebound.
    closed, outputs = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return Program(list(closed.consts), Code(opened, outputs, identity(fn)))


def row_shapes(stacked: PyTree) -> PyTree:
    """The shapes of one row of every leaf, even if there are no rows."""
    found = []

    def note(row: PyTree) -> None:
        found.append(jax.eval_shape(lambda: row))

    jax.eval_shape(jax.vmap(note, axis_size=None if jax.tree.leaves(stacked) else 1), stacked)
    return found[0]


def row_at(stacked: PyTree, index: jax.typing.ArrayLike) -> PyTree:
    """One row of every leaf, at an index that may be traced."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False),
        stacked,
    )


def zeros_of(types: PyTree) -> PyTree:
    """Zeros of these shapes and dtypes, spread over the devices as the types say."""
    return jax.tree.map(lambda like: ad.zeros_like_aval(jax.typeof(like)), types)


def walk(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation at any depth, and how many times the scans around it run it."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        length = equation.params["length"] if equation.primitive is primitives.scan_p else 1
        for inner in jaxprs_in_params(equation.params):
            yield from walk(inner, repeats * length)


def _source(jaxpr: Jaxpr, position: int) -> int | None:
    """The index of the input that an output merely hands on, also through jits and checkpoints."""
    atom: Any = jaxpr.outvars[position]
    for equation in reversed(jaxpr.eqns):
        is_call = equation.primitive in (primitives.jit_p, primitives.remat_p)
        if is_call and any(atom is var for var in equation.outvars):
            called = equation.params["jaxpr"]
            inner = _source(getattr(called, "jaxpr", called), equation.outvars.index(atom))
            if inner is None:
                return None
            atom = equation.invars[inner]
    return next((index for index, var in enumerate(jaxpr.invars) if var is atom), None)


def _reached(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs may have a derivative with respect to the flagged inputs."""
    reached = {var for var, flag in zip(jaxpr.invars, inputs, strict=True) if flag}

    def flags(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in reached for atom in atoms]

    for equation in jaxpr.eqns:
        if equation.primitive in (primitives.jit_p, primitives.remat_p):
            inner = equation.params["jaxpr"]
            results = _reached(getattr(inner, "jaxpr", inner), flags(equation.invars))
        else:
            passes = equation.primitive.name != "stop_gradient" and any(flags(equation.invars))
            results = [passes] * len(equation.outvars)
        reached.update(
            var
            for var, flag in zip(equation.outvars, results, strict=True)
            if flag and jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)
        )
    return flags(jaxpr.outvars)
