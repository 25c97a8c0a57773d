"""One process of a run on four devices, for test_hosts.py. It prints what happened as JSON."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import metagrad as mg
from metagrad._store.arrays import on_host


def run(devices, directory, *, steps=12, start=0.5, stream=None, callback=None, progress=False):
    """Meta-train with sharded parameters, on a task count that the devices do not divide."""
    mesh = jax.make_mesh((len(devices),), ("tasks",), (AxisType.Auto,), devices=devices)

    def meta_loss(w, shift, ctx):
        inner = mg.Learner(lambda w, x, ctx: jnp.cos(w * x).sum(), optax.sgd(0.1))

        def task_loss(x):
            return (mg.unroll(inner.step, inner.init(w), mg.repeat(x, 2))[0].params ** 2).sum()

        tasks = shift + jax.random.uniform(ctx.key, (7, 4))
        return mg.map_tasks(task_loss, tasks, mesh=mesh).mean()

    outer = mg.Learner(meta_loss, optax.adam(0.05))
    sharding = NamedSharding(mesh, PartitionSpec("tasks"))
    w = jax.make_array_from_callback((4,), sharding, np.arange(1.0, 5.0).__getitem__)
    state, info = mg.fit(
        outer.step,
        outer.init(w, key=jax.random.key(0)),
        mg.repeat(start, steps) if stream is None else mg.stream(stream, steps),
        directory=directory,
        save_every=4,
        callback=callback,
        progress=progress,
    )
    assert state.params.sharding.is_equivalent_to(sharding, 1)
    return [*on_host(state.params).tolist(), *info.loss.tolist()]


def replay(devices, directory, batches=(0.1, 0.2, 0.3, 0.4, 0.5)):
    """Three measurements of training with sharded parameters."""
    mesh = jax.make_mesh((len(devices),), ("tasks",), (AxisType.Auto,), devices=devices)
    sharding = NamedSharding(mesh, PartitionSpec("tasks"))
    w = jax.make_array_from_callback((4,), sharding, np.arange(1.0, 5.0).__getitem__)

    def make(meta):
        def loss(w, shift, ctx):
            tasks = shift + np.linspace(0, 1, 7)
            return mg.map_tasks(lambda x: jnp.cos(w * x).sum(), tasks, mesh=mesh).mean()

        learner = mg.Learner(loss, optax.sgd(meta[0], 0.5))
        return learner.step, learner.init(meta[1])

    options = {"directory": directory, "checkpoints": 2, "group": 2, "progress": False}
    found = mg.replay(make, (0.1, w), mg.stream(batches, 5), lambda s: s.params[:3], **options)
    return np.concatenate([on_host(leaf).ravel() for leaf in jax.tree.leaves(found)]).tolist()


def failure(*args, run=run, **options):
    try:
        run(*args, **options)
    except (Exception, KeyboardInterrupt) as error:
        return repr(error)
    return "nothing failed"


def main(scenario, port, rank, folder):
    rank, folder = int(rank), Path(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    devices, calls = jax.devices(), []

    def in_the_second(action):
        return lambda done, state, outputs: action() if rank == 1 and done == 8 else None

    def send(number):
        return in_the_second(lambda: os.kill(os.getpid(), number))

    def interrupting():
        for number, batch in enumerate((0.1, 0.2, 0.3, 0.4, 0.5)):
            if (rank, number) == (1, 3):
                signal.raise_signal(signal.SIGINT)
            yield batch

    if scenario == "kill":
        run(devices, folder / "killed", callback=send(signal.SIGKILL))
    results = {
        "whole": run(devices, folder / "whole", progress=True),
        "resumed": run(devices, folder / "killed", callback=lambda done, *_: calls.append(done)),
        "calls": calls,
        "interrupted": failure(devices, folder / "interrupted", callback=send(signal.SIGINT)),
        "callback": failure(devices, folder / "callback", callback=in_the_second(lambda: 1 / 0)),
        "data": failure(devices, None, start=float(rank)),
        "stream": failure(devices, None, stream=[0.5, 0.5, float(rank)]),
        "unshared": failure(devices, folder / f"only-{rank}"),
        "replay": replay(devices, None),
        "replay stopped": failure(devices, folder / "replay", interrupting(), run=replay),
        "replay resumed": replay(devices, folder / "replay"),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
