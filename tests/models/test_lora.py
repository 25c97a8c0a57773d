import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metagrad as mg
from tests.support import assert_close, random_like

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(3, 4, 6))
F64 = {"param_dtype": jnp.float64}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.Embed(4, 6, **F64)(jnp.arange(4))[None]
        x = nn.MultiHeadAttention(2, **F64)(nn.Conv(6, (2,), **F64)(x))
        x = nn.RNN(nn.GRUCell(5, **F64))(nn.Conv(6, (2,), feature_group_count=2, **F64)(x))
        return nn.remat(nn.Dense)(2, **F64)(x)


def linen():
    model = Linen()
    net = mg.models.split(model, jax.jit(model.init)(KEY, X))
    return net, lambda variables: model.apply(variables, X)


def of_nnx():
    return mg.models.split(nnx.Linear(6, 3, rngs=nnx.Rngs(0), **F64)), lambda model: model(X)


def equinox():
    layers = [eqx.nn.Conv1d(4, 2, 2, key=KEY), eqx.nn.Lambda(jnp.ravel)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Linear(10, 3, key=KEY)])
    return mg.models.split(model), lambda model: jax.vmap(model)(X)


def output(net, params, x=X):
    return net.apply(params, mg.Context(0, None, None, False), x)[0]


@pytest.mark.parametrize("build", [linen, of_nnx, equinox])
@pytest.mark.costly
def test_it_starts_as_the_model_and_equals_the_merged_one(build):
    base, run = build()
    net = mg.models.lora(base, KEY, rank=2, scale=0.5)
    assert "Embed" not in str(jax.tree.structure(net.params))
    found, expected = (
        jax.jit(jax.value_and_grad(lambda params, fn=fn: jnp.sin(fn(params)).sum()))
        for fn in (lambda params: output(net, params), lambda params: run(net.merge(params)))
    )
    assert_close(found(net.params)[0], jnp.sin(jax.jit(output)(base, base.params)).sum())
    moved = random_like(net.params, 0, 0.3)
    assert_close(found(moved), expected(moved), 1e-6, 1e-9)


def test_the_adapter_is_the_scaled_product_on_the_targets_alone():
    base = mg.models.split(nnx.MultiHeadAttention(2, 6, rngs=nnx.Rngs(0), **F64))
    net = mg.models.lora(base, KEY, rank=99, targets=lambda path: path == "query/kernel", scale=3)
    params = random_like(net.params, 0)
    factors, merged = params["query"]["kernel"], net.merge(params)
    change = (merged.query.kernel[...] - base.params["query"]["kernel"]).reshape(6, 6)
    assert jax.tree.map(np.shape, params) == {"query": {"kernel": {"down": (6, 6), "up": (6, 6)}}}
    assert_close(change, 3 * factors["down"] @ factors["up"])
    assert_close(merged.key.kernel[...], base.params["key"]["kernel"])


def test_the_base_is_neither_copied_nor_compiled_in(float32, optimised):
    net = mg.models.lora(mg.models.split(nnx.Linear(1024, 1024, rngs=nnx.Rngs(0))), KEY, rank=1)
    size, tasks = 4 * 1024**2, np.ones((8, 1, 1024), np.float32)

    def learner_of(net):
        return mg.Learner(lambda p, x, ctx: jnp.sin(output(net, p, x)).sum(), optax.sgd(0.1))

    def meta_loss(params, net):
        def task_loss(x):
            learner = learner_of(net)
            return mg.unroll(learner.step, learner.init(params), mg.repeat(x, 10))[1].loss[-1]

        return mg.map_tasks(task_loss, tasks, chunk=8).mean()

    assert mg.plan(jax.grad(meta_loss), net.params, net).working_bytes < 2 * size
    learner = learner_of(net)
    (call,) = [
        equation
        for equation in jax.make_jaxpr(learner.step)(learner.init(net.params), tasks[0]).eqns
        if "jaxpr" in equation.params
    ]
    assert (1024, 1024) in [var.aval.shape for var in call.invars]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "`rank`"),
        ({"rank": 1, "targets": ["kernel"]}, "`targets`"),
        ({"rank": 1, "targets": lambda path: path == "bias"}, "paths such as: kernel"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.models.lora(of_nnx()[0], KEY, **options)
