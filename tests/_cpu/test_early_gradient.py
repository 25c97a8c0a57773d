"""Taking each row's gradient early changes no derivative. `jax.vmap` is the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import metagrad as mg
from metagrad._cpu.early_gradient import with_early_gradients
from metagrad._jaxpr.arrays import row_shapes
from metagrad._jaxpr.program import trace
from tests.support import assert_close, random_like, temp_bytes


def early(fn, rows):
    def in_turn(program, rows):
        return lax.map(lambda row: program(row), rows)

    return with_early_gradients(in_turn, trace(fn, row_shapes(rows)), rows)


def by_vmap(fn, rows):
    return jax.vmap(fn)(rows)


@jax.custom_vjp
def clip_cotangent(x):
    return x


clip_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def scalar(w, row):
    return jnp.sin(w @ row["x"])[row["label"]] * w.sum()


FUNCTIONS = {
    "scalar": scalar,
    "with an accuracy": lambda w, r: jax.jit(
        lambda: (1.0 * (scalar(w, r) > 0), scalar(w, r), r["label"])
    )(),
    "two scalars": lambda w, r: (scalar(w, r), jnp.cos(r["x"] @ w[0])),
    "vector": lambda w, r: jnp.sin(w @ r["x"]),
    "constant": lambda w, r: (1.0, r["label"]),
    "complex inside": lambda w, r: jnp.exp(1j * scalar(w, r)).real,
    "custom_vjp": lambda w, r: clip_cotangent(scalar(w, r)),
    "map_grad": lambda w, r: mg.hooks.map_grad(scalar(w, r), jnp.tanh),
}
POINT = np.zeros((2, 3)), np.zeros((4, 3))


def objective(map_over, fn):
    def total(point):
        w, x = point
        results = map_over(lambda row: fn(w, row), {"x": x, "label": jnp.array([0, 1, 1, 0])})
        return sum(jnp.exp(leaf / 2.0).sum() for leaf in jax.tree.leaves(results))

    return total


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_function_keeps_its_value_and_gradient(name):
    point = random_like(POINT, 0)
    actual, expected = (
        jax.jit(jax.value_and_grad(objective(m, FUNCTIONS[name])))(point) for m in (early, by_vmap)
    )
    assert_close(actual, expected)


def stacked(fn):
    return lambda point: jax.vmap(lambda scale: fn((scale * point[0], point[1])))(
        jnp.arange(1.0, 3)
    )


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "reverse over reverse": lambda fn: jax.jacrev(jax.grad(fn)),
    "reverse over forward": lambda fn: jax.jacrev(jax.jacfwd(fn)),
    "vmap of grad": lambda fn: stacked(jax.grad(fn)),
    "jacrev of vmap": lambda fn: jax.jacrev(stacked(fn)),
    "grad of jit": lambda fn: jax.grad(jax.jit(fn)),
    "grad of checkpoint": lambda fn: jax.grad(jax.checkpoint(fn)),
    "hessian of scan": lambda fn: jax.hessian(
        lambda p: lax.scan(lambda c, _: (fn((c * p[0], p[1])) / 9, None), 1.0, length=2)[0]
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.costly
def test_every_transformation_agrees(name):
    point, fn = random_like(POINT, 0, 0.5), FUNCTIONS["with an accuracy"]
    actual, expected = (TRANSFORMS[name](objective(m, fn))(point) for m in (early, by_vmap))
    assert_close(actual, expected)


def test_a_row_that_is_masked_out_may_overflow():
    def total(map_over, w):
        return jnp.minimum(
            map_over(lambda x: jnp.sin(w * x * x) * x, jnp.array([1.0, 1e150])) ** 2, 9
        ).sum()

    assert_close(jax.grad(total, 1)(early, 0.5), np.sin(1.0))


def test_a_while_loop_keeps_forward_mode():
    def fn(w, row):
        return lax.while_loop(lambda x: x < 9, lambda x: 2 * x + 1, scalar(w, row) ** 2)

    point = random_like(POINT, 0)
    assert_close(*(jax.jacfwd(objective(m, fn))(point) for m in (early, by_vmap)))


def memory(derivative, count, steps):
    def total(gain, start, shifts):
        def task(shift):
            feed = mg.repeat(shift, steps)
            return mg.unroll(lambda x, s: (jnp.sin(gain * x + s), None), start, feed)[0].sum()

        return jnp.square(mg.map_tasks(task, shifts)).sum()

    return temp_bytes(derivative(total), 1.0, jnp.ones(50_000), jnp.ones(count))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere all tasks run at once")
def test_memory_grows_neither_with_the_tasks_nor_in_forward_mode_with_the_steps():
    assert memory(jax.value_and_grad, 64, 10) < 1.05 * memory(jax.value_and_grad, 4, 10)
    assert memory(jax.jacfwd, 4, 10_000) < 1.05 * memory(jax.jacfwd, 4, 100)
