"""Race test-time training and truncated backpropagation against plain JAX with `jax.checkpoint`.

The plain side is the fastest of its forms: tasks under `vmap` or in turn, with a checkpoint for
each inner step or none.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

import metagrad as mg
from benchmarks.timing import interleaved

# metagrad's loss, the plain one by its `map` and `checkpoint`, and the arguments of both.
Race = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]
_rng = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(scale * _rng.normal(size=shape), jnp.float32)


def layers(width: int, hidden: int, outputs: int) -> list[jax.Array]:
    return [normal(width, hidden, scale=width**-0.5), normal(hidden, outputs, scale=hidden**-0.5)]


def network(params: Any, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ params[0]) @ params[1]


def gates(quick: bool) -> Race:
    """A memory 64-256-64 for each of 8 sequences, with gates for each of 64 chunks of 16 tokens."""
    sequences, chunks = (2, 3) if quick else (8, 64)
    meta = {"memory": layers(64, 256, 64), "qkv": normal(3, 64, 64, scale=1 / 8)}
    meta["gates"] = normal(64, 3)

    def surprise(memory: Any, pairs: Any, ctx: Any = None) -> jax.Array:
        return jnp.square(network(memory, pairs[0]) - pairs[1]).mean()

    def prepared(meta: Any, x: jax.Array) -> Any:
        rate, momentum, decay = jax.nn.sigmoid(x.mean(1) @ meta["gates"]).T
        own = {"rate": rate, "momentum": momentum, "decay": decay / 100}
        return *(x @ w for w in meta["qkv"]), own

    def descent(rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, momentum))

    def ours(meta: Any, xs: jax.Array) -> jax.Array:
        inner = mg.Learner(surprise, mg.optim.gated(descent, rate=0.0, momentum=0.0, decay=0.0))

        def step(state: mg.State, chunk: Any) -> Any:
            state, _ = inner.step(state, chunk[1:3], **chunk[3])
            return state, network(state.params, chunk[0])

        def sequence(x: jax.Array) -> jax.Array:
            outputs = mg.unroll(step, inner.init(meta["memory"]), mg.each(prepared(meta, x)))[1]
            return jnp.square(outputs - x).mean()

        return mg.map_tasks(sequence, xs).mean()

    def plain(over: Any, checkpoint: Any, meta: Any, xs: jax.Array) -> jax.Array:
        def step(state: Any, chunk: Any) -> Any:
            grads = jax.grad(surprise)(state[0], chunk[1:3])
            updates, velocity = descent(**chunk[3]).update(grads, state[1], state[0])
            memory = optax.apply_updates(state[0], updates)
            return (memory, velocity), network(memory, chunk[0])

        def sequence(x: jax.Array) -> jax.Array:
            start = meta["memory"], descent(0.0, 0.0, 0.0).init(meta["memory"])
            return jnp.square(lax.scan(checkpoint(step), start, prepared(meta, x))[1] - x).mean()

        return over(sequence, xs).mean()

    return ours, plain, (meta, normal(sequences, chunks, 16, 64))


def truncated(quick: bool) -> Race:
    """A scorer of rows, through 8 runs of an MLP 784-128-10 that each take 8 Adam steps of 128."""
    runs, steps = (2, 2) if quick else (8, 8)
    x, y = normal(steps + 1, 128, 784), jnp.asarray(_rng.integers(10, size=(steps + 1, 128)))
    adam, start = optax.adam(1e-3, eps=1e-3), layers(784, 128, 10)

    def losses(params: Any, rows: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network(params, rows[0]), rows[1])

    def loss(scorer: Any, params: Any, rows: Any, ctx: Any = None) -> jax.Array:
        return jax.nn.softmax(network(scorer, rows[0])[:, 0]) @ losses(params, rows)

    def learner(scorer: Any) -> mg.Learner:
        return mg.Learner(functools.partial(loss, scorer), adam)

    def reset(scorer: Any, key: jax.Array) -> mg.State:
        return learner(scorer).init([start[0], start[1] * jax.random.normal(key, (128, 10))])

    def population(rows: Any) -> mg.truncated.Persistent:
        def segment(scorer: Any, state: mg.State, key: jax.Array) -> Any:
            state, _ = mg.unroll(learner(scorer).step, state, mg.each([z[1:] for z in rows]))
            return state, losses(state.params, [z[0] for z in rows]).mean()

        return mg.truncated.Persistent(reset, segment, segments=100, runs=runs, stagger=False)

    def ours(scorer: Any, carried: Any, rows: Any) -> Any:
        return population(rows)(scorer, carried, jax.random.key(0))

    def plain(over: Any, checkpoint: Any, scorer: Any, carried: Any, rows: Any) -> Any:
        def step(state: Any, batch: Any) -> Any:
            updates, moments = adam.update(jax.grad(loss, 1)(scorer, state[0], batch), state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        def segment(state: Any) -> Any:
            state, _ = lax.scan(checkpoint(step), state, [z[1:] for z in rows])
            return losses(state[0], [z[0] for z in rows]).mean(), state

        values, states = over(segment, (carried.inner.params, carried.inner.opt_state))
        return values.mean(), states

    scorer = layers(784, 32, 1)
    first = population((x, y)).init(scorer, jax.random.key(0))
    return ours, plain, (scorer, jax.device_get(first.replace(age=first.age + 1)), (x, y))


def race(make: Callable[[bool], Race], quick: bool) -> None:
    ours, plain, args = make(quick)
    maps = {"vmap": lambda fn, xs: jax.vmap(fn)(xs), "in turn": lax.map}
    stores = {
        "checkpointed": functools.partial(jax.checkpoint, prevent_cse=False),
        "stored": lambda x: x,
    }
    sides = {"metagrad": ours} | {
        f"{a}, {b}": functools.partial(plain, maps[a], stores[b])
        for a, b in itertools.product(maps, stores)
    }
    runs, megabytes, gradients, args = {}, {}, [], jax.device_put(args)
    for name, fn in sides.items():
        compiled = jax.jit(jax.grad(fn, has_aux=make is truncated)).lower(*args).compile()
        runs[name] = lambda compiled=compiled: jax.block_until_ready(compiled(*args))
        megabytes[name] = compiled.memory_analysis().temp_size_in_bytes / 1e6
        gradients.append(
            np.asarray(ravel_pytree(runs[name]()[0] if make is truncated else runs[name]())[0])
        )
        if not np.linalg.norm(gradients[-1] - gradients[0]) < 1e-3 * np.linalg.norm(gradients[0]):
            raise RuntimeError(f"The gradient of {name} is not metagrad's.")
    times = interleaved(runs, 1 if quick else 7)
    print(f"\n| `{make.__name__}` | ms | ratio | MB |\n|---|--:|--:|--:|")
    for name, seconds in times.items():
        ratio = seconds / times["metagrad"]
        print(f"| {name} | {1e3 * seconds:.0f} | {ratio:.2f} | {megabytes[name]:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to show that it runs")
    args = parser.parse_args()
    mg.config.use_cores()
    for make in gates, truncated:
        race(make, args.quick)


if __name__ == "__main__":
    main()
