import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._drivers.replay.programs import Programs
from metagrad.attribution import KeptRun, check, influence
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(14, 3))
BATCHES = np.arange(10).reshape(5, 2)


def training(rate=0.1, feed=lambda: mg.each(BATCHES)):
    def train(weights):
        def loss(w, rows, ctx):
            return weights[rows] @ jnp.cos(jnp.asarray(X)[rows] @ w)

        learner = mg.Learner(loss, optax.adam(rate, eps=0.1))
        return {"w": 2 * mg.unroll(learner.step, learner.init(jnp.ones(3)), feed())[0].params}

    return train


def measure(model, x):
    return jnp.sin(x @ model["w"])


EXPECTED = jax.jit(lambda: jax.jacrev(lambda w: measure(training()(w), X))(jnp.ones(10)))


@pytest.fixture
def work(monkeypatch):
    """Take the counts of steps forward and of queries sent back since the last time."""
    counts, advance, seed = [0, 0], Programs.advance, Programs.seed

    def counted(fn, place, size):
        def call(self, *args):
            counts[place] += size(self)
            return fn(self, *args)

        return call

    monkeypatch.setattr(Programs, "advance", counted(advance, 0, lambda _: 1))
    monkeypatch.setattr(Programs, "seed", counted(seed, 1, lambda programs: programs.group))

    def take():
        found, counts[:] = tuple(counts), [0, 0]
        return found

    return take


def ask(folder, rows, train=None, **options):
    run = KeptRun(train or training(), 10, folder, **options)
    assert_close(run.influence(measure, queries=X[rows]), EXPECTED()[np.array(rows)])
    assert_close(run.model, training()(jnp.ones(10)))
    return run


def test_new_queries_train_nothing_and_old_ones_are_read(tmp_path, work):
    ask(tmp_path, [10, 11])
    assert work()[0] >= 5
    ask(tmp_path, [12, 10, 12])
    assert work() == (0, 1)
    run = ask(tmp_path, [11, 12])
    assert work() == (0, 0)
    assert_close(run.influence(lambda model: measure(model, X[:4]).mean()), EXPECTED()[:4].mean(0))
    assert_close(run.influence(lambda *args: -measure(*args), queries=X[10:11]), -EXPECTED()[10:11])
    assert work() == (0, 2)
    before = run.size
    run.free()
    assert 0 < run.size < before
    ask(tmp_path, [10])
    assert work() == (0, 0)
    ask(tmp_path, [13])
    assert work() == (5, 1)


def test_with_few_checkpoints_the_answers_are_the_same(tmp_path):
    for rows in [10, 11], [12]:
        ask(tmp_path, rows, checkpoints=1, group=1)


def test_it_belongs_to_its_training_alone(tmp_path):
    ask(tmp_path, [10])
    with pytest.raises(ValueError, match="holds another run: it has other numbers"):
        ask(tmp_path, [10], training(0.2))
    with pytest.raises(ValueError, match="holds another run"):
        influence(training(), measure, 10, queries=X[10:11], directory=tmp_path)
    with pytest.raises(FloatingPointError):
        KeptRun(training(), 10, tmp_path).influence(measure, queries=X[:1] * np.nan)
    assert len(list(tmp_path.glob("answer-*"))) == 1
    ask(tmp_path, [10, 11])


def test_a_run_in_doubt_is_scored_again(tmp_path, work):
    def train(weights):
        return training(jax.pure_callback(lambda: 0.1, jnp.zeros(())))(weights)

    ask(tmp_path, [10, 11], train)
    work()
    ask(tmp_path, [10], train)
    assert work()[1] == 1
    assert len(list(tmp_path.glob("answer-*"))) == 1


@pytest.mark.parametrize("then", [[10, 11], [12, 10]])
def test_it_goes_on_after_a_kill_with_the_same_or_other_queries(then, tmp_path, work, monkeypatch):
    calls, retreat = iter(range(7)), Programs.retreat
    monkeypatch.setattr("metagrad._drivers.replay.run._next_save", lambda _: 0)
    with monkeypatch.context() as patch:
        patch.setattr(
            Programs,
            "retreat",
            lambda *args: retreat(*args) if next(calls, None) is not None else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            ask(tmp_path, [10, 11], group=1)
    ask(tmp_path, then)
    work()
    ask(tmp_path, [13])
    assert work() == (0, 1)  # every state is still there


def test_influence_and_check_take_a_stream(tmp_path):
    once = iter(BATCHES)
    train = training(feed=lambda: mg.stream(once, 5))
    assert_close(influence(train, measure, 10, queries=X, directory=tmp_path), EXPECTED())
    train, key = training(feed=lambda: mg.stream(list(BATCHES), 5)), jax.random.key(0)
    assert_close(influence(train, lambda model: measure(model, X[0]), 10), EXPECTED()[0])
    found = [
        check(x, measure, EXPECTED(), key, queries=X, retrainings=3) for x in (train, training())
    ]
    assert_close(found[0].actual, found[1].actual)
