import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests._core.problems import loss, make_batches, make_params, row
from tests.support import assert_close, dot, finite_difference, random_like

SGD = optax.sgd(0.1)


def test_the_loss_sees_the_step_the_key_and_the_mode():
    def report(params, batch, ctx):
        aux = ctx.step, jax.random.key_data(ctx.key), ctx.training is True, ctx.model_state
        return mg.Loss(params**2, model_state=ctx.model_state + 1, aux=aux)

    learner, key = mg.Learner(report, SGD), jax.random.key(3)
    state, info = mg.unroll(
        learner.step, learner.init(1.0, model_state=10, key=key), mg.repeat(None, 2)
    )
    keys = jnp.stack([jax.random.key_data(jax.random.fold_in(key, step)) for step in range(3)])
    assert_close(info.loss, np.array([1.0, 0.64]))  # before the update
    assert_close(info.aux, (np.array([0, 1]), keys[:2], np.array([True, True]), np.array([10, 11])))
    assert_close(learner.evaluate(state, None).aux, (2, keys[2], False, 12))


def test_without_a_key_or_a_new_model_state():
    def plain(params, batch, ctx):
        assert ctx.key is None
        return params * ctx.model_state

    learner = mg.Learner(plain, SGD)
    state, info = learner.step(learner.init(1.0, model_state=2.0), None)
    assert_close((state.params, state.model_state, state.step, info.aux), (0.8, 2.0, 1, None))


def test_records_are_frozen_pytrees_with_replace():
    state = mg.Learner(loss, SGD).init(make_params())
    records = [state, mg.Context(state.step, None, None, True), mg.Loss(1.0), mg.Info(1.0, None)]
    for record in records:
        field = dataclasses.fields(record)[0].name
        assert not isinstance(record, tuple)
        assert getattr(record.replace(**{field: 7}), field) == 7
        assert type(jax.jit(lambda x: x)(record)) is type(record)
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(record, field, 7)


@pytest.mark.parametrize("trainable", [{"body": False, "head": True}, lambda path: path == "head"])
def test_a_frozen_leaf_stays_put_and_keeps_its_meta_gradient(trainable):
    batches = make_batches(4)

    def ours(params):
        learner = mg.Learner(loss, optax.sgd(0.1, momentum=0.5), trainable=trainable)
        state, _ = mg.unroll(learner.step, learner.init(params), mg.each(row(batches, slice(3))))
        assert [leaf.shape for leaf in jax.tree.leaves(state.opt_state)] == [(4,)]
        return learner.evaluate(state, row(batches, 3)).loss, state.params

    def plain(params):
        velocity = 0
        for step in range(3):
            velocity = 0.5 * velocity + jax.grad(loss)(params, row(batches, step))["head"]
            params = params | {"head": params["head"] - 0.1 * velocity}
        return loss(params, row(batches, 3)), params

    actual, expected = (jax.grad(fn, has_aux=True)(make_params()) for fn in (ours, plain))
    assert_close(actual, expected)


def test_an_integer_leaf_may_be_frozen():
    learner = mg.Learner(
        lambda p, _, ctx: p["w"][p["at"]] ** 2, SGD, trainable=lambda path: path == "w"
    )
    state, _ = mg.unroll(
        learner.step, learner.init({"w": jnp.ones(2), "at": 1}), mg.repeat(None, 2)
    )
    assert_close(state.params, {"w": np.array([1, 0.64]), "at": 1})


def test_first_order_keeps_the_gradients_of_rates_and_weights():
    batches = make_batches(3)

    def ours(params, rate, weight):
        learner = mg.Learner(
            lambda p, b, ctx: weight * loss(p, b), optax.sgd(rate), first_order=True
        )
        state, _ = mg.unroll(learner.step, learner.init(params), mg.each(batches))
        return loss(state.params, row(batches, 0))

    def plain(params, rate, weight):
        for step in range(3):
            grads = jax.grad(loss)(jax.lax.stop_gradient(params), row(batches, step))
            params = jax.tree.map(lambda p, g: p - rate * weight * g, params, grads)
        return loss(params, row(batches, 0))

    actual, expected = (jax.grad(fn, (0, 1, 2))(make_params(), 0.1, 1.5) for fn in (ours, plain))
    assert_close(actual, expected)


