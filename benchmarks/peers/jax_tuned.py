"""The best plain JAX that we can write for each workload. The fastest candidate is reported."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.peers.jax_networks import NETWORKS, Array, Params, mean_loss
from benchmarks.peers.workloads import ADAM_EPS, Workload

Network = Callable[[Params, Array], Array]
Gradient = Callable[[Params, Params], Params]  # (meta-parameters, data) -> meta-gradient


def split_weights(meta: Params) -> tuple[Params, Array]:
    return {name: meta[name] for name in meta if name != "weights"}, meta["weights"]


def patch_convnet(params: Params, x: Array, *, stride: int, channels_first: bool) -> Array:
    """`convnet`, channels last throughout, as patches times a matrix and a reshaping pool."""
    x = jnp.moveaxis(x, 1, -1) if channels_first else x
    for block in range(len(params) // 3):
        filters = params[f"filter{block}"]
        filters = filters.transpose(2, 3, 1, 0) if channels_first else filters
        taps, side = len(filters), x.shape[1]
        x = jnp.pad(x, [(0, 0), (taps // 2,) * 2, (taps // 2,) * 2, (0, 0)])
        patches = [
            lax.slice(
                x, (0, i, j, 0), (len(x), i + side, j + side, x.shape[3]), (1, stride, stride, 1)
            )
            for i in range(taps)
            for j in range(taps)
        ]
        x = jnp.concatenate(patches, -1) @ filters.reshape(-1, filters.shape[-1])
        x = (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5)
        x = jax.nn.relu(x * params[f"scale{block}"] + params[f"shift{block}"])
        if stride == 1:
            half = side // 2
            x = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1).max((2, 4))
    x = jnp.moveaxis(x, -1, 1) if channels_first else x
    return x.reshape(len(x), -1) @ params["w0"] + params["b0"]


def _over_tasks(
    workload: Workload, network: Network, *, in_turn: bool, checkpoint: bool, unroll: bool = False
) -> Gradient:
    def loss(params: Params, x: Array, y: Array) -> Array:
        return mean_loss(network(params, x), y)

    def task_loss(params: Params, task: Params) -> Array:
        def step(params: Params, _: None) -> tuple[Params, None]:
            grads = jax.grad(loss)(params, task["x"], task["y"])
            return jax.tree.map(lambda p, g: p - workload.rate * g, params, grads), None

        body = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
        adapted, _ = lax.scan(body, params, length=workload.steps, unroll=unroll)
        return loss(adapted, task["query_x"], task["query_y"]) / len(workload.data["x"])

    def accumulate(params: Params, data: Params) -> Params:
        def add(total: Params, task: Params) -> tuple[Params, None]:
            return jax.tree.map(jnp.add, total, jax.grad(task_loss)(params, task)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, params), data)[0]

    if in_turn:
        return accumulate
    return jax.grad(lambda params, data: jax.vmap(task_loss, (None, 0))(params, data).sum())


def _symmetric_grad(loss: Callable[..., Array]) -> Callable[..., Params]:
    """`grad(loss)`, transposed by a forward-over-reverse product (Kemaev et al. 2025)."""

    @jax.custom_vjp
    def gradient(params: Params, weights: Array, x: Array, y: Array) -> Params:
        return jax.grad(loss)(params, weights, x, y)

    def backward(args: tuple[Any, ...], cotangent: Params) -> tuple[Any, ...]:
        both = jax.grad(loss, (0, 1))
        return *jax.jvp(lambda p: both(p, *args[1:]), args[:1], (cotangent,))[1], None, None

    gradient.defvjp(lambda *args: (gradient(*args), args), backward)
    return gradient


def _one_run(workload: Workload, network: Network, *, nested: bool, mixed: bool) -> Gradient:
    adam = optax.adam(workload.rate, eps=ADAM_EPS)
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)

    def loss(params: Params, weights: Any, x: Array, y: Array) -> Array:
        return mean_loss(network(params, x), y, weights)

    gradient = _symmetric_grad(loss) if mixed else jax.grad(loss)

    def objective(meta: Params, data: Params) -> Array:
        params, weights = split_weights(meta)

        @checkpoint
        def step(carry: Any, rows: Array) -> tuple[Any, None]:
            params, opt_state = carry
            grads = gradient(params, weights[rows], data["x"][rows], data["y"][rows])
            updates, opt_state = adam.update(grads, opt_state)
            return (optax.apply_updates(params, updates), opt_state), None

        body, order = step, data["order"]
        if nested:
            inner = max(n for n in range(1, math.isqrt(len(order)) + 1) if len(order) % n == 0)
            body = checkpoint(lambda carry, rows: lax.scan(step, carry, rows))
            order = order.reshape(-1, inner, order.shape[1])
        (params, _), _ = lax.scan(body, (params, adam.init(params)), order)
        return loss(params, 1.0, data["query_x"], data["query_y"])

    return jax.grad(objective)


def candidates(workload: Workload) -> dict[str, Gradient]:
    """The hand-tuned programs for `workload`, each under a description."""
    network = functools.partial(NETWORKS[workload.network], **workload.options)
    if workload.mixed_mode:
        if workload.network == "transformer":
            network = functools.partial(network, checkpoint_blocks=True)
        program = _one_run(workload, network, nested=False, mixed=True)
        return {"step and block checkpoints, mixed mode": program}
    if workload.kind == "run":
        return {
            "two-level checkpoints": _one_run(workload, network, nested=True, mixed=False),
            "two-level checkpoints, mixed mode": _one_run(
                workload, network, nested=True, mixed=True
            ),
        }
    form = ""
    if workload.network == "convnet" and jax.default_backend() == "cpu":
        network, form = functools.partial(patch_convnet, **workload.options), "patches, "
    tuned = functools.partial(_over_tasks, workload, network)
    programs = {
        f"{form}a task at a time, checkpointed": tuned(in_turn=True, checkpoint=True),
        f"{form}a task at a time": tuned(in_turn=True, checkpoint=False),
    }
    if not form:
        programs["vmap, checkpointed"] = tuned(in_turn=False, checkpoint=True)
    if workload.network == "mlp":
        programs["vmap, steps unrolled"] = tuned(in_turn=False, checkpoint=False, unroll=True)
    return programs
