import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad.models import split
from tests.models.zoo import context
from tests.support import assert_close

KEY = jax.random.key(0)
ROWS = np.array([[1.0], [3.0]])


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x, use_running_average):
        init = nn.with_partitioning(nn.initializers.ones, (None, "model"))
        x = nn.Dense(1, kernel_init=init, name="dense")(x)
        self.sow("losses", "size", (x**2).mean())
        return nn.BatchNorm(momentum=0.5, name="norm")(x, use_running_average)


def test_frozen_boxed_sown_and_half_precision_variables_survive_a_loop():
    variables = Sowing().init(KEY, ROWS, True)
    half = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), variables["batch_stats"])
    net = split(Sowing(), flax.core.freeze({**variables, "batch_stats": half}))

    def with_sown(module, x, train):
        return module(x, not train), module.variables["losses"]["size"]

    def loss(params, x, ctx):
        (_, (size,)), model_state = net.apply(params, ctx, x, method=with_sown)
        return mg.Loss(size, model_state=model_state)

    learner = mg.Learner(loss, optax.sgd(0.0))
    start = learner.init(net.params, model_state=net.model_state)
    state, info = mg.unroll(learner.step, start, mg.repeat(ROWS, 2))

    assert info.loss.tolist() == [5, 5]
    assert net.params["dense"]["kernel"].shape == (1, 1)
    merged = net.merge(state.params, state.model_state)
    assert merged["params"]["dense"]["kernel"].names == (None, "model")
    mean = merged["batch_stats"]["norm"]["mean"]
    assert (mean.dtype, mean.tolist()) == (jnp.bfloat16, [1.5])


def test_a_given_mode_wins_over_the_context():
    net = split(Sowing(), Sowing().init(KEY, ROWS, True))
    ctx = context(net, training=True)
    for args, kwargs in [((True,), {}), ((), {"use_running_average": True})]:
        assert_close(net.apply(net.params, ctx, ROWS, *args, **kwargs)[1], net.model_state)


def test_transductive_reaches_a_jitted_layer_and_leaves_the_module_alone():
    module = nn.jit(nn.BatchNorm)(use_running_average=True, epsilon=0.0)
    variables = module.init(KEY, ROWS)
    for transductive, expected in [(False, ROWS), (True, ROWS - 2), (False, ROWS)]:
        net = split(module, variables, transductive=transductive)
        assert_close(net.apply(net.params, context(net, training=False), ROWS)[0], expected)


def test_a_mode_that_is_a_field_follows_the_context():
    module = nn.Dropout(1.0, deterministic=True)
    net = split(module, {})
    for training, expected in [(True, 0 * ROWS), (False, ROWS)]:
        assert_close(net.apply({}, context(net, training=training), ROWS)[0], expected)


def test_another_random_stream_is_passed_by_name():
    class Noise(nn.Module):
        def __call__(self):
            return jax.random.normal(self.make_rng("noise"))

    net = split(Noise(), {})
    ctx = context(net, training=True, key=KEY)
    with pytest.raises(ValueError, match=r'rngs=\{"noise"'):
        net.apply(net.params, ctx)
    expected = Noise().apply({}, rngs={"noise": KEY})
    assert net.apply(net.params, ctx, rngs={"noise": KEY}) == (expected, None)


@pytest.mark.parametrize("variables", [None, {"kernel": ROWS}, {"Dense_0": {"kernel": ROWS}}])
def test_needs_all_the_variables(variables):
    with pytest.raises(TypeError, match=r"module.init\(key, x\)"):
        split(nn.Dense(1), variables)
