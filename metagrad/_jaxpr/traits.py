"""The one answer to "may this program be transformed?"."""

import enum
import functools
import operator
import weakref

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives

from metagrad._jaxpr.equations import checkpoint_of, has_backward_rule, inner_jaxprs


class Trait(enum.Flag):
    """Something that a program holds, at any depth."""

    NONE = 0
    BACKWARD_RULE = enum.auto()  # a `custom_vjp`
    BRANCH = enum.auto()
    CALLBACK = enum.auto()  # to Python or to foreign code, which may answer differently each time
    CHECKPOINT = enum.auto()
    CHECKPOINT_POLICY = enum.auto()
    EFFECT = enum.auto()  # a callback, a write to a reference, or the use of a named axis
    FINITENESS_TEST = enum.auto()
    FLOAT16 = enum.auto()
    HOOK = enum.auto()
    LEAN_BACKWARD_PASS = enum.auto()  # one of ours that stores less than JAX's would
    MESH = enum.auto()  # a `shard_map`, or a constraint on sharding
    PLATFORM_CHOICE = enum.auto()  # between a form for the CPU and one for all others
    ROOT = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()


class Change(enum.Enum):
    """A transformation, by the traits that rule it out."""

    # Forward mode cannot pass a backward rule, and skips a hook. An effect would happen twice.
    MIX_MODES = Trait.BACKWARD_RULE | Trait.HOOK | Trait.EFFECT
    # Forward mode sees through a lean backward pass, and so would store more.
    MIX_MODES_UNASKED = MIX_MODES | Trait.LEAN_BACKWARD_PASS
    # The gradient is taken for a cotangent of 1, which a rule or a hook may not be linear in, and
    # which undoes the loss scaling of float16. A root's solver would run twice in forward mode, and
    # a while loop has no gradient to take.
    TAKE_GRADIENT_EARLY = MIX_MODES | Trait.FLOAT16 | Trait.ROOT | Trait.WHILE
    # Each branch would copy all that it reads, and effects would lose their order.
    INLINE_STEPS = Trait.BRANCH | Trait.HOOK | Trait.EFFECT
    # A backward rule on a shared value must see the sum over all tasks, as under vmap.
    SPLIT_TASKS = Trait.BACKWARD_RULE
    # Two tasks would share one hook on a value that they share.
    RUN_SIDE_BY_SIDE = Trait.HOOK
    # A spare task would repeat an effect, and a callback that computes may wait for a busy device.
    SPREAD_TASKS = SPLIT_TASKS | Trait.HOOK | Trait.EFFECT | Trait.CALLBACK | Trait.MESH
    # A rule or a hook must see the whole kernel.
    FACTOR_STEPS = SPLIT_TASKS | INLINE_STEPS


# Our own primitives are entered here, or carry a `trait` among their parameters.
OF_PRIMITIVE: dict[Primitive, Trait] = {
    primitives.cond_p: Trait.BRANCH,
    primitives.is_finite_p: Trait.FINITENESS_TEST,
    primitives.scan_p: Trait.SCAN,
    primitives.while_p: Trait.WHILE,
}
_known: weakref.WeakKeyDictionary[Jaxpr, Trait] = weakref.WeakKeyDictionary()


def traits_of(jaxpr: Jaxpr) -> Trait:
    """All that `jaxpr` holds."""
    if jaxpr not in _known:  # one jitted function may be called from very many places
        nested = (traits_of(inner) for equation in jaxpr.eqns for inner in inner_jaxprs(equation))
        _known[jaxpr] = functools.reduce(
            operator.or_, [*map(_own, jaxpr.eqns), *nested], Trait.NONE
        )
    return _known[jaxpr]


def is_platform_choice(equation: JaxprEqn) -> bool:
    """Whether it is `lax.platform_dependent(cpu=..., default=...)`."""
    return equation.params.get("branches_platforms") == (("cpu",), None)


def _own(equation: JaxprEqn) -> Trait:
    if is_platform_choice(equation):
        return Trait.PLATFORM_CHOICE
    found = OF_PRIMITIVE.get(equation.primitive) or equation.params.get("trait", Trait.NONE)
    if checkpoint := checkpoint_of(equation):
        found |= Trait.CHECKPOINT | (Trait.CHECKPOINT_POLICY if checkpoint.policy else Trait.NONE)
    if has_backward_rule(equation):
        found |= Trait.BACKWARD_RULE
    if equation.params.keys() & {"callback", "target_name"} and equation.outvars:
        found |= Trait.CALLBACK
    if equation.primitive.name in ("shard_map", "sharding_constraint"):
        found |= Trait.MESH
    if equation.effects:
        found |= Trait.EFFECT
    if equation.primitive is primitives.ne_p and equation.invars[0] is equation.invars[1]:
        found |= Trait.FINITENESS_TEST  # `isnan`
    if any(getattr(var.aval, "dtype", None) == jnp.float16 for var in equation.outvars):
        found |= Trait.FLOAT16
    return found
