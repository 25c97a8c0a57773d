"""Tell what an equation is, in whichever form this version of JAX and its options give it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import hijax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

# Under `jax_remat3` and `jax_custom_vjp3`, one primitive carries an object of this class.
_HIGH_LEVEL: Any = getattr(hijax, "HiPrim", None) or vars(hijax)["VJPHiPrimitive"]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The parts of a `jax.checkpoint`."""

    jaxpr: Any
    policy: Any
    prevent_cse: bool
    is_recomputation: bool  # whether it is the second run, in a backward pass

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` under a checkpoint like this one."""
        return jax.checkpoint(fn, policy=self.policy, prevent_cse=self.prevent_cse)


def _high_level(equation: JaxprEqn) -> Any:
    return next((x for x in equation.params.values() if isinstance(x, _HIGH_LEVEL)), None)


def checkpoint_of(equation: JaxprEqn) -> Checkpoint | None:
    """The checkpoint that `equation` is, if it is one."""
    params = getattr(_high_level(equation), "params", {})
    if equation.primitive is primitives.remat_p:
        params = equation.params
    if not {"jaxpr", "policy"} <= params.keys():
        return None
    prevent_cse = params.get("prevent_cse") is not False
    is_recomputation = params.get("differentiated", False)
    return Checkpoint(params["jaxpr"], params["policy"], prevent_cse, is_recomputation)


def has_backward_rule(equation: JaxprEqn) -> bool:
    """Whether it is a `custom_vjp`, or an operation whose derivatives cannot be seen."""
    if equation.primitive in (primitives.custom_vjp_call_p, primitives.custom_lin_p):
        return True
    found = _high_level(equation)
    is_mere_name = found is not None and found.params.keys() == {"name"}
    return found is not None and not is_mere_name and checkpoint_of(equation) is None


def has_custom_rule(equation: JaxprEqn) -> bool:
    """Whether it calls a function that was given its own derivative, for either mode."""
    if equation.primitive is primitives.custom_lin_p:  # the derivative itself
        return False
    return equation.primitive is primitives.custom_jvp_call_p or has_backward_rule(equation)


def rule_source(equation: JaxprEqn) -> Any:
    """Where the custom rule of a call was written."""
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params.get("bwd")
    return (rule or opened(body_of(equation))).debug_info.func_src_info


def derivative_of(equation: JaxprEqn) -> Any:
    """The jaxpr of one call's custom rule, as its Python code reads now."""
    types = [atom.aval for atom in equation.invars]
    first = equation.params.get("num_consts", 0)  # a rule has no derivative by its closure
    moving = [i for i in range(first, len(types)) if has_derivative(equation.invars[i])]

    def derivative(*inputs: Any) -> Any:
        def call(given: dict[int, Any]) -> list[Any]:
            operands = (given.get(i, x) for i, x in enumerate(inputs[: len(types)]))
            params = equation.primitive.get_bind_params(equation.params)
            results = jax.tree.leaves(equation.primitive.bind(*operands, **params))
            return list(itertools.compress(results, map(has_derivative, equation.outvars)))

        point = {i: inputs[i] for i in moving}
        if not has_backward_rule(equation):
            return jax.jvp(call, (point,), ({i: inputs[len(types) + i] for i in moving},))
        results, pullback = jax.vjp(call, point)
        return results, pullback(list(inputs[len(types) :]))

    outputs = [var.aval for var in equation.outvars if has_derivative(var)]
    vector = outputs if has_backward_rule(equation) else types
    with equation.ctx.manager:
        return jax.make_jaxpr(derivative)(*types, *vector)


def calls_python(equation: JaxprEqn) -> bool:
    """Whether a Python function computes its results. Equinox's only raise errors."""
    function = getattr(equation.params.get("callback"), "callback_func", None)
    is_an_assertion = str(getattr(function, "__module__", "")).startswith("equinox.")
    return "callback" in equation.params and bool(equation.outvars) and not is_an_assertion


def called(equation: JaxprEqn) -> Any:
    """The jaxpr of a jit or a checkpoint, whose derivatives are those of its body. Or None."""
    if equation.primitive is primitives.jit_p:
        return equation.params["jaxpr"]
    if equation.primitive is primitives.closed_call_p:
        return equation.params["call_jaxpr"]
    checkpoint = checkpoint_of(equation)
    return checkpoint and checkpoint.jaxpr


def body_of(equation: JaxprEqn) -> Any:
    """A jaxpr with the values of any call, though not with its custom derivatives. Or None."""
    if (jaxpr := called(equation)) is not None:
        return jaxpr
    if (found := _high_level(equation)) is not None:

        def expanded(*args: Any) -> list[Any]:
            return jax.tree.leaves(found.expand(*found.in_tree.unflatten(args)))

        return jax.make_jaxpr(expanded)(*(atom.aval for atom in equation.invars))
    return equation.params.get("call_jaxpr")


def is_call_of(equation: JaxprEqn, fn: Any) -> bool:
    """Whether it calls this jitted function of JAX's own."""
    if equation.primitive is not primitives.jit_p:
        return False
    source, code = opened(equation.params["jaxpr"]).debug_info, fn.__wrapped__.__code__
    # Its derivatives keep its name, but take or give more.
    is_plain = (len(equation.invars), len(equation.outvars)) == (code.co_argcount, 1)
    return is_plain and (source.func_name, source.func_filename) == (code.co_name, code.co_filename)


def opened(jaxpr: Any) -> Jaxpr:
    """The equations of a jaxpr that may be closed over its constants."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs that an equation holds."""
    checkpoint = checkpoint_of(equation)
    return [opened(checkpoint.jaxpr)] if checkpoint else list(jaxprs_in_params(equation.params))


def walk(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation at any depth, and how many times the scans around it run it."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        length = equation.params["length"] if equation.primitive is primitives.scan_p else 1
        for inner in inner_jaxprs(equation):
            yield from walk(inner, repeats * length)


def through_jits(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations that there would be without any `jit`."""
    for equation in jaxpr.eqns:
        if equation.primitive is primitives.jit_p:
            yield from through_jits(opened(equation.params["jaxpr"]))
        else:
            yield equation


def scan_operands(scan: JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], ...]:
    """A scan's constants, carries and stacked values. Versions of JAX name them differently."""
    body = scan.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(var.aval.shape == aval.shape for var, aval in zip(outer, inner, strict=True))

    end = unstacked(scan.invars, body.in_avals)
    start = end - unstacked(scan.outvars, body.out_avals)
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def reached(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs may have a derivative with respect to the flagged inputs."""
    found = dependants(jaxpr, inputs)
    return [not isinstance(atom, Literal) and atom in found for atom in jaxpr.outvars]


def dependants(jaxpr: Jaxpr, inputs: Sequence[bool]) -> set[Any]:
    """The variables that may have a derivative with respect to the flagged inputs."""
    found = {var for var, flag in zip(jaxpr.invars, inputs, strict=True) if flag}
    for equation in jaxpr.eqns:
        flags = [not isinstance(atom, Literal) and atom in found for atom in equation.invars]
        if not any(flags) or equation.primitive is primitives.stop_gradient_p:
            continue
        inner = called(equation)
        results = [True] * len(equation.outvars) if inner is None else reached(opened(inner), flags)
        pairs = zip(equation.outvars, results, strict=True)
        found.update(var for var, flag in pairs if flag and has_derivative(var))
    return found


def has_derivative(atom: Any) -> bool:
    """Whether a variable holds floating-point or complex numbers."""
    return jax.numpy.issubdtype(getattr(atom.aval, "dtype", bool), jax.numpy.inexact)


def alone(equation: JaxprEqn) -> Jaxpr:
    """A jaxpr of this one equation."""
    inputs, outputs = (
        [Var(x.aval) for x in atoms] for atoms in (equation.invars, equation.outvars)
    )
    return _empty().replace(
        invars=inputs,
        outvars=outputs,
        eqns=[equation.replace([*inputs], outputs)],
        effects=equation.effects,
        is_high=_high_level(equation) is not None,
    )


@functools.cache
def _empty() -> Jaxpr:
    jaxpr = jax.make_jaxpr(lambda: [])().jaxpr
    return jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names())


def calling(equation: JaxprEqn, fn: Callable[..., Sequence[Any]]) -> JaxprEqn:
    """An equation in place of this one, which gets its results from `fn(*operands)`."""
    with equation.ctx.manager:
        body = jax.make_jaxpr(lambda *xs: list(fn(*xs)))(*(atom.aval for atom in equation.invars))
    return as_jit(equation, body)


def as_jit(equation: JaxprEqn, body: Any) -> JaxprEqn:
    """An equation in place of this one, which calls a closed jaxpr."""
    counts = {1: len(equation.invars), 2: len(equation.outvars)}
    params = {
        name: value[:1] * counts[len(value)] if type(value) is tuple and value else value
        for name, value in _jit_of_one_operand_and_two_results().items()
    }
    params |= {"jaxpr": body, "name": ""}  # which a profile would show
    return equation.replace(primitive=primitives.jit_p, params=params)


@functools.cache
def _jit_of_one_operand_and_two_results() -> dict[str, Any]:
    def call(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return -x, x + x

    with jax.disable_jit(False), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(lambda x: jax.jit(call)(x))(1.0).eqns[0].params
