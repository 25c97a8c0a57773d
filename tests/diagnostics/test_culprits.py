"""Where a loss has no derivative, the diagnostics name the operation and the user's line."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import metagrad as mg
from metagrad import diagnostics


def norm_at_zero(w, *_):
    harmless = jnp.linalg.norm(w + 1) + jnp.where(False, jnp.log(-w.sum() - 1), 0)
    return 0 * harmless + jnp.linalg.norm(w)


def all_masked(w, *_):
    logits = w + jnp.where(jnp.array([[True, False], [False, False]]), 0, -jnp.inf)
    rows = jax.nn.logsumexp(logits, axis=1)
    return rows[0] ** 2


def repeated_singular_values(w, *_):
    u, _, v = jnp.linalg.svd(w + jnp.eye(2))
    return (u @ v)[0, 1]


def magnitude_in_a_scan(w, *_):
    def term(row):
        size = jnp.abs(row + 0j)
        return jnp.cos(size).sum()

    return jax.lax.map(term, w).sum()


def place(loss, expression):
    lines, first = inspect.getsourcelines(loss)
    index = next(i for i, line in enumerate(lines) if line.rstrip().endswith(expression))
    return f"`{expression}` at {__file__}:{first + index}"


@pytest.mark.parametrize(
    ("loss", "expression"),
    [
        (norm_at_zero, "jnp.linalg.norm(w)"),
        (all_masked, "jax.nn.logsumexp(logits, axis=1)"),
        (repeated_singular_values, "jnp.linalg.svd(w + jnp.eye(2))"),
        (magnitude_in_a_scan, "jnp.abs(row + 0j)"),
    ],
)
@pytest.mark.costly
def test_trajectory_names_the_operation(loss, expression):
    learner = mg.Learner(loss, optax.sgd(0.1))
    start, feed = learner.init(jnp.zeros((2, 2))), mg.repeat(None, 2)
    report = diagnostics.trajectory(learner.step, start, feed, lambda s, _: s.params.sum())
    assert report.nonfinite.operation == place(loss, expression)
    assert place(loss, expression) in " ".join(str(report).split())


def trained(loss):
    learner = mg.Learner(loss, optax.sgd(0.1))
    return lambda w: learner.step(learner.init(w), None)[0].params.sum()


def test_check_gradient_names_it_for_the_gradient_and_for_the_value():
    report = diagnostics.check_gradient(trained(magnitude_in_a_scan), jnp.zeros((2, 2)))
    assert report.operation == place(magnitude_in_a_scan, "jnp.abs(row + 0j)")
    assert report.operation in " ".join(str(report).split())
    with pytest.raises(ValueError, match=r"jnp.linalg.norm\(w\)` at .*test_culprits.py"):
        diagnostics.check_gradient(trained(norm_at_zero), jnp.zeros(2))


def test_no_operation_is_blamed_for_a_nan_in_the_data():
    feed = mg.each(jnp.array([1.0, jnp.nan]))
    report = diagnostics.trajectory(lambda w, x: (w * x, None), 1.0, feed, lambda w, _: w)
    assert (report.nonfinite.leaf, report.nonfinite.operation) == ("batch", None)
