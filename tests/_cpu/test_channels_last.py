"""A channels-first network keeps its values and derivatives when it is run channels-last."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from metagrad._cpu.channels_last import with_channels_last
from metagrad._jaxpr.equations import walk
from metagrad._rules.exact import trace_exact
from tests.support import assert_close, random_like


@jax.custom_jvp
def mixing_rule(x):
    return x


mixing_rule.defjvp(lambda x, t: (x[0], t[0] - t[0].mean(1, keepdims=True)))


@jax.custom_jvp
def weighted_rule(x):
    return x


weighted_rule.defjvp(
    lambda x, t: (x[0], t[0] * jnp.arange(x[0].size, dtype=float).reshape(x[0].shape))
)


def batch_norm(x):
    x = (x - x.mean((0, 2, 3), keepdims=True)) * lax.rsqrt(x.var((0, 2, 3), keepdims=True) + 1e-3)
    return x * jnp.arange(1.0, 5)[None, :, None, None]


def pool(x, init, reduce):
    return lax.reduce_window(
        x, init, reduce, (1, 1, 2, 3), (1, 1, 1, 2), [(0, 0), (0, 0), (0, 1), (1, 0)]
    )


# Every axis has length 4, so that a confusion of axes is no shape error.
KEPT = {
    "activations": lambda x: (
        jax.nn.gelu(jax.nn.relu(x)) + jax.nn.silu(x) + jnp.where(x > 0, x, 0.1 * x)
    ),
    "batch norm": batch_norm,
    "max pool": lambda x: pool(x, -jnp.inf, lax.max),
    "sum pool": lambda x: pool(x, 0.0, lax.add),
    "leading axes": lambda x: x.reshape(2, 2, 4, 4, 4)[None].squeeze(0).reshape(x.shape),
}
RESTORED = {
    "partial sums": lambda x: (
        x.sum(0)[None] * x.max(2)[:, :, None] + x.sum(1)[:, None] + x.min(3)[..., None]
    ),
    "groups": lambda x: jnp.cumsum(x.reshape(4, 2, 2, 4, 4), 2).reshape(x.shape),
    "transposed": lambda x: x + x.swapaxes(1, 2) + lax.reshape(x, x.shape, (0, 3, 1, 2)),
    "a rule that mixes entries": mixing_rule,
    "a rule that tells entries apart": weighted_rule,
    "checkpoint": jax.checkpoint(batch_norm),
}


def network(between):
    def convolve(x, filters):
        return lax.conv(x, filters, (1, 1), "SAME")

    return lambda x, w: convolve(jax.jit(lambda x: between(convolve(x, w[0])))(x), w[1])


def arguments():
    return random_like((jnp.zeros((4, 4, 4, 4)), jnp.zeros((2, 4, 4, 3, 3))), 0)


def moved(fn):
    return lambda *args: with_channels_last(trace_exact(fn, *args))(*args)


def with_derivatives(fn, args):
    result, pull_back = jax.vjp(fn, *args)
    return result, pull_back(random_like(result, 1))


@pytest.mark.parametrize("name", KEPT | RESTORED)
def test_nothing_changes(name):
    fn = network((KEPT | RESTORED)[name])
    assert_close(
        *(jax.jit(lambda a, f=f: with_derivatives(f, a))(arguments()) for f in (moved(fn), fn)),
        atol=1e-10,
    )


@pytest.mark.parametrize("name", KEPT)
def test_the_image_is_transposed_only_on_its_way_in_and_out(name):
    jaxpr = jax.make_jaxpr(moved(network(KEPT[name])))(*arguments()).jaxpr
    transposed = [e.outvars[0].aval for e, _ in walk(jaxpr) if e.primitive is lax.transpose_p]
    assert sum(aval.size > 4 for aval in transposed) == 2


def test_a_layer_written_for_one_image_and_mapped():
    def one(x, w):
        for filters in w:
            x = jax.nn.relu(lax.conv(x[None], filters, (1, 1), "SAME").squeeze(0) + 0.1)
        return x.mean((1, 2))

    fn = jax.vmap(one, (0, None))
    assert_close(with_derivatives(moved(fn), arguments()), with_derivatives(fn, arguments()))
