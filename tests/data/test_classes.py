import jax
import numpy as np
import pytest

from metagrad import data

LABELS = np.random.default_rng(0).permutation(np.repeat(list("abcdefgh"), np.arange(3, 11)))
CLASSES = np.arange(len(LABELS)), LABELS  # each example is its own row number


def test_episodes_of_unequal_classes_reach_every_example_and_repeat_none():
    sample = jax.jit(lambda key, classes: data.episodes(key, classes, 400, ways=3, queries=2))
    tasks = jax.device_get(sample(jax.random.key(0), data.group(*CLASSES)))
    rows = np.concatenate([x.reshape(400, 3, -1) for x, _ in (tasks.support, tasks.query)], -1)
    assert (LABELS[rows] == LABELS[rows[..., :1]]).all()
    assert all(len(set(task.ravel())) == 9 and len(set(LABELS[task[:, 0]])) == 3 for task in rows)
    assert set(rows.ravel()) == set(range(len(LABELS)))


def test_splits_share_no_class_and_keep_every_example():
    splits = data.split(data.group(*CLASSES), test=3, validation=2)
    parts = splits.train, splits.validation, splits.test
    assert list(map(len, parts)) == [3, 2, 3]
    assert sorted(name for part in parts for name in part.names) == list("abcdefgh")
    for part in parts:
        assert (
            LABELS[np.asarray(part.examples)].tolist()
            == np.repeat(part.names, part.counts).tolist()
        )
    assert sum(len(part.examples) for part in parts) == len(LABELS)
    assert data.split(data.group(*CLASSES), test=3).test.names == splits.test.names
    assert data.split(data.group(*CLASSES), test=3, seed=1).test.names != splits.test.names


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: data.episodes(jax.random.key(0), data.group(*CLASSES), 1, shots=4),
            "need 5.*'a' holds only 3, 'b' holds only 4",
        ),
        (lambda: data.group(np.ones(3), np.eye(3)), "argmax"),
        (lambda: data.group(np.ones(3), [1, 2]), r"\(3,\).*\(2,\)"),
        (lambda: data.group(np.ones(3), [1, np.nan, 2]), "Row 1 has the label nan"),
        (lambda: data.group(["a.png"], [1]), "numeric"),
        (lambda: data.split(data.group(*CLASSES), test=8), "none of the 8"),
        (lambda: data.split(data.group(*CLASSES), test=0.2), "`test` must be an int"),
    ],
)
def test_mistakes_are_explained(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
