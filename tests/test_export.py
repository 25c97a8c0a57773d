"""The main programs lower for accelerators, which are not needed for that."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import metagrad as mg

pytestmark = pytest.mark.parametrize("platform", ["cuda", "tpu"])


def objective(w, x, ctx=None):
    features = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME"))
    pooled = lax.reduce_window(features, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return (pooled**2).mean()


def trained(w, x, mixed_mode=False, loss=objective, **options):
    learner = mg.Learner(loss, optax.adam(0.1), mixed_mode=mixed_mode)
    state, _ = mg.unroll(learner.step, learner.init(w), mg.repeat(x, 11), **options)
    return learner.evaluate(state, x).loss


def over_tasks(w, x, **options):
    return mg.map_tasks(functools.partial(trained, w), jnp.stack([x] * 3), **options).sum()


def on_a_mesh(w, x):
    return over_tasks(w, x, mesh=jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,)))


def implicit(w, x):
    anchored = lambda v: objective(v, x) + ((v - w) ** 2).sum()  # noqa: E731
    return objective(mg.implicit(anchored, w, solver=mg.solvers.cg(rtol=None)), x)


def persistent(w, x):
    segment = lambda w, inner, key: (inner, objective(w + inner, x))  # noqa: E731
    pes = mg.es.Persistent(lambda w, key: w, segment, segments=2, pairs=2, sigma=0.1)
    return pes(w, pes.init(w, jax.random.key(0)), jax.random.key(1))[0]


def online(w, x):
    forward = mg.forward.Online(lambda w: w, lambda w, inner: (inner, objective(inner, x)))
    return forward(w, forward.init(w))[0]


def clipped(w, x, ctx):
    return objective(mg.hooks.map_grad(w, lambda g: g / (1 + jnp.linalg.norm(g))), x)


# Patches times a matrix contract 3 channels at 3 taps, or at 3 x 3.
PATCH_PRODUCT = re.compile(r"dot_general.*[<x](9|27)x")
PROGRAMS = {
    "tasks": over_tasks,
    "mesh": on_a_mesh,
    "nested": functools.partial(trained, checkpoints=8, until=lambda s: s.step > 9, loss=clipped),
    "binomial-mixed": functools.partial(trained, checkpoints=2, mixed_mode=True),
    "implicit": implicit,
    "es": persistent,
    "online": online,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.costly
def test_a_meta_gradient_lowers_with_native_convolutions(name, platform, float32):
    gradient = jax.jit(jax.value_and_grad(PROGRAMS[name]))
    args = jnp.ones((4, 3, 3, 3)), jnp.ones((2, 3, 8, 8))
    text = jax.export.export(gradient, platforms=[platform])(*args).mlir_module()
    assert "[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]" in text  # the user's own layout
    assert "[b, 0, 1, f]" not in text  # the CPU's
    assert "stablehlo.reduce_window" in text
    assert not PATCH_PRODUCT.search(text)


def test_the_cpu_forms_are_what_that_test_rules_out(platform, float32):
    args = jnp.ones((4, 3, 3, 3)), jnp.ones((2, 3, 8, 8))
    exported = jax.export.export(jax.jit(jax.grad(trained)), platforms=["cpu", platform])(*args)
    assert PATCH_PRODUCT.search(exported.mlir_module())
    assert "stablehlo.select_and_scatter" in exported.mlir_module()
