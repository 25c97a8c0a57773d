"""bfloat16 in the loss or in the parameters, against the same run in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params

import metagrad as mg
from tests.support import assert_close, python_loop

pytestmark = pytest.mark.usefixtures("float32")

BF16, F32 = jnp.bfloat16, jnp.float32
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)).astype(F32), RNG.normal(size=(8, 2)).astype(F32)
START = {"w": RNG.normal(size=(3, 2)).astype(F32) / 2}
RATE = np.float32(0.125)

OPTIMIZERS = {
    "sgd": optax.sgd,
    "adam": optax.adam,
    "adamw, float32 momentum": lambda rate: optax.adamw(rate, mu_dtype=F32),
    "schedule": lambda rate: optax.sgd(mg.optim.exponential(rate, decay_rate=0.5)),
    "scale_by_rates": lambda rate: mg.optim.scale_by_rates({"w": rate}),
    "asgd": mg.optim.asgd,
    "lars": lambda rate: optax.lars(rate, trust_coefficient=0.5),
    "schedule_free_sgd": optax.contrib.schedule_free_sgd,
    "schedule_free_adamw": optax.contrib.schedule_free_adamw,
    "apply_if_finite": lambda rate: optax.apply_if_finite(
        optax.chain(optax.sgd(rate, momentum=0.5), optax.stateless(optax.tree.cast_like)), 2
    ),
    "MultiSteps": lambda rate: optax.MultiSteps(optax.sgd(rate), 2),
    "inject_hyperparams": lambda rate: optax.inject_hyperparams(optax.adam, hyperparam_dtype=F32)(
        rate
    ),
}


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def dtypes(tree):
    return jax.tree.map(lambda leaf: leaf.dtype, tree)


def run(optimizer, params, compute, steps=4, **mode):
    """The meta-gradients for the rate and the start, with the first and last states."""

    def loss(params, batch, ctx):
        prediction = jnp.tanh(X.astype(compute) @ params["w"].astype(compute))
        return ((prediction.astype(F32) - Y) ** 2).mean()

    def objective(rate, params):
        learner = mg.Learner(loss, optimizer(rate), **mode)
        first = learner.init(params)
        last, _ = mg.unroll(learner.step, first, mg.repeat(None, steps))
        return learner.evaluate(last, None).loss, (first, last)

    return jax.jit(jax.grad(objective, (0, 1), has_aux=True)), (RATE, params)


def assert_near(actual, expected):
    """bfloat16 has 8 bits, and its errors add up over the steps."""
    pairs = zip(jax.tree.leaves(cast(actual, F32)), jax.tree.leaves(expected), strict=True)
    for left, right in pairs:
        assert np.linalg.norm(left - right) < 0.05 * np.linalg.norm(right)


def product_dtypes(jaxpr):
    found = {eqn.outvars[0].aval.dtype for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general"}
    inner = [product_dtypes(sub) for eqn in jaxpr.eqns for sub in jaxprs_in_params(eqn.params)]
    return found.union(*inner)


@pytest.mark.parametrize("mode", [{}, {"first_order": True}, {"mixed_mode": True}])
def test_bfloat16_compute_keeps_float32_parameters(mode):
    (half, args), (full, _) = (run(optax.sgd, START, dtype, **mode) for dtype in (BF16, F32))
    grads, (_, last) = half(*args)
    assert product_dtypes(half.trace(*args).jaxpr.jaxpr) == {jnp.dtype(BF16)}
    assert set(jax.tree.leaves(dtypes((grads, last.params)))) == {jnp.dtype(F32)}
    assert_near(grads, full(*args)[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.costly
def test_bfloat16_parameters_keep_their_dtype_under_a_traced_float32_rate(name):
    half, args = run(OPTIMIZERS[name], cast(START, BF16), BF16)
    full, full_args = run(OPTIMIZERS[name], cast(args[1], F32), F32)
    (d_rate, d_start), (first, last) = half(*args)
    (expected_d_rate, _), (_, expected) = full(*full_args)

    assert dtypes(last) == dtypes(first)
    assert (last.params["w"].dtype, d_start["w"].dtype, d_rate.dtype) == (BF16, BF16, F32)
    assert np.isfinite(cast(d_start, F32)["w"]).all()
    assert_near((last.params, d_rate), (expected.params, expected_d_rate))


def test_apply_if_finite_without_the_cast_is_an_error_that_names_the_dtypes():
    half, args = run(lambda r: optax.apply_if_finite(optax.sgd(r), 2), cast(START, BF16), BF16)
    with pytest.raises(ValueError, match=r"float32\[3,2\].*bfloat16\[3,2\]"):
        half.trace(*args)


def test_injected_hyperparameters_in_bfloat16_give_nan_and_never_a_wrong_number():
    half, args = run(optax.inject_hyperparams(optax.adam), cast(START, BF16), BF16)
    (d_rate, _), (first, _) = half(*args)
    assert first.opt_state.hyperparams["b2"] == 1
    assert np.isnan(d_rate)


def test_a_tree_of_mixed_dtypes_equals_a_plain_loop():
    params = {"half": jnp.ones(2, BF16), "full": jnp.ones(2, F32)}

    def trajectories(rate):
        learner = mg.Learner(
            lambda p, _, ctx: (p["half"] * p["full"]).sum(), optax.sgd(rate, momentum=0.5)
        )
        start = learner.init(params)
        looped, _ = python_loop(learner.step, start, [None] * 3)
        return mg.unroll(learner.step, start, mg.repeat(None, 3))[0], looped

    unrolled, looped = jax.jit(trajectories)(RATE)
    assert dtypes(unrolled.params) == dtypes(looped.params) == dtypes(params)
    assert_close(cast(unrolled, F32), cast(looped, F32))


@pytest.mark.parametrize(("dtype", "expected"), [(BF16, 1.0), (F32, 1 - 100 / 1024)])
def test_small_updates_need_float32_parameters(dtype, expected):
    learner = mg.Learner(lambda p, _, ctx: p.astype(BF16), optax.sgd(1 / 1024))
    state, _ = mg.unroll(learner.step, learner.init(jnp.ones((), dtype)), mg.repeat(None, 100))
    assert state.params == expected


def test_a_bfloat16_flax_model_keeps_float32_parameters_and_statistics():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(not train, dtype=BF16)(nn.Dense(2, dtype=BF16)(x))

    net = mg.models.split(Net(), Net().init(jax.random.key(0), X, False))

    def loss(params, batch, ctx):
        output, model_state = net.apply(params, ctx, X)
        return mg.Loss(((output - Y) ** 2).mean(), model_state=model_state, aux=output)

    def objective(params):
        learner = mg.Learner(loss, optax.adam(0.01))
        state = learner.init(params, model_state=net.model_state)
        state, info = mg.unroll(learner.step, state, mg.repeat(None, 3))
        return learner.evaluate(state, None).loss, (state, info)

    grads, (state, info) = jax.eval_shape(jax.grad(objective, has_aux=True), net.params)
    assert info.aux.dtype == BF16
    assert set(jax.tree.leaves(dtypes((grads, state.params, state.model_state)))) == {np.dtype(F32)}
