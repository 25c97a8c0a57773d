"""A Learner or a step that outlives a value which it reads."""

import dataclasses
import functools
import types

import jax
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, count_compiles

TARGET = None


@dataclasses.dataclass
class Settings:
    target: object = None

    def read(self):
        return self.target


def in_a_global():
    return lambda: TARGET, functools.partial(globals().__setitem__, "TARGET")


def in_a_dict():
    settings = {"deep": [{}]}
    return lambda: settings["deep"][0]["x"], functools.partial(settings["deep"][0].__setitem__, "x")


def in_a_cell():
    target = None

    def write(value):
        nonlocal target
        target = value

    return lambda: target, write


def in_an_object():
    settings = Settings()
    return jax.tree_util.Partial(settings.read), functools.partial(setattr, settings, "target")


def in_a_class():
    class Config:
        target = None

    return lambda: Config.target, functools.partial(setattr, Config, "target")


def in_a_module():
    settings = types.ModuleType("settings")
    return lambda: settings.target, functools.partial(setattr, settings, "target")


PLACES = [in_a_global, in_a_dict, in_a_cell, in_an_object, in_a_class, in_a_module]


@pytest.mark.parametrize("reader", ["loss", "schedule", "step"])
@pytest.mark.parametrize("place", PLACES)
def test_the_present_value_counts(place, reader):
    read, write = place()
    target = read if reader == "loss" else lambda: 1.0
    rate = (lambda _: read() / 4) if reader == "schedule" else 0.25
    learner = mg.Learner(lambda w, *_: (w - target()) ** 2, optax.sgd(rate))
    step = learner.step
    if reader == "step":

        def step(state, _):
            return (state.replace(params=(state.params + read()) / 2), None)

    def run(value):
        write(value)
        state = step(learner.init(0.0), None)[0]
        return mg.unroll(step, state, mg.repeat(None, 1))[0].params

    exact = (lambda x: 1 - (1 - x / 2) ** 2) if reader == "schedule" else lambda x: 0.75 * x
    for value in (1.0, 3.0):
        assert_close(run(value), exact(value))
    for value in (1.0, 0.5):
        assert_close(jax.grad(run)(value), jax.grad(exact)(value))
    assert_close(run(1.0), 0.75)


@pytest.mark.parametrize("wrapper", [jax.jit, jax.checkpoint])
def test_what_jax_freezes_is_frozen_alike(wrapper):
    read, write = in_a_dict()
    wrapped = wrapper(lambda: 1.0 * read())
    learner = mg.Learner(lambda w, *_: (w - wrapped()) ** 2 / 2, optax.sgd(1.0))
    for value in (1.0, 3.0):
        write(value)
        expected = -jax.grad(lambda w: (w - wrapped()) ** 2 / 2)(0.0)
        assert_close(learner.step(learner.init(0.0), None)[0].params, expected)


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
@pytest.mark.costly
def test_an_array_written_in_place(size, dtype):
    target = np.ones(size, dtype)
    learner = mg.Learner(lambda w, *_: ((w - target) ** 2).mean(), optax.sgd(0.5))
    state, feed = learner.init(0.0), mg.repeat(None, 2)
    for value in (1, 3):
        target[-1] = value
        mean = (size - 1 + value) / size
        assert_close(learner.evaluate(state, None).loss, (size - 1 + value**2) / size)
        assert_close(learner.step(state, None)[0].params, mean)
        assert_close(mg.unroll(learner.step, state, feed)[0].params, mean)
        assert_close(mg.fit(learner.step, state, feed, progress=False)[0].params, mean)


@pytest.mark.parametrize("by", ["unroll", "replay", "step"])
def test_a_backward_rule_that_changes(by):
    def reversed_gradient(x):
        reverse = jax.custom_vjp(lambda x: x)
        reverse.defvjp(lambda x: (x, None), lambda _, g: (-weight * g,))
        return reverse(x)

    def step(x, _):
        return 2 * reversed_gradient(x), None

    learner = mg.Learner(lambda w, *_: reversed_gradient(w), optax.sgd(1.0))
    for weight in (0.1, 1.0):
        feed, expected = mg.repeat(None, 3), (-2 * weight) ** 3
        if by == "unroll":
            found = jax.grad(lambda x, feed=feed: mg.unroll(step, x, feed)[0])(1.0)
        elif by == "replay":
            found = mg.replay(lambda x: (step, x), 1.0, feed, lambda x: x, progress=False)[1]
        else:
            found, expected = learner.step(learner.init(0.0), None)[0].params, weight
        assert_close(found, expected)


def test_a_new_learner_or_rate_compiles_nothing():
    def step(rate, target):
        learner = mg.Learner(lambda w, *_: jax.nn.relu(target - w) ** 2, optax.sgd(rate))
        return learner.step(learner.init(0.0), None)[0].params

    step(0.25, 1.5)
    with count_compiles() as compiles:
        found = step(0.125, 3.0)
    assert (compiles, found) == ([], 0.75)


def test_a_change_that_the_loss_does_not_use_compiles_nothing():
    settings = {"target": 1.0, "log": []}
    learner = mg.Learner(lambda w, *_: (w - settings["target"]) ** 2, optax.sgd(0.25))
    state = learner.init(0.0)
    for steps in (3, 5):
        with count_compiles() as compiles:
            for _ in range(steps):
                state, info = learner.step(state, None)
                settings["log"].append(info.loss)
    assert not compiles
    assert_close(state.params, 1 - 0.5**8)
