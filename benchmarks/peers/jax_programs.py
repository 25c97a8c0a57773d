"""The JAX sides: metagrad, the obvious program, hand-tuned ones, and training alone."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import metagrad as mg
from benchmarks.peers import jax_tuned
from benchmarks.peers.jax_networks import NETWORKS, Array, Params, mean_loss
from benchmarks.peers.workloads import ADAM_EPS, Workload
from benchmarks.timing import Compiled, Facts, interleaved

Objective = Callable[[Params, Params], Array]  # (meta-parameters, data) -> query loss


def _network(workload: Workload) -> Callable[[Params, Array], Array]:
    return functools.partial(NETWORKS[workload.network], **workload.options)


def with_metagrad(workload: Workload, checkpoints: Any = "auto", **flags: Any) -> Objective:
    network = _network(workload)

    def loss(params: Params, batch: tuple[Array, ...], ctx: mg.Context) -> Array:
        return mean_loss(network(params, batch[0]), *batch[1:])

    def over_tasks(params: Params, data: Params) -> Array:
        inner = mg.Learner(loss, optax.sgd(workload.rate), **flags)

        def task_loss(task: Params) -> Array:
            feed = mg.repeat((task["x"], task["y"]), workload.steps)
            state, _ = mg.unroll(inner.step, inner.init(params), feed, checkpoints=checkpoints)
            return inner.evaluate(state, (task["query_x"], task["query_y"])).loss

        return mg.map_tasks(task_loss, data).mean()

    def one_run(meta: Params, data: Params) -> Array:
        params, weights = jax_tuned.split_weights(meta)
        inner = mg.Learner(loss, optax.adam(workload.rate, eps=ADAM_EPS), **flags)
        feed = mg.each(
            data["order"], lambda rows: (data["x"][rows], data["y"][rows], weights[rows])
        )
        state, _ = mg.unroll(inner.step, inner.init(params), feed, checkpoints=checkpoints)
        return inner.evaluate(state, (data["query_x"], data["query_y"])).loss

    return over_tasks if workload.kind == "tasks" else one_run


def by_hand(workload: Workload) -> Objective:
    """`scan` over steps and `vmap` over tasks, with no tuning."""
    network = _network(workload)

    def loss(params: Params, x: Array, *rest: Array) -> Array:
        return mean_loss(network(params, x), *rest)

    def over_tasks(params: Params, data: Params) -> Array:
        def task_loss(task: Params) -> Array:
            def step(params: Params, _: None) -> tuple[Params, None]:
                grads = jax.grad(loss)(params, task["x"], task["y"])
                return jax.tree.map(lambda p, g: p - workload.rate * g, params, grads), None

            adapted, _ = lax.scan(step, params, length=workload.steps)
            return loss(adapted, task["query_x"], task["query_y"])

        # On a CPU, convolutions under vmap are slower still, so this side gets the better form.
        in_turn = workload.network == "convnet" and jax.default_backend() == "cpu"
        return (lax.map(task_loss, data) if in_turn else jax.vmap(task_loss)(data)).mean()

    def one_run(meta: Params, data: Params) -> Array:
        params, weights = jax_tuned.split_weights(meta)
        adam = optax.adam(workload.rate, eps=ADAM_EPS)

        def step(carry: Any, rows: Array) -> tuple[Any, None]:
            params, opt_state = carry
            grads = jax.grad(loss)(params, data["x"][rows], data["y"][rows], weights[rows])
            updates, opt_state = adam.update(grads, opt_state)
            return (optax.apply_updates(params, updates), opt_state), None

        (params, _), _ = lax.scan(step, (params, adam.init(params)), data["order"])
        return loss(params, data["query_x"], data["query_y"])

    return over_tasks if workload.kind == "tasks" else one_run


def compile_program(program: Callable[..., Any], workload: Workload, remark: str = "") -> Compiled:
    """Compile `program(meta, data)`, which returns a gradient or only a loss, and run it once."""
    data = dict(workload.data)
    meta = workload.params | ({"weights": data.pop("weights")} if "weights" in data else {})
    args = jax.block_until_ready(jax.device_put((meta, data)))
    start = time.perf_counter()
    compiled = jax.jit(program).lower(*args).compile()
    compile_seconds = time.perf_counter() - start
    result = jax.device_get(compiled(*args))
    facts = Facts(
        gradient=result if isinstance(result, dict) else None,
        compile_seconds=compile_seconds,
        memory_bytes=compiled.memory_analysis().temp_size_in_bytes,
        device=jax.devices()[0].device_kind,
        remark=remark,
    )
    return Compiled(lambda: jax.block_until_ready(compiled(*args)), facts)


def build(side: str, workload: Workload) -> Compiled:
    if side.startswith("metagrad"):
        mg.config.use_cores()
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # as in PyTorch
    jax.jit(jax.grad(jnp.sin))(0.0)  # so that starting JAX is not counted as compiling
    if side == "hand-tuned":
        rivals = {
            remark: compile_program(program, workload, remark)
            for remark, program in jax_tuned.candidates(workload).items()
        }
        if len(rivals) == 1:
            return rivals.popitem()[1]
        times = interleaved({remark: rival.run for remark, rival in rivals.items()}, rounds=3)
        return rivals[min(times, key=times.__getitem__)]
    programs = {
        "metagrad": jax.grad(with_metagrad(workload)),
        "metagrad, mixed_mode=False": jax.grad(with_metagrad(workload, mixed_mode=False)),
        "metagrad, checkpoints=32": jax.grad(with_metagrad(workload, checkpoints=32)),
        "JAX by hand": jax.grad(by_hand(workload)),
        # The plain loop is the fastest way to train, except for its convolutions.
        "training alone": (with_metagrad if workload.network == "convnet" else by_hand)(workload),
    }
    return compile_program(programs[side], workload)
