"""A compiled scalar function around one point, with the gradient that is claimed for it."""

import copy
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, first_difference, named_leaves, real_scalar, require_function
from metagrad._jaxpr.nonfinite import culprit
from metagrad._jaxpr.precision import in_float64
from metagrad._jaxpr.program import trace
from metagrad._trees import combine, partition_real


class Landscape:
    """Holds the point and the gradient as lists of float64 leaves, for arithmetic on the host."""

    def __init__(
        self, fn: Callable[[PyTree], jax.typing.ArrayLike], meta: PyTree, gradient: PyTree
    ) -> None:
        require_function(fn, "fn", "lambda meta: scalar")
        self._real, rest = partition_real(meta, "meta")
        require_concrete(self._real)
        self.names = [name for name, _ in named_leaves(self._real, "meta")]
        self.dtypes = [leaf.dtype for leaf in jax.tree.leaves(self._real)]
        self.point = self.leaves(self._real, "meta")
        self._fn: Callable[..., jax.Array] = jax.jit(
            lambda real: real_scalar(fn(combine(real, rest)), "fn")
        )
        value = self._call({})
        require_concrete(value)
        self.value = float(value)
        self.eps = max(float(jnp.finfo(dtype).eps) for dtype in (value.dtype, *self.dtypes))
        if gradient is None:
            gradient = jax.jit(jax.grad(self._fn))(self._moved({}))
        self.gradient = self.leaves(gradient, "gradient")

    def leaves(self, tree: PyTree, name: str) -> list[np.ndarray]:
        """The entries of a tree like `meta`, without those for its integer leaves."""
        try:
            tree = jax.tree.map(
                lambda real, leaf: None if real is None else leaf,
                self._real,
                tree,
                is_leaf=lambda real: real is None,
            )
        except ValueError as error:
            raise ValueError(f"`{name}` must have the structure of `meta`: {error}") from error
        if difference := first_difference(self._real, tree, "meta", dtypes=False):
            raise ValueError(f"From `meta` to `{name}`, {difference}. Pass a tree like `meta`.")
        return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(tree)]

    def culprit(self, *, of_gradient: bool) -> str | None:
        """The operation that keeps the value, or JAX's gradient of it, from being finite."""
        return culprit(jax.grad(self._fn) if of_gradient else self._fn, self._moved({}))

    def change(self, steps: Mapping[int, np.ndarray]) -> float:
        """How the value changes when the leaves with these numbers take these steps."""
        return float(self._call(steps)) - self.value

    @functools.cached_property
    def widened(self) -> "Landscape | None":
        """The same function computed in float64. None if it already is, or cannot be."""
        if self.eps < 1e-10:
            return None
        program, wide = trace(self._fn, self._moved({})), copy.copy(self)
        compiled = jax.jit(lambda program, real: in_float64(program, real))

        def fn(real: PyTree) -> jax.Array:
            with jax.enable_x64(True):
                return compiled(program, real)

        wide._fn, wide.eps = fn, float(np.finfo(np.float64).eps)
        wide.dtypes = [np.dtype(np.float64)] * len(self.dtypes)
        try:
            wide.value = float(wide._call({}))
        except (TypeError, ValueError, RuntimeError):  # no float64 form, or none on this device
            return None
        return wide if math.isfinite(wide.value) else None

    def _call(self, steps: Mapping[int, np.ndarray]) -> jax.Array:
        return self._fn(self._moved(steps))

    def _moved(self, steps: Mapping[int, np.ndarray]) -> PyTree:
        with np.errstate(over="ignore"):
            leaves = [
                np.asarray(x + steps.get(i, 0.0), dtype)
                for i, (x, dtype) in enumerate(zip(self.point, self.dtypes, strict=True))
            ]
        return jax.tree.unflatten(jax.tree.structure(self._real), leaves)


def require_concrete(tree: PyTree) -> None:
    """Reject values from inside jit, grad or vmap."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise TypeError(
            "Diagnostics read values on the host, but these are traced. Call them outside jit, "
            "grad and vmap: they compile what they need."
        )


def length(leaves: list[np.ndarray]) -> float:
    """The Euclidean norm of all the entries."""
    return float(np.hypot.reduce(np.concatenate([[0.0], *map(np.ravel, leaves)])))
