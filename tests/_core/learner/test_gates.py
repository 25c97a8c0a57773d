import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, count_compiles


def loss(w, x, ctx):
    return jnp.cos(w * x).sum()


def decayed_momentum(rate, momentum, decay):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, momentum))


LEARNER = mg.Learner(loss, mg.optim.gated(decayed_momentum, rate=0.1, momentum=0.5, decay=0.2))


def test_gates_per_step_have_the_derivatives_of_a_plain_loop():
    def ours(xs, gates):
        step = lambda state, row: LEARNER.step(state, row[0], **row[1])  # noqa: E731
        return mg.unroll(step, LEARNER.init(1.0), mg.each((xs, gates)))[0].params

    def plain(xs, gates):
        w, velocity = 1.0, 0.0
        for x, rate, momentum in zip(xs, gates["rate"], gates["momentum"], strict=True):
            velocity = momentum * velocity + jax.grad(loss)(w, x, None) + 0.2 * w
            w -= rate * velocity
        return w

    xs, rate, momentum = np.random.default_rng(0).random((3, 4))
    given = xs, {"rate": rate, "momentum": momentum}
    assert_close(*(jax.value_and_grad(fn, (0, 1))(*given) for fn in (ours, plain)))


def test_a_new_value_compiles_nothing():
    LEARNER.step(state := LEARNER.init(1.0), 1.0, rate=0.3)
    with count_compiles() as compiled:
        assert LEARNER.step(state, 1.0, rate=0.0)[0].params.item() == 1
    assert not compiled


@pytest.mark.parametrize("learner", [LEARNER, mg.Learner(loss, optax.adam(0.1))])
@pytest.mark.parametrize("value", [0.1, True, np.ones(2)])
def test_a_gate_that_is_not_read_is_refused(learner, value):
    with pytest.raises(ValueError, match="ignores `learning_rate`"):
        learner.step(learner.init(1.0), 1.0, learning_rate=value)


def test_an_argument_may_replace_an_offered_one_and_must_be_data():
    def update(grads, state, params, *, value, **_):
        return value, state

    learner = mg.Learner(loss, optax.GradientTransformationExtraArgs(lambda _: (), update))
    assert learner.step(learner.init(1.0), 0.0, value=5.0)[0].params == 6
    with pytest.raises(TypeError, match="only numbers and arrays"):
        LEARNER.step(LEARNER.init(1.0), 0.0, rate=optax.constant_schedule(0.5))


@pytest.mark.parametrize("rates", [{"head": 0.5}, {"body": None, "head": {"w": 0.5}}])
def test_frozen_leaves_need_no_rates(rates):
    params = {"body": {"w": 1.0}, "head": {"w": 1.0, "b": 1.0}}

    def step(trainable):
        optimizer = mg.optim.scale_by_rates(rates)
        learner = mg.Learner(lambda p, *_: sum(jax.tree.leaves(p)), optimizer, trainable=trainable)
        return learner.step(learner.init(params), None)[0].params

    assert step(lambda path: path == "head/w") == params | {"head": {"w": 0.5, "b": 1.0}}
    with pytest.raises(ValueError, match="one rate per leaf"):
        step(None)


def test_an_error_names_the_gate():
    def update(grads, state, params=None, *, warm, **_):
        return grads if warm else -grads, state

    learner = mg.Learner(
        lambda w, *_: w**2, optax.GradientTransformationExtraArgs(lambda _: (), update)
    )
    with pytest.raises(ValueError, match=r"argument args.*'warm'"):
        learner.step(learner.init(1.0), None, warm=True)
    for unusable in 2**70, np.array(["high"]):
        with pytest.raises(TypeError, match="`warm` must be numbers"):
            learner.step(learner.init(1.0), None, warm=unusable)
