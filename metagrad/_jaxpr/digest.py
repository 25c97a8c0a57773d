"""The one answer to "is this the same function?".

Each value is named after the operation that made it and that operation's operands. A custom rule
counts by what it computes now, so it is traced; the function around it is never differentiated.
"""

import dataclasses
import enum
import functools
import hashlib
import types
import weakref
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

from metagrad._jaxpr import equations
from metagrad._jaxpr.sources import is_jax_function

_DEEPEST_RULE = 4  # a rule within n others decides only derivatives of an order above n
# These change how a result is reached, and by no more than rounding what it is.
_INCIDENTAL = frozenset({"accuracy", "name", "precision", "unroll", "weak_type"})
_MERE_PLACEMENTS = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})
_keys: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def key_of(jaxpr: Any, rules: tuple[Any, ...] = ()) -> Hashable:
    """A value that is equal for two traces in this process if one compilation can serve both."""
    if (key := _keys.get(jaxpr)) is None:
        reader = _Key(rules)
        inputs = [reader.name(i, x.aval) for i, x in enumerate(equations.opened(jaxpr).invars)]
        outputs = tuple(reader.read(jaxpr, inputs))
        key = _Hashed((tuple(reader.lines), outputs))
        if not rules:  # or it leaves those out
            _keys[jaxpr] = key
    return key


