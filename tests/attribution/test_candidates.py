import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad.attribution import candidates
from tests.support import assert_close, count_compiles

rng = np.random.default_rng(0)
X, POOL, TARGET = (rng.normal(size=(n, 4)) for n in (12, 7, 5))
BATCHES = rng.permutation(12).reshape(6, 2)
SMALL = {"w": rng.normal(size=3), "frozen": 0.5}
LAYERED = SMALL | {f"layer {n}": rng.normal(size=3) / 9 for n in range(32)}


def errors(params, rows, ctx=None):
    w = sum(x for name, x in params.items() if name != "frozen")
    noise = 1 if ctx is None else 1 + jax.random.uniform(ctx.key) + ctx.model_state
    return noise * (params["frozen"] * jnp.tanh(rows[:, :3] @ w) - rows[:, 3]) ** 2


def measure(params):
    return errors(params, TARGET).mean()


def training(optimizer=None, start=SMALL, step=lambda learner: learner.step, **options):
    """With the pool in the batches of `steps`, at the weights `of_pool`."""

    def train(weights, of_pool=None, steps=()):
        def loss(params, numbers, ctx):
            value = weights[numbers] @ errors(params, jnp.asarray(X)[numbers], ctx)
            if of_pool is not None:
                value += jnp.isin(ctx.step, jnp.array(steps)) * of_pool @ errors(params, POOL, ctx)
            return mg.Loss(value, model_state=ctx.model_state + 0.1)

        learner = mg.Learner(loss, optimizer or optax.adam(0.1), trainable=lambda x: x != "frozen")
        state = learner.init(start, model_state=0.0, key=jax.random.key(0))
        state = mg.unroll(lambda x, _: (x, None), state, mg.repeat(None, 2))[0]
        return mg.unroll(step(learner), state, mg.each(BATCHES), **options)[0].params

    return train


@pytest.mark.costly
@pytest.mark.parametrize(
    ("optimizer", "start", "steps"),
    [
        (None, SMALL, [1, 4]),
        (optax.polyak_sgd(9.0), SMALL, [0, 5]),
        (optax.sgd(0.01), LAYERED, [3]),
    ],
)
def test_a_score_is_the_slope_of_a_run_that_has_the_row_at_weight_zero(optimizer, start, steps):
    train = training(optimizer, start)
    expected = jax.grad(lambda x: measure(train(jnp.ones(12), x, steps)))(jnp.zeros(7))
    assert np.abs(expected).min() > 1e-7
    found = candidates(train, measure, 12, errors, iter([POOL[:5], POOL[5:]]), steps=steps)
    assert_close(found[0], np.asarray(expected), 1e-8)


@pytest.mark.costly
def test_a_pool_resumes_and_another_is_refused(tmp_path, capsys, monkeypatch):
    def run(pool, losses=errors, **options):
        options |= {"directory": tmp_path, "progress": True}
        return candidates(training(), measure, 12, losses, pool, **options)

    def broken():
        yield from POOL[:3, None]
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        run(broken())
    capsys.readouterr()
    with count_compiles() as compiled:
        found = run(list(POOL[:, None]))
    assert "Replaying" not in capsys.readouterr().err
    assert not compiled
    assert_close(found, candidates(training(), measure, 12, errors, [POOL]))
    with pytest.raises(ValueError, match="other values in the batch from row 2"):
        run([*POOL[:2, None], POOL[3:4]])
    with pytest.raises(ValueError, match="had 1 rows and now has 7"):
        run([POOL], assume_same=True)
    with pytest.raises(ValueError, match="`steps` was"):
        run(list(POOL[:, None]), steps=[0])
    with pytest.raises(ValueError, match="holds another run"):
        run(list(POOL[:, None]), lambda *args: 2 * errors(*args))
    monkeypatch.setattr("metagrad._store.identity._software", lambda _: "newer")
    with pytest.raises(ValueError, match="computed again"):
        run(list(POOL[:, None]), lambda *args: jnp.exp(errors(*args)))
    assert_close(run(list(POOL[:, None]), lambda *args: errors(*args).conj()[::-1]), found, 0, 0)


@pytest.mark.slow
@pytest.mark.costly
def test_a_step_that_reads_its_loss_sees_the_row_too():
    def step(learner):
        def shrinking(state, batch):
            state, info = learner.step(state, batch)
            return state.replace(model_state=state.model_state + info.loss), None

        return shrinking

    train = training(step=step)
    expected = jax.grad(lambda x: measure(train(jnp.ones(12), x, [2])))(jnp.zeros(7))
    assert_close(candidates(train, measure, 12, errors, [POOL])[0], np.asarray(expected), 1e-8)


@pytest.mark.costly
def test_every_batch_is_scored_again_if_python_loads_it(tmp_path):
    table = POOL.copy()

    def losses(params, numbers, ctx):
        like = jax.ShapeDtypeStruct((1, 4), table.dtype)
        return errors(params, jax.pure_callback(lambda n: table[np.asarray(n)], like, numbers), ctx)

    given = training(), measure, 12, losses, list(np.arange(3)[:, None])
    assert_close(*(candidates(*given, directory=tmp_path) for _ in range(2)))
    table[2] += 1
    with pytest.raises(ValueError, match="computed again"):
        candidates(*given, directory=tmp_path)


def test_what_no_row_enters_is_computed_once_for_a_step(monkeypatch):
    from metagrad._jaxpr.hoisting import split_by
    from metagrad._jaxpr.program import trace

    first, rest = split_by(trace(lambda a, b: jnp.sin(a * X[0]) * b + a, 2.0, X[1]), 1)
    assert "sin" in str(first.code.jaxpr)
    assert "sin" not in str(rest.code.jaxpr)
    assert_close(rest(first(2.0), 2.0, X[1]), np.sin(2 * X[0]) * X[1] + 2)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pool": []}, "has no rows"),
        ({"pool": POOL}, "must yield batches"),
        ({"steps": [6]}, "from 0 to 5"),
        ({"steps": 2}, "a list of steps"),
        ({"losses": lambda *args: errors(*args).sum()}, "a vector with each row's loss"),
        ({"pool": [POOL * np.where(np.arange(7) == 3, np.nan, 1)[:, None]]}, "row 3 of the pool"),
        ({"train": training(step=lambda x: jax.jit(x.step))}, "`Learner.step` 0 times"),
        ({"train": training(until=lambda x: x.step > 9)}, "Leave `until` out"),
        ({"train": training(optax.sgd(0.0))}, "all scores would be zero"),
        ({"losses": lambda w, *x: errors(mg.hooks.map_grad(w, lambda g: g), *x)}, "forward mode"),
        ({"train": training(optax.lbfgs())}, "as a line search does"),
    ],
)
def test_a_mistake_is_named(changes, message):
    given = {"train": training(), "measure": measure, "examples": 12, "losses": errors}
    with pytest.raises(Exception, match=message):
        candidates(**given | {"pool": [POOL]} | changes)
