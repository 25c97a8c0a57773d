import jax
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._drivers.fit import blocks
from tests._drivers.fit.runs import assert_identical, contents

LEARNER = mg.Learner(
    lambda w, batch, ctx: ((batch["x"] @ w - batch["y"]) ** 2).mean(), optax.adam(0.1)
)


def batches(seed=0, fail_at=None):
    """It reuses its memory, as some loaders do."""
    rng, x = np.random.default_rng(seed), np.empty((4, 3))
    for index in range(100):
        if index == fail_at:
            raise OSError("the disk went away")
        x[:] = rng.normal(size=x.shape)
        yield {"x": x, "y": index % 3, "key": jax.random.key(index)}


def fit(feed, directory=None):
    start = LEARNER.init(np.zeros(3))
    return mg.fit(LEARNER.step, start, feed, directory=directory, save_every=5, progress=False)


def test_it_equals_the_same_batches_stacked():
    x = np.random.default_rng(0).normal(size=(23, 4, 3))
    expected = fit(mg.each({"x": x, "y": np.arange(23) % 3}))
    source = batches()
    assert_identical(fit(mg.stream(source, 23)), expected)
    assert next(source)["y"] == 23 % 3  # nothing was read ahead


def test_a_failed_stream_loses_no_training_and_resumes_bit_for_bit(tmp_path):
    with pytest.raises(OSError, match="went away"):
        fit(mg.stream(batches(fail_at=3), 23), tmp_path)
    assert (tmp_path / "state-2").is_dir()
    fit(mg.stream(batches(), 12), tmp_path)
    expected = fit(mg.stream(batches(), 23))
    assert_identical(fit(mg.stream(batches(), 23), tmp_path), expected)
    assert_identical(fit(mg.stream(batches(), 23), tmp_path), expected)


def test_other_batches_are_refused(tmp_path):
    fit(mg.stream(batches(), 7), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"(?s)other values.*replay=False"):
        fit(mg.stream(batches(seed=1), 12), tmp_path)
    assert contents(tmp_path) == before


def record(feed, **options):
    return mg.fit(lambda total, x: (total + x, x), 0.0, feed, progress=False, **options)[1].tolist()


def test_without_replay_the_stream_is_taken_as_it_comes(tmp_path):
    record(mg.stream(range(100), 3, replay=False), directory=tmp_path)
    assert record(mg.stream(range(50, 100), 5, replay=False), directory=tmp_path) == [
        0,
        1,
        2,
        50,
        51,
    ]


def test_a_list_starts_again_and_no_steps_are_valid():
    assert record(mg.stream([1, 2, 3], 7)) == [1, 2, 3, 1, 2, 3, 1]
    assert record(mg.stream([1], 0)) == []


def test_the_step_that_is_not_finite_is_named():
    with pytest.raises(FloatingPointError, match="after step 7 of 30"):
        record(mg.stream([*[1.0] * 6, np.nan, *[1.0] * 30], 30))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: record(mg.stream(iter(range(3)), 5)), "ran out after 3 batches"),
        (lambda: record(mg.stream([], 5)), "ran out after 0 batches"),
        (lambda: record(mg.stream([1.0, np.ones(2)], 5)), "batch 1, the shape.*drop_last"),
        (lambda: record(mg.stream(["text"], 5)), "batch 0.*numeric"),
        (lambda: mg.stream(batches, 5), "function.*generator"),
        (lambda: mg.stream(batches(), -1), "`steps`"),
        (lambda: mg.unroll(lambda s, x: (s, x), 0, mg.stream([1], 5)), "only `fit`"),
    ],
)
def test_mistakes_are_explained(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_batches_are_read_while_the_last_ones_run_but_not_past_a_callback(monkeypatch):
    events, run = [], blocks.Blocks._call

    def source():
        for index in range(99):
            events.append(f"read {index}")
            yield float(index)

    def logged(self, carry, start, count, **options):
        events.append(f"run {start}")
        return run(self, carry, start, count, **options)

    monkeypatch.setattr(blocks.Blocks, "_call", logged)
    monkeypatch.setattr(blocks, "on_host", lambda x: events.append("wait") or np.asarray(x))
    record(mg.stream(source(), 4), callback=lambda *_: events.append("call"), callback_every=2)
    assert events[events.index("read 1") - 1] == "run 0"
    assert events[events.index("read 2") - 1] == "call"


def test_batches_on_the_device_stay_there(monkeypatch):
    def refuse(_):
        raise AssertionError("copied to the host")

    monkeypatch.setattr("metagrad._drivers.batches.on_host", refuse)
    monkeypatch.setattr("metagrad._drivers.batches.canonical", refuse)
    assert record(mg.stream(map(jax.numpy.asarray, range(40)), 30)) == list(range(30))


def test_a_stream_of_ragged_batches():
    def loss(w, items, _):
        return mg.map_tasks(lambda item: ((w * item[0]) ** 2).sum(where=item[1]), items).mean()

    def feed():
        return mg.stream((mg.ragged([np.ones(2), np.ones(6)], sizes=[8]) for _ in range(3)), 3)

    def make(rate):
        learner = mg.Learner(loss, optax.sgd(rate))
        return learner.step, learner.init(1.0)

    assert mg.fit(*make(0.01), feed(), progress=False)[0].params == pytest.approx(0.92**3)
    slope = mg.replay(make, 0.01, feed(), lambda state: state.params, progress=False)[1]
    assert slope == pytest.approx(-24 * 0.92**2)
