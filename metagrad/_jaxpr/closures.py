"""A jit that follows what its function closes over.

JAX's own compiles large arrays in, and keeps the value that a variable had at the first call.
"""

import collections
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from metagrad._checks import PyTree
from metagrad._jaxpr.program import Code, Program, hoisted
from metagrad._jaxpr.reads import Reader, Reads
from metagrad._jaxpr.spelling import Spelling
from metagrad._jaxpr.traits import Trait

_LARGE_BYTES = 2**16
_KEPT_PROGRAMS = 8
# JAX keys its caches by this, so a jit or a checkpoint inside is traced again too.
_edition, _editions = jax.make_user_context(0), itertools.count(1)


class ClosureJit(Reader):
    """`jax.jit(fn)`, traced again once anything that can be reached from `roots` is replaced."""

    def __init__(self, fn: Callable[..., PyTree], roots: Any) -> None:
        self._fn, self.roots = fn, roots
        self._reads: Reads | None = None
        self._plain, self._traced = jax.jit(fn), jax.make_jaxpr(fn, return_shape=True)
        self._with_closure = jax.jit(lambda program, args: program(*args))
        self._codes: weakref.WeakKeyDictionary[Any, Code] = weakref.WeakKeyDictionary()
        self._recent: collections.OrderedDict[Hashable, Code] = collections.OrderedDict()
        self._is_plain = self._has_changed = False

    def __call__(self, *args: PyTree) -> PyTree:
        if self._reads is not None and not self._reads.is_same(Reads(self.roots)):
            self._reads, self._is_plain, self._has_changed = None, False, True
            self._traced = jax.make_jaxpr(_afresh(self._fn), return_shape=True)
        if self._is_plain:
            return self._plain(*args)
        closed, outputs = self._traced(*args)
        self._reads = self._reads or Reads(self.roots)
        # JAX passes the closure itself if any of it is traced.
        is_little = _is_traced(closed.consts) or sum(map(_bytes, closed.consts)) < _LARGE_BYTES
        if is_little and not self._has_changed:
            self._is_plain = True
            return self._plain(*args)
        if closed.jaxpr not in self._codes:
            self._codes[closed.jaxpr] = Code(hoisted(closed.jaxpr), outputs)
        program = Program(list(closed.consts), self._codes[closed.jaxpr])
        if self._has_changed and not _is_traced(program.inputs(args)):
            program = self._compiled_before(program)
        return self._with_closure(program, args)

    def _compiled_before(self, program: Program) -> Program:
        """An earlier trace with the same values, so that a change elsewhere compiles nothing."""
        if program.has(Trait.CALLBACK | Trait.EFFECT | Trait.MESH):
            return program
        spelling, jaxpr = Spelling(program), program.code.jaxpr
        key = (
            spelling.operations,
            tuple(spelling.numbers),
            tuple(jax.device_get(array).tobytes() for array in spelling.arrays),
            tuple(var.aval for var in jaxpr.invars),
            jax.tree.structure(program.outputs),
            jax.config.values["jax_default_matmul_precision"],
        )
        code = self._recent[key] = self._recent.pop(key, program.code)
        if len(self._recent) > _KEPT_PROGRAMS:
            self._recent.popitem(last=False)
        return Program(program.closure, code)


def _afresh(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    edition = next(_editions)

    def call(*args: PyTree) -> PyTree:
        with _edition(edition):
            return fn(*args)

    return call


def _is_traced(values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def _bytes(constant: Any) -> int:
    kind = jax.typeof(constant)
    return kind.size * kind.dtype.itemsize
