"""Whether to deal tasks out to a device per core. XLA runs a small operation on one core."""

from collections.abc import Callable

import jax
from jax.sharding import AxisType, Mesh

from metagrad._checks import PyTree
from metagrad._cpu.tasks import THREADED_FLOPS
from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.program import Program
from metagrad._jaxpr.traits import Change
from metagrad.config import cores_in_use, is_tuning

_AXIS = "metagrad_cores"
_LEAST_BYTES = 2**25  # that all tasks compute: a few milliseconds, lost in waking the devices
_THREADED_GAIN = 0.5  # n cores run large operations about n to this power times faster


def mesh_of_cores(traced: Callable[[], Program], tasks: PyTree) -> Mesh | None:
    """The devices of `config.use_cores`, if `tasks` would end sooner on them."""
    cores, count = cores_in_use(), len(jax.tree.leaves(tasks)[0])
    if cores < 2 or count < 2 or not is_tuning() or not jax.sharding.get_abstract_mesh().empty:
        return None
    if jax.default_backend() != "cpu" or jax.process_count() > 1:
        return None
    program = traced()
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in program.inputs(tasks))
    if any(mesh.axis_names not in ((), (_AXIS,)) for mesh in meshes):
        return None
    cost = measure(program)
    as_it_is = cores**_THREADED_GAIN if cost.largest_flops >= THREADED_FLOPS else 1
    pays = count / -(-count // cores) > as_it_is and count * cost.total_bytes >= _LEAST_BYTES
    if not pays or not program.allows(Change.SPREAD_TASKS):
        return None
    # All of them, since one program cannot use two sets of devices.
    return Mesh(jax.devices()[:cores], (_AXIS,), (AxisType.Auto,))


def is_on_cores() -> bool:
    """Whether this is traced for those devices, and so for no other platform."""
    return _AXIS in jax.sharding.get_abstract_mesh().manual_axes
