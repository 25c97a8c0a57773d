import collections
import functools

import jax
import numpy as np
import pytest

from metagrad import data

KEY = jax.random.key(0)


def sample(classes, tasks, **options):
    sampler = jax.jit(functools.partial(data.episodes, tasks=tasks, **options))
    return jax.device_get(sampler(KEY, classes))


def numbered(classes, examples):
    """Each example is its own (class, example) index."""
    return np.moveaxis(np.indices((classes, examples)), 0, -1)


def test_support_and_query_lie_on_one_sine_of_the_papers_range():
    tasks = jax.device_get(jax.jit(lambda key: data.sinusoids(key, 2000, shots=3, queries=7))(KEY))
    (x, y), (query_x, query_y) = tasks.support, tasks.query
    assert (y.shape, query_y.shape) == ((2000, 3, 1), (2000, 7, 1))
    basis = lambda x: np.concatenate([np.sin(x), -np.cos(x)], axis=-1)  # noqa: E731
    weights = np.linalg.pinv(basis(query_x)) @ query_y
    np.testing.assert_allclose(basis(x) @ weights, y, atol=1e-9)
    amplitude, phase = np.hypot(*weights.T[0]), np.arctan2(*weights.T[0, ::-1])
    for values, low, high in (amplitude, 0.1, 5), (phase, 0, np.pi), (x, -5, 5), (query_x, -5, 5):
        quantiles = (np.quantile(values, [0, 0.25, 0.5, 0.75, 1]) - low) / (high - low)
        np.testing.assert_allclose(quantiles, [0, 0.25, 0.5, 0.75, 1], atol=0.04)
        assert low <= values.min() < values.max() <= high
    assert not np.isin(x, query_x).any()


@pytest.mark.parametrize(("ways", "shots", "queries"), [(1, 1, 1), (3, 1, 4), (7, 4, 2)])
def test_an_episode_repeats_nothing_and_labels_by_class(ways, shots, queries):
    tasks = sample(numbered(7, 6), 200, ways=ways, shots=shots, queries=queries)
    assert (tasks.support[1] == np.repeat(np.arange(ways), shots)).all()
    assert (tasks.query[1] == np.repeat(np.arange(ways), queries)).all()
    xs, ys = (np.concatenate(pair, axis=1) for pair in zip(tasks.support, tasks.query, strict=True))
    for x, y in zip(xs, ys, strict=True):
        assert len(set(map(tuple, x))) == ways * (shots + queries)
        assert len(set(x[:, 0])) == len(set(zip(x[:, 0], y, strict=True))) == ways


def test_every_ordered_choice_is_equally_likely():
    x, _ = sample(numbered(4, 4), 24_000, ways=3, shots=3).support
    for choices in x[:, ::3, 0], x[:, :3, 1]:
        counts = np.array(list(collections.Counter(map(tuple, choices)).values()))
        assert len(counts) == 24
        assert ((counts - 1000) ** 2 / 1000).sum() < 60  # chi-squared, 23 degrees of freedom


@pytest.mark.parametrize("channels", [(), (2,)])
def test_a_class_turns_as_one(channels):
    images = np.random.default_rng(0).normal(size=(4, 3, 5, 5, *channels))
    origin = {
        np.rot90(images[index], turns).tobytes(): (index[0], turns)
        for index in np.ndindex(4, 3)
        for turns in range(4)
    }
    tasks = sample(images, 100, ways=4, rotate=True)
    support, query = (
        np.array([[origin[image.tobytes()] for image in task] for task in x])
        for x, _ in (tasks.support, tasks.query)
    )
    np.testing.assert_array_equal(support, query)
    assert (np.sort(support[..., 0]) == np.arange(4)).all()
    assert np.bincount(support[..., 1].ravel(), minlength=4).min() > 70
    assert (support[:, 0, 1] != support[:, 1, 1]).any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ways": 8}, ValueError, "only 7 classes"),
        ({"shots": 5, "queries": 2}, ValueError, "need 7 distinct examples.*only 6"),
        ({"shots": 0}, ValueError, "shots"),
        ({"tasks": 2.0}, TypeError, "tasks"),
        ({"rotate": True}, ValueError, "square images"),
        ({"classes": np.ones(9)}, ValueError, "Group the examples"),
        ({"classes": data.Splits(0, 0, 0)}, TypeError, "splits.train"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        data.episodes(**{"key": KEY, "classes": numbered(7, 6), "tasks": 2} | arguments)