class _Reader:
    """Names a jaxpr's outputs, from names for its inputs."""

    def __init__(self, rules: tuple[Any, ...] = ()) -> None:
        self.rules = rules  # that are being read

    def name(self, *parts: Any) -> Any:
        raise NotImplementedError

    def constant(self, value: Any, aval: Any, reader: JaxprEqn | None) -> Any:
        raise NotImplementedError

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def read(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = equations.opened(closed)
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
            names[var] = self.constant(value, var.aval, None)

        def of(atom: Any, at: JaxprEqn | None = None) -> Any:
            return self.constant(atom.val, atom.aval, at) if type(atom) is Literal else names[atom]

        for equation in jaxpr.eqns:
            results = self.apply(equation, [of(atom, equation) for atom in equation.invars])
            names.update(zip(equation.outvars, results, strict=True))
        return list(map(of, jaxpr.outvars))

    def rule_of(self, equation: JaxprEqn) -> tuple[Any, tuple[Any, ...]]:
        """A call's derivative, and the rules to read it under. Most rules call their function."""
        source = equations.rule_source(equation)
        if source in self.rules or len(self.rules) == _DEEPEST_RULE:
            return None, self.rules
        try:
            return equations.derivative_of(equation), (*self.rules, source)
        except Exception as error:  # such as a rule that only explains why there is none
            return error, self.rules


class _Key(_Reader):
    def __init__(self, rules: tuple[Any, ...]) -> None:
        super().__init__(rules)
        self.lines: list[Hashable] = []

    def name(self, *parts: Any) -> int:
        self.lines.append(parts)
        return len(self.lines)

    def constant(self, value: Any, aval: Any, reader: JaxprEqn | None) -> Hashable:
        if isinstance(value, jax.Array | jax.Ref):
            return _Same(value)
        content = np.asarray(value).tobytes()  # NumPy's arrays can be written in place
        return aval, content if len(content) < 64 else hashlib.sha256(content).digest()

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> list[tuple[int, int]]:
        # Most are arithmetic, with nothing to read, and an eager step reads each at every call.
        is_bare = all(value is None for value in equation.params.values())
        params = tuple(equation.params) if is_bare else self._part(self._params(equation), ())
        where = equation.ctx, equation.source_info.name_stack
        number = self.name(equation.primitive, params, where, *operands)
        return [(number, i) for i in range(len(equation.outvars))]

    def _params(self, equation: JaxprEqn) -> Any:
        if equations.has_custom_rule(equation):
            rule, rules = self.rule_of(equation)
            is_traced = isinstance(rule, Jaxpr | ClosedJaxpr)
            return [equations.body_of(equation), key_of(rule, rules) if is_traced else rule]
        if checkpoint := equations.checkpoint_of(equation):
            return [checkpoint, equation.params.get("prevent_cse")]
        return equation.params

    def _part(self, value: Any, within: tuple[Any, ...], is_users: bool = False) -> Any:
        """A function made anew is the same if its code is, and all that it closes over."""
        kind = type(value)
        if kind in (int, str, bool, float, types.NoneType):
            return kind, value
        if kind in (Jaxpr, ClosedJaxpr):
            return key_of(value, self.rules)
        if kind is types.FunctionType and value not in within:
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
            held = *cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()
            is_users = not str(value.__globals__.get("__name__")).startswith(("jax.", "metagrad."))
            code = value.__code__, _Same(value.__globals__)
            return code, self._part(held, (*within, value), is_users)
        if kind is functools.partial:
            parts: Any = value.func, value.args, *value.keywords.items()
        elif kind is tuple or (kind is list and not is_users):  # a user's list may be a log
            parts = value
        elif kind is dict and not is_users:
            return tuple([(k, self._part(x, within)) for k, x in value.items()])
        elif getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            try:
                hash(value)
            except TypeError:
                return _Same(value)
            return kind, value
        is_users |= kind is functools.partial
        return kind, *[self._part(part, within, is_users) for part in parts]


class Digest(_Reader):
    """A program as any process sees it, whatever its jits, checkpoints, placements and precision.

    Attributes:
        value: Stands for its operations and numbers, and for where it reads which of `arrays`.
        arrays: The values that it closes over, by their names in it.
        first_use: For each name of an array, each number and each kind of operation, an equation.
        calls_host: Whether Python code computes a part of its result.
    """

    def __init__(self, jaxpr: Jaxpr, closure: Sequence[Any]) -> None:
        super().__init__()
        self.arrays: dict[str, Any] = {}
        self.first_use: dict[tuple[str, str], JaxprEqn | None] = {}
        self.calls_host, self._depth, self._effects = False, 0, ""
        self._names: dict[int, str] = {}
        self._call: JaxprEqn | None = None  # of one of JAX's functions, which stands for its body
        arguments = enumerate(jaxpr.invars[len(closure) :])
        inputs = [*map(_Same, closure), *(self.name(i, _type(x.aval)) for i, x in arguments)]
        outputs = [self._used(x, None) for x in self.read(jaxpr, inputs)]
        self.value = self.name(outputs, self._effects)

    def name(self, *parts: Any) -> str:
        return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()

    def constant(self, value: Any, aval: Any, reader: JaxprEqn | None) -> Any:
        if aval.shape or isinstance(value, jax.Array | jax.Ref):
            return _Same(value)
        number = str(np.asarray(value, aval.dtype)[()])
        self.first_use.setdefault(("numbers", number), self._call or reader)
        return f"{aval.dtype} {number}"

    def _used(self, operand: Any, reader: JaxprEqn | None) -> str:
        """Arrays are numbered as they are first read, since a closure's order is JAX's choice."""
        if not isinstance(operand, _Same):
            return operand
        name = self._names.setdefault(id(operand.value), f"array {len(self._names)}")
        self.arrays[name] = operand.value
        self.first_use.setdefault(("arrays", name), self._call or reader)
        return name

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        if (body := equations.called(equation)) is not None:
            caller = self._call
            self._call = caller or (equation if is_jax_function(equation) else None)
            outputs, self._call = self.read(body, operands), caller
            return outputs
        results = [_type(var.aval) for var in equation.outvars]
        is_cast = primitive is primitives.convert_element_type_p
        if primitive.name in _MERE_PLACEMENTS or (
            is_cast and results == [_type(equation.invars[0].aval)]
        ):
            return operands
        if not results and not any(
            isinstance(x.aval, jax.ref.AbstractRef) for x in equation.invars
        ):
            return []  # it only prints or reports
        self.calls_host |= equations.calls_python(equation)
        kind, parts = primitive.name, []
        if equations.has_custom_rule(equation):
            (rule, rules), outer = self.rule_of(equation), self.rules
            kind, parts = "custom rule", [self._part(equations.body_of(equation))]
            self.rules = rules
            parts.append(self._part(rule))
            self.rules = outer
        elif primitive is primitives.scan_p:
            shared, carry, rows = equations.scan_operands(equation, operands)
            operands = [*carry, *rows]
            parts = [params["length"], params["reverse"], self._inner(params["jaxpr"], shared)]
        else:
            parts = self._part(params)
        name = self.name(kind, parts, [self._used(x, equation) for x in operands], results)
        self.first_use.setdefault(("operations", kind), self._call or equation)
        if equation.effects and not results:
            self._effects = self.name(self._effects, name)
        return [f"{name} {i}" for i in range(len(results))]

    def _inner(self, jaxpr: Any, given: Sequence[Any] = ()) -> list[str]:
        self._depth += 1
        own = range(len(equations.opened(jaxpr).invars) - len(given))
        outputs = self.read(jaxpr, [*given, *(f"input {self._depth} {i}" for i in own)])
        self._depth -= 1
        return [self._used(x, None) for x in outputs]

    def _part(self, value: Any) -> Any:
        if isinstance(inner := getattr(value, "jaxpr", value), Jaxpr):
            return self._inner(value if isinstance(value, ClosedJaxpr) else inner)
        if isinstance(value, Mapping):  # a new parameter of an operation starts as None
            parts = ((k, self._part(value[k])) for k in sorted(value) if k not in _INCIDENTAL)
            return [pair for pair in parts if pair[1] is not None]
        if isinstance(value, tuple | list):
            return list(map(self._part, value))
        if isinstance(value, int | float | str | np.generic | np.dtype | enum.Enum):
            return str(value)
        if isinstance(value, np.ndarray):
            return zlib.crc32(value.tobytes())
        if dataclasses.is_dataclass(value) and not isinstance(value, type | jax.sharding.Sharding):
            return self._part({x.name: getattr(value, x.name) for x in dataclasses.fields(value)})
        return None  # a function or a placement, which another process would spell differently


def _type(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"


_EMPTY_CELL = types.CellType()


@dataclasses.dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for the very same object, which it keeps alive."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class _Hashed(tuple[Any, ...]):
    """A tuple that is hashed once, however many programs hold it."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash
