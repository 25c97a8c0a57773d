import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metagrad as mg
from tests.support import assert_close

META, KEY = {"start": 0.8, "rate": 0.3}, jax.random.key(0)


def reset(meta, key, size=2):
    return meta["start"] * jnp.arange(1.0, size + 1)


def segment(meta, w, key):
    w = w - meta["rate"] * jnp.sin(w)
    return w, (w**2).sum()


def with_metrics(meta, w, key):
    w, value = segment(meta, w, key)
    return w, mg.Loss(value, aux={"size": w.size, "mean": w.mean()})


def loss_at(age, meta, size=2):
    """A plain loop, differentiated through its last segment."""
    w = reset(meta, None, size)
    for _ in range(age):
        w = jax.lax.stop_gradient(segment(meta, w, None)[0])
    return segment(meta, w, None)[1]


@pytest.mark.parametrize("stagger", [True, False])
def test_each_call_has_the_gradient_of_a_plain_truncated_loop(stagger):
    population = mg.truncated.Persistent(reset, segment, segments=4, runs=2, stagger=stagger)
    runs, call = population.init(META, KEY), jax.jit(jax.value_and_grad(population, has_aux=True))
    for number in range(5):
        ages = [number % 4, (number + 2 * stagger) % 4]
        assert runs.age.tolist() == ages
        (value, runs), gradient = call(META, runs, KEY)
        expected = jax.value_and_grad(lambda x, ages=ages: sum(loss_at(n, x) for n in ages) / 2)
        assert_close((value, gradient), expected(META))


def test_every_run_and_restart_has_its_own_key():
    draw = lambda _, key: jax.random.uniform(key)  # noqa: E731
    population = mg.truncated.Persistent([draw, draw], lambda _, w, key: (w, w), segments=1, runs=2)
    first = population.init(0.0, KEY)
    second = population(0.0, first, jax.random.key(1))[1]
    assert len(np.unique([runs.inner for runs in (*first, *second)])) == 8


@pytest.mark.costly
@pytest.mark.parametrize(
    ("estimator", "rtol"),
    [
        (functools.partial(mg.truncated.Persistent, segments=3, runs=2, stagger=False), 1e-10),
        (functools.partial(mg.es.Persistent, segments=3, pairs=20_000, sigma=1e-3), 0.02),
        (mg.forward.Online, 1e-10),
    ],
)
def test_kinds_of_other_shapes_train_together_and_report_metrics(estimator, rtol):
    both = estimator([reset, functools.partial(reset, size=5)], with_metrics)

    def outer(meta):
        loss, _ = both(meta, jax.lax.stop_gradient(both.init(meta, KEY)), KEY)
        return loss.value, loss.aux

    (gradient, aux), of_a_metric = jax.jit(
        lambda x: (jax.grad(outer, has_aux=True)(x), jax.grad(lambda x: outer(x)[1]["mean"])(x))
    )(META)
    expected = jax.grad(lambda x: (loss_at(0, x) + loss_at(0, x, 5)) / 2)(META)
    assert_close(gradient, expected, 0, rtol * np.hypot(*expected.values()))
    mean, expected = jax.value_and_grad(
        lambda x: sum(segment(x, reset(x, None, n), None)[0].mean() for n in (2, 5)) / 2
    )(META)
    assert_close(aux, {"size": 3.5, "mean": mean}, max(rtol, 1e-6))
    assert_close(of_a_metric, expected, 0, rtol * np.hypot(*expected.values()))


def test_a_discount_weighs_each_older_segment_less():
    online = mg.forward.Online(lambda x: 0.0, lambda x, w: (w + x, w + x), discount=0.5)
    run = online.init(1.0)
    for expected in 1, 1.5, 1.75:
        gradient, run = jax.grad(online, has_aux=True)(1.0, run)
        assert gradient == expected


def test_mistakes_are_named():
    def make(*given):
        return mg.truncated.Persistent(*given, segments=1, runs=2)

    with pytest.raises(ValueError, match="lists of one length"):
        make([reset], [segment, segment])
    with pytest.raises(TypeError, match="Make them with its `init`"):
        make(reset, segment)(META, None, KEY)
    mixed = make(reset, [segment, with_metrics])
    with pytest.raises(TypeError, match="the same `aux`"):
        mixed(META, mixed.init(META, KEY), KEY)
    with pytest.raises(ValueError, match="from 0 to 1"):
        mg.forward.Online(reset, segment, discount=2)
