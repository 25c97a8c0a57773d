"""Argument checks, and the words that error messages use for pytrees."""

import operator
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Spell a leaf's path as `body/0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree, root: str) -> list[tuple[str, Any]]:
    """List each leaf with its path, which starts at `root`."""
    return [
        (f"{root}/{path_name(path)}" if path else root, leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def describe(leaf: Any) -> str:
    """Spell an array's type as `float32[3, 4]`."""
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return f"{aval.dtype}{list(aval.shape)}"


def whole_number(value: Any, name: str, *, least: int | None = 0) -> int:
    """Return `value` as a Python int that is known while tracing and at least `least`."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"`{name}` must be known while tracing, but it is a traced array. "
            "Pass a Python int, and mark it static if it is an argument of jax.jit."
        )
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"`{name}` must be an int, but it is {value!r}. Pass a whole number.")
    if least is not None and number < least:
        raise ValueError(f"`{name}` is {number}, but it cannot be less than {least}. Raise it.")
    return number


def local_path(value: Any, name: str) -> Path:
    """`value` as an absolute path. `Path` keeps one slash of a URL's two, so that is enough."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"`{name}` is {value!r}, but it must be a path. Pass a str or a Path.")
    if re.match(r"[a-zA-Z][\w+.-]+:[/\\]", os.fspath(value)):
        raise ValueError(f"`{name}` is the URL {value}. Pass a local or a mounted path.")
    return Path(value).expanduser().absolute()


def require_function(value: Any, name: str, call: str) -> None:
    """Reject an argument that cannot be called as `call`."""
    if not callable(value):
        raise TypeError(
            f"`{name}` is a {type(value).__name__}, but it must be a function. Pass `{call}`."
        )


def require_positive(value: Any, name: str, *, or_zero: bool = False) -> None:
    """Reject a setting that is not one finite, positive number. It may be traced."""
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    if not is_number or isinstance(value, bool) or np.shape(value) != ():
        raise TypeError(f"`{name}` is {value!r}, but it must be one number. Pass a float.")
    if isinstance(value, jax.core.Tracer):
        return
    if not (0 < float(value) < np.inf or (or_zero and float(value) == 0)):
        bound = "zero or positive" if or_zero else "positive"
        raise ValueError(f"`{name}` is {value}, which is not valid. Make it finite and {bound}.")


def require_share(value: Any, name: str) -> None:
    """Reject what is not above 0 and at most 1."""
    require_positive(value, name)
    if value > 1:
        raise ValueError(f"`{name}={value}` is more than all. Pass a share such as 0.5.")


def real_scalar(value: Any, source: str) -> jax.Array:
    """What the function named `source` returned, as a floating-point scalar."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"`{source}` gave a {type(value).__name__} where it must give a scalar. "
            "Return the number alone, such as `info.loss`."
        )
    if jnp.shape(value) != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"`{source}` gave {describe(value)} where it must give a real scalar. "
            "Reduce it, for example with `.mean()`."
        )
    is_float = jnp.issubdtype(jnp.result_type(value), jnp.floating)
    return jnp.asarray(value, None if is_float else float)


def require_arrays(tree: PyTree, root: str) -> None:
    """Reject a leaf that JAX cannot trace, such as a string or a function."""
    for name, leaf in named_leaves(tree, root):
        is_numeric_numpy = (
            isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSU"
        )
        if not (is_numeric_numpy or isinstance(leaf, jax.Array | int | float | complex)):
            raise TypeError(
                f"{name} is a {type(leaf).__name__}, but every leaf of `{root}` must be a numeric "
                "array. Convert it, or take it out of the tree and close over it."
            )


def strongly_typed(tree: PyTree, root: str) -> PyTree:
    """Give every leaf a fixed dtype: a weak one would change after a step, and trace again."""
    require_arrays(tree, root)
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x, arrays)


def leading_length(tree: PyTree, root: str, unit: str) -> int:
    """Return the length of the leading axis, with one `unit` per row, that all leaves share."""
    require_arrays(tree, root)
    shapes = {name: np.shape(leaf) for name, leaf in named_leaves(tree, root)}
    if not shapes:
        raise ValueError(f"`{root}` holds no arrays. Pass arrays with one row per {unit}.")
    for name, shape in shapes.items():
        if not shape:
            raise ValueError(
                f"{name} is a scalar, but every leaf of `{root}` needs one row per {unit}. "
                f"Stack the values into an array, or close over one that every {unit} shares."
            )
    lengths = {shape[0] for shape in shapes.values()}
    if len(lengths) > 1:
        found = ", ".join(f"{name} has {shape[0]}" for name, shape in shapes.items())
        raise ValueError(
            f"The leaves of `{root}` differ in leading length: {found}. "
            f"Give each leaf one row per {unit}, or close over data that every {unit} shares."
        )
    return lengths.pop()


def same_structure(left: PyTree, right: PyTree) -> bool:
    """Whether two trees have the same containers."""
    structure: Any = jax.tree.structure(left)
    return structure == jax.tree.structure(right)


def first_difference(
    before: PyTree, after: PyTree, root: str, *, dtypes: bool = True
) -> str | None:
    """Say how two trees first differ in structure, shape or dtype; None if they do not."""
    if _outline(before) == _outline(after):  # the usual case, which needs no names
        return None
    old, new = named_leaves(before, root), named_leaves(after, root)
    if not same_structure(before, after):
        old_names, new_names = dict(old), dict(new)
        changes = [f"{name} is missing" for name in old_names if name not in new_names]
        changes += [f"{name} is new" for name in new_names if name not in old_names]
        detail = ", ".join(changes) or (
            f"from {jax.tree.structure(before)} to {jax.tree.structure(after)}"
        )
        return f"the structure of {root} changes ({detail})"
    for (name, was), (_, now) in zip(old, new, strict=True):
        if np.shape(was) != np.shape(now):
            return f"the shape of {name} changes from {describe(was)} to {describe(now)}"
        if dtypes and describe(was) != describe(now):
            return f"the dtype of {name} changes from {describe(was)} to {describe(now)}"
    return None


def _outline(tree: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype) if hasattr(x, "dtype") else object() for x in leaves]


def spell_bytes(count: float) -> str:
    """Spell a size as `1.2 MB`."""
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
