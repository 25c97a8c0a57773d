"""What micro-batches and blockwise attention save in a meta-gradient. It only compiles."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import metagrad as mg

WIDTH, HEADS, LAYERS = 64, 4, 2


def megabytes(batch: int, tokens: int, attend: Callable[..., jax.Array], **options: Any) -> float:
    """The working memory for two Adam steps of a transformer, differentiated by its start."""

    def block(x: jax.Array, w: jax.Array) -> tuple[jax.Array, None]:
        parts = [(jax.nn.standardize(x) @ w[n]).reshape(*x.shape[:2], HEADS, -1) for n in range(3)]
        x += attend(*parts, is_causal=True).reshape(x.shape) @ w[3]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w[4]) @ w[5], None

    def loss(params: jax.Array, x: jax.Array, ctx: mg.Context) -> jax.Array:
        return ((jax.lax.scan(block, x, params)[0][:, :-1] - x[:, 1:]) ** 2).mean()

    def meta_loss(params: jax.Array, x: jax.Array) -> jax.Array:
        learner = mg.Learner(loss, optax.adam(1e-3), **options)
        state, _ = mg.unroll(learner.step, learner.init(params), mg.repeat(x, 2))
        return learner.evaluate(state, x).loss

    shapes = (LAYERS, 6, WIDTH, WIDTH), (batch, tokens, WIDTH)
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return mg.plan(jax.grad(meta_loss), *types).working_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only attention, at one length")
    quick, plain = parser.parse_args().quick, jax.nn.dot_product_attention
    if not quick:
        whole, cut = (megabytes(128, 128, plain, microbatches=parts) for parts in (1, 16))
        print(
            f"A batch of 128: {whole:.0f} MB whole, {cut:.0f} MB in 16 parts ({whole / cut:.1f}x)."
        )
    for tokens in (256,) if quick else (1024, 4096):
        theirs, ours = (megabytes(1, tokens, attend) for attend in (plain, mg.models.attention))
        print(f"{tokens} tokens: {theirs:.0f} MB with JAX's attention, {ours:.0f} MB with ours.")


if __name__ == "__main__":
    main()
