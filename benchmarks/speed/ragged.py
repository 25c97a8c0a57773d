"""The gradient of a sum over items of unequal length, against the same rows as one array."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import metagrad as mg
from benchmarks.timing import interleaved

Layers = list[jax.Array]


def row_losses(layers: Layers, x: jax.Array) -> jax.Array:
    return jnp.square(jnp.tanh(x @ layers[0]) @ layers[1] - x).sum(-1)


def ragged_loss(layers: Layers, items: mg.Ragged) -> jax.Array:
    return mg.map_tasks(lambda pair: row_losses(layers, pair[0]) @ pair[1], items).sum()


def dense_loss(layers: Layers, rows: jax.Array) -> jax.Array:
    return row_losses(layers, rows).sum()


def make_items(count: int, width: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 1, count).round().clip(1, 600).astype(int)
    return [rng.normal(size=(length, width)).astype(np.float32) for length in lengths]


def compiled(loss: Callable[..., jax.Array], *args: Any) -> tuple[Callable[[], Layers], float]:
    start = time.perf_counter()
    program = jax.jit(jax.grad(loss)).lower(*args).compile()
    return lambda: jax.block_until_ready(program(*args)), time.perf_counter() - start


def report(count: int, width: int, hidden: int, rounds: int) -> None:
    first, second = jax.random.normal(jax.random.key(0), (2, width, hidden)) / hidden**0.5
    layers, items = [first, second.T], make_items(count, width)
    rows = jnp.asarray(np.concatenate(items))
    start = time.perf_counter()
    packed = jax.block_until_ready(mg.ragged(items))
    packing = time.perf_counter() - start
    dense, _ = compiled(dense_loss, layers, rows)
    ragged, compiling = compiled(ragged_loss, layers, packed)
    for ours, expected in zip(ragged(), dense(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3 * jnp.abs(expected).max())
    times = interleaved({"dense": dense, "ragged": ragged}, rounds)
    print(
        f"| {width}-{hidden}-{width} | {count:,} | {len(rows):,} | {1e3 * times['dense']:.1f} "
        f"| {times['ragged'] / times['dense']:.2f} | {compiling:.2f} | {1e3 * packing:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to show that it runs")
    quick = parser.parse_args().quick
    print(f"JAX {jax.__version__} on {jax.default_backend()}\n")
    print("| network | items | rows | one array, ms | ragged / one array | compile, s | pack, ms |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for width, hidden in [(4, 8)] if quick else [(16, 32), (64, 256)]:
        for count in [100] if quick else [1500, 15_000]:
            report(count, width, hidden, 1 if quick else 7)


if __name__ == "__main__":
    main()
