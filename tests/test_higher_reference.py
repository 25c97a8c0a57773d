"""Meta-gradients recorded in float64 from higher 0.2.1 on PyTorch 2.13."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, finite_difference

RECORDED = json.loads((Path(__file__).parent / "reference" / "higher.json").read_text())
CASES = [(model, case) for model in RECORDED for case in RECORDED[model]["cases"]]
NETWORKS = {
    "mlp": lambda p, x: jnp.tanh(x @ p["w1"] + p["b1"][None]) @ p["w2"],
    "tied": lambda p, x: jnp.tanh(jnp.tanh(x @ p["w1"]) @ p["w1"]) @ p["w2"],
    "unused": lambda p, x: jnp.tanh(x @ p["w1"]) @ p["w2"],
}
OPTIMIZERS = {
    "SGD": optax.sgd,
    "Adam": optax.adam,
    "Adadelta": optax.adadelta,
    "Adagrad": optax.adagrad,
    "Adamax": optax.adamax,
    "ASGD": mg.optim.asgd,
    "RMSprop": lambda rate, alpha, eps: optax.rmsprop(rate, alpha, eps, eps_in_sqrt=False),
}


def arrays(tree):
    return {name: jnp.array(values) for name, values in tree.items()}


def test_all_cases_are_present():
    assert len(CASES) == 30


@pytest.mark.parametrize(("model", "case"), CASES)
@pytest.mark.parametrize(
    "tuning", [True, pytest.param(False, marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.costly
def test_agrees_with_higher(model, case, tuning):
    problem, recorded, net = RECORDED[model], RECORDED[model]["cases"][case], NETWORKS[model]
    data = arrays({name: problem[name] for name in ("x", "y", "weights", "outer_x", "outer_y")})
    settings = dict(recorded["settings"])
    rate, decay = settings.pop("lr"), settings.pop("weight_decay", 0.0)
    make = OPTIMIZERS[recorded["optimizer"].removeprefix("torch.optim.")]

    def loss(params, batch, ctx):
        x, y, weights = batch
        return (weights * ((net(params, x) - y) ** 2).sum(-1)).mean()

    def outer_loss(params, rate, weights):
        optimizer = optax.chain(optax.add_decayed_weights(decay), make(rate, **settings))
        learner = mg.Learner(loss, optimizer)
        feed = mg.each((data["x"], data["y"], weights))
        state, _ = mg.unroll(learner.step, learner.init(params), feed)
        return ((net(state.params, data["outer_x"]) - data["outer_y"]) ** 2).mean()

    params = arrays(problem["params"])
    run = jax.jit(jax.value_and_grad(outer_loss, (0, 1, 2)))
    value, (d_params, d_rate, d_weights) = run(params, rate, data["weights"])

    assert_close(value, recorded["outer_loss"], rtol=0, atol=1e-9)
    assert_close(d_params, arrays(recorded["d_params"]), rtol=0, atol=1e-9)
    assert_close(d_weights, jnp.array(recorded["d_weights"]), rtol=0, atol=1e-9)
    if recorded["d_lr"] is None:  # higher drops part of this derivative for ASGD
        slope = finite_difference(lambda rate: run(params, rate, data["weights"])[0], rate, 1.0)
        assert_close(d_rate, slope, rtol=1e-7)
    else:
        assert_close(d_rate, recorded["d_lr"], rtol=0, atol=1e-9)
