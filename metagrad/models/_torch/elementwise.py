"""ATen's operations on each entry. At a kink, each has the slope that PyTorch gives it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

Table: TypeAlias = dict[str, Callable[..., Any]]


def _abs(x: jax.Array) -> jax.Array:
    return jnp.abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x)


def _clamp(x: jax.Array, min: Any = None, max: Any = None) -> jax.Array:
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> jax.Array:
    if rounding_mode == "trunc":
        is_whole = jnp.issubdtype(jnp.result_type(x, y), jnp.integer)
        return (x - jnp.fmod(x, y)) // y if is_whole else jnp.trunc(x / y)
    return jnp.floor_divide(x, y) if rounding_mode else jnp.divide(x, y)


def _elu(x: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> jax.Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _hardtanh(x: jax.Array, low: float = -1, high: float = 1) -> jax.Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _pow(x: Any, power: Any) -> jax.Array:
    # A whole power has all its derivatives at zero, and needs no logarithm.
    is_whole = isinstance(power, float) and power.is_integer()
    return jnp.power(x, int(power) if is_whole else power)


def _softplus(x: jax.Array, beta: float = 1, threshold: float = 20) -> jax.Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _binary_cross_entropy(x: jax.Array, target: Any, weight: Any = None, reduction: int = 1) -> Any:
    def log(p: jax.Array) -> jax.Array:
        return jnp.where(p > 0, jnp.maximum(jnp.log(jnp.where(p > 0, p, 1)), -100), -100)

    losses = -(target * log(x) + (1 - target) * log(1 - x)) * (1 if weight is None else weight)
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


_AS_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh exp exp2 expm1 floor fmax fmin fmod hypot
    log log10 log1p log2 logaddexp maximum minimum reciprocal remainder round sign sin sinc sinh
    sqrt tan tanh trunc
"""
_TESTS = "isinf isnan logical_and logical_not logical_or logical_xor signbit"

# Their arrays are first converted to the type of the result, as PyTorch does.
OF_RESULT_TYPE: Table = {name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()} | {
    "add": lambda x, y, alpha=1: jnp.add(x, _scaled(y, alpha)),
    "binary_cross_entropy": _binary_cross_entropy,
    "clamp": _clamp,
    "digamma": special.digamma,
    "div": _div,
    "elu": _elu,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "lgamma": special.gammaln,
    "log_sigmoid": jax.nn.log_sigmoid,
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x), None),
    "mul": jnp.multiply,
    "neg": jnp.negative,
    "pow": _pow,
    "relu": jax.nn.relu,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": _softplus,
    "sub": lambda x, y, alpha=1: jnp.subtract(x, _scaled(y, alpha)),
}
OF_ANY_TYPE: Table = {name: getattr(jnp, name) for name in _TESTS.split()} | {
    "abs": _abs,
    "eq": jnp.equal,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "le": jnp.less_equal,
    "lt": jnp.less,
    "ne": jnp.not_equal,
    "where": jnp.where,
}


def _arange(like: Any, start: Any, end: Any = None, step: Any = 1) -> jax.Array:
    return (0 if end is None else start) + step * jnp.arange(like.shape[0], dtype=like.dtype)


def _full(like: Any, value: Any) -> jax.Array:
    if isinstance(value, int) and jnp.issubdtype(like.dtype, jnp.integer):  # of 64 bits, perhaps
        value = max(jnp.iinfo(like.dtype).min, min(value, jnp.iinfo(like.dtype).max))
    return jnp.full(like.shape, value, like.dtype)


# These take the type of the result first.
FACTORIES: Table = {
    **dict.fromkeys(("empty", "empty_permuted", "empty_strided"), lambda like, *_: _full(like, 0)),
    **dict.fromkeys(("fill", "full", "full_like"), lambda like, _, value: _full(like, value)),
    "arange": _arange,
    "scalar_tensor": _full,
}
