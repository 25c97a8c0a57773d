"""`implicit` says when its point is no smooth minimum."""

import jax
import jax.numpy as jnp
import pytest

import metagrad as mg
from metagrad import solvers


def lasso(penalty, **options):
    def solution(centre):
        shrunk = jnp.sign(centre) * jnp.maximum(jnp.abs(centre) - penalty, 0)
        objective = lambda w: ((w - centre) ** 2).sum() / 2 + penalty * jnp.abs(w).sum()  # noqa: E731
        return mg.implicit(objective, shrunk, **options).sum()

    return solution, jnp.array([3.0, penalty / 2])


def bounded(**options):
    def solution(centre):
        return mg.implicit(lambda w: ((w - centre) ** 2).sum(), centre.clip(max=1), **options).sum()

    return solution, jnp.array([0.5, 1.2])


def stopped_early(**options):
    def solution(centre):
        return mg.implicit(lambda w: jnp.cosh(w - centre).sum(), 0.9 * centre, **options).sum()

    return solution, jnp.array([1.0, 2.0])


def run(transform, solution, point):
    jax.block_until_ready(jax.jit(transform(solution))(point))
    jax.effects_barrier()


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        (lambda: lasso(1.0), "of their size"),
        (lambda: lasso(1e-5), "gradient jumps"),
        (bounded, "active bound"),
        (stopped_early, "train for longer"),
    ],
)
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_it_warns_once(problem, words, transform):
    with pytest.warns(solvers.ConvergenceWarning, match=f"no smooth minimum.*{words}") as caught:
        run(transform, *problem())
    assert len(caught) == 1


def test_under_vmap_one_bad_point_is_enough():
    solution, bad = bounded()
    with pytest.warns(solvers.ConvergenceWarning, match="no smooth minimum"):
        run(lambda fn: jax.vmap(jax.grad(fn)), solution, jnp.stack([bad / 2, bad]))


def test_it_is_quiet_at_a_smooth_minimum_and_when_asked_to_be(recwarn, float32):
    solution, point = lasso(0.1)
    run(jax.grad, solution, point + 1.1)
    run(jax.grad, bounded()[0], jnp.zeros(2))
    run(lambda fn: fn, *stopped_early())
    for options in ({"rtol": None}, {"rtol": 0.5}, {"solver": solvers.cg(rtol=None)}):
        run(jax.grad, *stopped_early(**options))
    assert not recwarn.list
