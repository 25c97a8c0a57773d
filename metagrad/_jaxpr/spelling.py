"""Checksums of a program that are the same in every process, for one version of JAX."""

import dataclasses
import enum
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from metagrad._jaxpr.equations import body_of, opened
from metagrad._jaxpr.program import Program

# These change how a result is reached, and by no more than rounding what it is.
_INCIDENTAL = frozenset({"name", "precision", "unroll", "prevent_cse", "donated_invars"})


class Spelling:
    """What a program does, apart from what it closes over.

    Attributes:
        operations: A checksum of its operations and their wiring, with the numbers left out.
        numbers: The scalars that are written into it, in order.
        arrays: The larger constants that are.
    """

    def __init__(self, *programs: Program) -> None:
        self.numbers: list[str] = []
        self.arrays: list[Any] = []
        self._seen: dict[Jaxpr, int] = {}
        self.operations = self._jaxprs([program.code.jaxpr for program in programs])

    def _jaxprs(self, jaxprs: list[Any]) -> int:
        return zlib.crc32(repr([self._jaxpr(jaxpr) for jaxpr in jaxprs]).encode())

    def _jaxpr(self, closed: Any) -> int:
        self.arrays += getattr(closed, "consts", ())
        jaxpr = opened(closed)
        if jaxpr in self._seen:
            return self._seen[jaxpr]
        names = {var: number for number, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

        def atom(value: Any) -> Any:
            dtype = getattr(value.aval, "dtype", None)
            kind = getattr(value.aval, "shape", None), str(dtype)
            if not isinstance(value, Literal):
                return kind, names.setdefault(value, len(names))
            if np.ndim(value.val):
                self.arrays.append(value.val)
            else:
                self.numbers.append(str(np.asarray(value.val, dtype)[()]))
            return kind

        lines = []
        for equation in jaxpr.eqns:
            body = body_of(equation)
            params = equation.params if body is None else {"body": body}
            atoms = list(map(atom, (*equation.invars, *equation.outvars)))
            lines.append((equation.primitive.name, self._param(params), atoms))
        self._seen[jaxpr] = zlib.crc32(repr((lines, list(map(atom, jaxpr.outvars)))).encode())
        return self._seen[jaxpr]

    def _param(self, value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._jaxpr(value)
        if isinstance(value, Mapping):
            return [(k, self._param(value[k])) for k in sorted(value) if k not in _INCIDENTAL]
        if isinstance(value, tuple | list):
            return list(map(self._param, value))
        if isinstance(value, int | float | str | np.generic | np.dtype | enum.Enum | None):
            return str(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type | jax.sharding.Sharding):
            return self._param({x.name: getattr(value, x.name) for x in dataclasses.fields(value)})
        return None  # a function or a placement, which another process would spell differently
