"""Deal the rows of a tree of arrays out to the devices of a mesh."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from metagrad._checks import PyTree
from metagrad._cpu.tuning import mesh_of_cores
from metagrad._jaxpr.program import Program
from metagrad._rules.per_device import per_device

Axes: TypeAlias = str | tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Devices:
    """The axes of a mesh that share some rows."""

    mesh: Any
    axes: tuple[str, ...]
    may_close_over: bool = False  # whether `shard_map` can take the function as it is
    are_cores: bool = False

    def __len__(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, fn: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
        """Join the results of `fn` on each device's rows."""
        count, given = len(jax.tree.leaves(rows)[0]), _explicit_rows(rows)
        if spare := -count % len(self):  # copies of a real row are as finite as the data
            rows = jax.tree.map(lambda x: jnp.concatenate([x, *[x[-1:]] * spare]), self._on(rows))
            rows = self._on_all(rows)
        rows = self._on(rows, tuple(a for a in self.axes if a in self.mesh.explicit_axes) or None)
        if self.may_close_over:
            results = self._shard_map(lambda _, rows: fn(rows), [], rows)
        else:
            results = per_device(self._shard_map, self.mesh.abstract_mesh, len(self), fn, rows)
        if spare:
            results = jax.tree.map(lambda leaf: leaf[:count], self._on_all(self._on(results)))
        return self._on(results, given and given.spec[0])

    def _shard_map(self, fn: Callable[..., PyTree], shared: PyTree, rows: PyTree) -> PyTree:
        for leaf in shared:
            spec = jax.typeof(leaf).sharding.spec
            if any(axis in self.axes for part in spec for axis in _as_tuple(part)):
                raise ValueError(
                    f"`fn` closes over {jax.typeof(leaf)}, which is sharded along an axis that the "
                    "tasks are dealt over. Every task needs all of it: replicate it with "
                    "`jax.reshard`, or deal over another `axis`."
                )
        # JAX's check of what varies would sum an inner gradient over the devices, as it should for
        # data parallelism. Here each task must keep its own.
        mapped = jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), PartitionSpec(self.axes)),
            out_specs=PartitionSpec(self.axes),
            axis_names=set(self.axes),
            check_vma=False,
        )
        return jax.jit(mapped)(shared, rows)

    def _on_all(self, tree: PyTree) -> PyTree:
        """Cores share their memory, so each may hold all rows. Uneven shares take collectives."""
        whole = NamedSharding(self.mesh, PartitionSpec())
        return jax.lax.with_sharding_constraint(tree, whole) if self.are_cores else tree

    def _on(self, tree: PyTree, axes: Axes = None) -> PyTree:
        """`tree` with its rows over these explicit axes, and its other dimensions as they are."""

        def place(leaf: jax.Array) -> jax.Array:
            first, *others = jax.typeof(leaf).sharding.spec
            if _as_tuple(first) == _as_tuple(axes):
                return leaf
            return jax.reshard(leaf, NamedSharding(self.mesh, PartitionSpec(axes, *others)))

        return jax.tree.map(place, tree)


def find_devices(
    mesh: Mesh | None, axis: Axes, rows: PyTree, traced: Callable[[], Program]
) -> Devices | None:
    """The devices that the arguments name, or else those that the type of `rows` names."""
    if mesh is None:
        if axis is not None:
            raise ValueError(f"`axis` is {axis!r}, but there is no `mesh`. Pass one.")
        given = _explicit_rows(rows)
        return given and Devices(given.mesh, _as_tuple(given.spec[0]))
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"`mesh` is {mesh!r}, but it must be a Mesh of devices. "
            'Pass `jax.make_mesh((jax.device_count(),), ("tasks",))`.'
        )
    axes = mesh.axis_names if axis is None else _as_tuple(axis)
    if not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"`axis` is {axis!r}. Choose among the mesh's {mesh.axis_names}.")
    if not (current := jax.sharding.get_abstract_mesh()).empty:
        if current.shape != mesh.shape or set(axes) & set(current.manual_axes):
            raise ValueError(
                f"`mesh` is {mesh}, but this call is already under {current}. Pass the mesh that "
                "was set, and spread only one level of nested calls over each axis."
            )
        return Devices(current, axes)
    closure = traced().closure
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves((rows, closure))):
        return Devices(mesh, axes)
    # The caller's arrays have no explicit axes, so results that had them would clash with those.
    mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape))
    is_unplaced = all(jax.typeof(leaf).sharding.mesh.empty for leaf in closure)
    return Devices(mesh, axes, is_unplaced and len(axes) == len(mesh.axis_names))


def find_cores(rows: PyTree, traced: Callable[[], Program]) -> Devices | None:
    """The CPU's cores, where spreading `rows` over them pays."""
    mesh = mesh_of_cores(traced, rows)
    devices = None if mesh is None else find_devices(mesh, None, rows, traced)
    return None if devices is None else dataclasses.replace(devices, are_cores=True)


def _explicit_rows(rows: PyTree) -> Any:
    """The sharding of a leaf whose type spreads its rows, or None."""
    types = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(rows))
    return next((sharding for sharding in types if sharding.spec[0] is not None), None)


def _as_tuple(axis: Any) -> tuple[str, ...]:
    return tuple(axis) if isinstance(axis, tuple | list) else (axis,)
