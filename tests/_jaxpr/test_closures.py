"""A Learner or a step that outlives a value which it reads."""

import dataclasses
import functools
import itertools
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


def behind(wrapper):
    read, write = in_a_dict()
    return wrapper(read), write


PLACES = [in_a_global, in_a_dict, in_a_cell, in_an_object, in_a_class, in_a_module]
WRAPPED = [(functools.partial(behind, wrapper), "loss") for wrapper in (jax.jit, jax.checkpoint)]


@pytest.mark.parametrize(
    ("place", "reader"), [*itertools.product(PLACES, ["loss", "schedule", "step"]), *WRAPPED]
)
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


def test_an_array_written_in_place():
    target = np.ones(2)
    learner = mg.Learner(lambda w, *_: ((w - target) ** 2).sum(), optax.sgd(0.5))
    assert learner.evaluate(learner.init(0.0), None).loss == 2
    target[0] = 3
    assert learner.evaluate(learner.init(0.0), None).loss == 10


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
