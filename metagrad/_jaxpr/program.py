"""A traced function as a pytree whose leaves are the values that it closed over."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util
from jax.extend.core import Jaxpr, Literal, Var, primitives
from jax.interpreters import partial_eval

from metagrad._checks import PyTree
from metagrad._jaxpr.digest import key_of
from metagrad._jaxpr.equations import called, opened, reached
from metagrad._jaxpr.traits import Change, Trait, traits_of


class Code:
    """A jaxpr whose constants are its leading inputs. Equal if it computes the same."""

    def __init__(self, jaxpr: Jaxpr, outputs: PyTree) -> None:
        self.jaxpr = jaxpr
        self.outputs = outputs  # a tree of shapes and dtypes
        self._key: Hashable = None

    def __call__(self, inputs: Sequence[Any]) -> list[jax.Array]:
        """The leaves of the result, from the closure followed by the leaves of the arguments."""
        return jax.core.eval_jaxpr(self.jaxpr, [], *inputs)

    def reached_from(self, inputs: Collection[int]) -> list[int]:
        """The output leaves that may have a derivative by these inputs."""
        flags = reached(self.jaxpr, [i in inputs for i in range(len(self.jaxpr.invars))])
        return [i for i, flag in enumerate(flags) if flag]

    @functools.cached_property
    def sources(self) -> list[int | None]:
        """For each output leaf, the input that it merely hands on, if any."""
        return _sources(self.jaxpr)

    def key(self) -> Hashable:
        """Stands for what it computes, by its custom rules as they read at the first call."""
        self._key = self._key or (key_of(self.jaxpr), jax.tree.structure(self.outputs))
        return self._key

    def __eq__(self, other: object) -> bool:
        # JAX compares a tree with an older one unhashed, and by then a rule may read other values.
        return self is other or (self._key is not None and self._key == getattr(other, "_key", 0))

    def __hash__(self) -> int:
        return hash(self.key())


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
        return self.result(self.code(self.inputs(*args)))

    def inputs(self, *args: PyTree) -> list[Any]:
        """What `code` takes."""
        return [*self.closure, *jax.tree.leaves(args)]

    def result(self, leaves: Sequence[Any]) -> PyTree:
        """The tree for the leaves that `code` gives."""
        return jax.tree.unflatten(jax.tree.structure(self.outputs), leaves)

    def reached_from(self, arguments: Collection[int]) -> list[int]:
        """The output leaves that may have a derivative by these leaves of the arguments."""
        return self.code.reached_from({len(self.closure) + i for i in arguments})

    def needed_for(self, outputs: Collection[int]) -> list[int]:
        """The leaves of the arguments from which these output leaves are computed."""
        jaxpr = self.code.jaxpr
        _, used = partial_eval.dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])
        return [i for i, is_used in enumerate(used[len(self.closure) :]) if is_used]

    def has(self, traits: Trait) -> bool:
        """Whether it holds any of these."""
        return bool(traits_of(self.code.jaxpr) & traits)

    def allows(self, change: Change) -> bool:
        """Whether it may be transformed in this way."""
        return not self.has(change.value)

    def given(self, *args: PyTree) -> "Program":
        """The function of the arguments that follow these."""
        return Program(self.inputs(*args), self.code)

    def with_jaxpr(self, jaxpr: Jaxpr) -> "Program":
        """The same function, spelled in another way."""
        if jaxpr is self.code.jaxpr:
            return self
        return Program(self.closure, Code(jaxpr, self.outputs))

    def respelled(self, fn: Callable[..., list[Any]]) -> "Program":
        """The same function, as `fn` computes the result's leaves from what `code` takes."""
        flat = trace(fn, *(var.aval for var in self.code.jaxpr.invars))
        code = Code(flat.code.jaxpr, self.outputs)
        return Program([*flat.closure, *self.closure], code)

    def passes_through(self, position: int) -> bool:
        """Whether the output leaf at `position` is the argument leaf there, untouched."""
        return self.code.sources[position] == len(self.closure) + position


def trace(fn: Callable[..., PyTree], *args: PyTree) -> Program:
    """Trace `fn` on arrays or shapes, hoisting all that it closes over: integers and keys too."""
    # JAX remembers a function's trace, and would miss that a variable it reads has been rebound.
    closed, outputs = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    return _program(closed.jaxpr, closed.consts, outputs)


def trace_directly(fn: Callable[..., PyTree], *args: PyTree) -> Program:
    """`trace` without jit's half millisecond of bookkeeping. Its `outputs` are JAX's own types."""
    (leaves, given), returned = jax.tree.flatten(args), []

    def flat(*leaves: Any) -> list[Any]:
        outputs, structure = jax.tree.flatten(fn(*jax.tree.unflatten(given, leaves)))
        returned.append(structure)
        return outputs

    where = jax.api_util.debug_info("jit", fn, args, {})
    jaxpr, types, closure = partial_eval.trace_to_jaxpr_dynamic(
        linear_util.wrap_init(flat, debug_info=where), list(map(jax.typeof, leaves))
    )
    return _program(jaxpr, closure, jax.tree.unflatten(returned[0], types))


def _program(jaxpr: Jaxpr, closure: Sequence[Any], outputs: PyTree) -> Program:
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return Program(list(closure), Code(jaxpr, outputs))


def with_numbers_hoisted(program: Program) -> Program:
    """`program`, with its floats in its closure, so that a new rate is no new compilation."""
    jaxpr, hoisted = program.code.jaxpr, dict[Any, tuple[Var, Any]]()

    def of(atom: Any) -> Any:
        aval: Any = atom.aval
        if type(atom) is not Literal or aval.shape or aval.dtype.kind != "f":
            return atom
        if (key := (aval, np.asarray(atom.val).tobytes())) not in hoisted:
            hoisted[key] = Var(aval), atom.val
        return hoisted[key][0]

    # An exponent decides which derivative is exact at zero.
    equations = [
        x.replace(list(map(of, x.invars)))
        if Literal in map(type, x.invars) and x.primitive is not primitives.pow_p
        else x
        for x in jaxpr.eqns
    ]
    inputs = [*(var for var, _ in hoisted.values()), *jaxpr.invars]
    code = Code(jaxpr.replace(invars=inputs, eqns=equations), program.outputs)
    return Program([*(value for _, value in hoisted.values()), *program.closure], code)


def compiled(fn: Callable[..., Any], programs: PyTree, name: str = "", **options: Any) -> Any:
    """`jax.jit(fn)` for arguments that hold these programs. Forgetting them frees its compilations.

    `fn` reads nothing but its arguments, so nothing in it can go stale. A profile shows `name`.
    """
    found = jax.tree.leaves(programs, lambda node: isinstance(node, Program))
    return _jitted(fn, tuple(x.code for x in found if isinstance(x, Program)), name, **options)


@functools.lru_cache(maxsize=64)
def _jitted(fn: Callable[..., Any], codes: tuple[Code, ...], name: str, **options: Any) -> Any:
    own: Any = functools.partial(fn)
    own.__name__ = name or fn.__name__
    return jax.jit(own, **options)


def _sources(jaxpr: Jaxpr) -> list[int | None]:
    """The index of the input that each output hands on, also through jits and checkpoints."""
    found: dict[int, int | None] = {id(var): index for index, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        operands = [found.get(id(atom)) for atom in equation.invars]
        if any(x is not None for x in operands) and (inner := called(equation)) is not None:
            pairs = zip(equation.outvars, _sources(opened(inner)), strict=True)
            found |= {id(var): operands[index] for var, index in pairs if index is not None}
    return [found.get(id(atom)) for atom in jaxpr.outvars]