def test_the_meta_gradient_flows_through_model_state():
    def centred(w, x, ctx):
        mean = 0.5 * ctx.model_state + 0.5 * (w * x).mean()
        return mg.Loss(((w * x - mean) ** 4).mean(), model_state=mean)

    @jax.jit
    def run(meta):
        learner, (w, mean, xs) = mg.Learner(centred, SGD), meta
        state, _ = mg.unroll(learner.step, learner.init(w, model_state=mean), mg.each(xs))
        return learner.evaluate(state, xs[0]).loss

    meta = random_like((jnp.ones(3), jnp.ones(()), jnp.ones((4, 3))), 0)
    direction = random_like(meta, 1)
    assert_close(dot(jax.grad(run)(meta), direction), finite_difference(run, meta, direction), 1e-6)


def test_complex_parameters_descend():
    learner = mg.Learner(lambda z, _, ctx: jnp.abs(z - (1 + 2j)) ** 2, optax.sgd(0.5))
    assert_close(learner.step(learner.init(0j), None)[0].params, 1 + 2j)


def one_step(loss, optimizer=SGD, params=1.0, trainable=None, **given):
    learner = mg.Learner(loss, optimizer, trainable=trainable)
    return learner.step(learner.init(params, **given), None)


def square(params, batch, ctx):
    return params**2


def returning(model_state):
    return lambda params, batch, ctx: mg.Loss(params**2, model_state=model_state)


MEAN = {"mean": np.zeros(2)}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: one_step(lambda params, batch: params), r"\(params, batch\).*`ctx`"),
        (lambda: one_step(lambda p, b, ctx: (p, p)), r"a tuple.*Loss\(value, aux"),
        (lambda: one_step(lambda p, b, ctx: p * jnp.ones(3)), r"shape \(3,\).*scalar.*mean"),
        (lambda: one_step(lambda p, b, ctx: None), "NoneType.*scalar"),
        (lambda: one_step(lambda p, b, ctx: p > 0), "bool.*floating-point"),
        (lambda: one_step(square, optax.adam), r"`adam`, which was not called.*adam\(1e-3\)"),
        (lambda: one_step(square, 0.1), "float.*optax"),
        (lambda: mg.Learner(SGD, square), r"`loss`.*Learner\(loss, optimizer\)"),
        (lambda: one_step(square, params={"a": {"n": 3}}), "params/a/n is int.*trainable"),
        (lambda: one_step(square, params={"a": "x"}), "params/a is a str"),
        (lambda: one_step(square, params={"a": 1.0}, trainable={"b": True}), "not a prefix tree"),
        (lambda: one_step(square, trainable=lambda path: None), "`trainable` gives None.*bool"),
        (lambda: one_step(square, key=0), r"`key`.*jax.random.key\(seed\)"),
        (
            lambda: one_step(square, opt_state=optax.adam(1).init(1.0)),
            "`opt_state` does not belong",
        ),
        (lambda: mg.Learner(square, SGD).step(1.0, None), r"`State`.*learner.init"),
        (lambda: one_step(returning(MEAN)), "`model_state`, but none was given to `init`"),
        (
            lambda: one_step(lambda p, b, ctx: p * ctx.model_state["mean"]),
            "no `model_state` was given",
        ),
        (
            lambda: one_step(returning({"var": np.zeros(2)}), model_state=MEAN),
            "model_state/mean is missing, model_state/var is new",
        ),
        (
            lambda: one_step(returning({"mean": np.zeros(3)}), model_state=MEAN),
            r"shape of model_state/mean changes from float64\[2\] to float64\[3\]",
        ),
        (
            lambda: one_step(returning({"mean": np.zeros(2, np.float32)}), model_state=MEAN),
            r"dtype of model_state/mean changes from float64\[2\] to float32\[2\]",
        ),
    ],
)
def test_mistakes_are_explained(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
