"""Each feature of higher and TorchOpt, against a closed form or a plain NumPy loop.

tests/test_higher_reference.py compares with numbers recorded from higher itself.
"""

import re
from pathlib import Path

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, finite_difference, temp_bytes

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)), RNG.normal(size=8)
START, TARGET = RNG.normal(size=3), RNG.normal(size=3)
STEPS = 5


def loss(w, batch, ctx):
    x, y = batch
    return ((x @ w - y) ** 2).mean() / 2


def gradient(w):
    return X.T @ (X @ w - Y) / len(Y)


def outer_loss(w):
    return ((w - TARGET) ** 2).sum()


def train(optimizer, w=START, steps=STEPS, *, inner_loss=loss, opt_state=None, **options):
    learner = mg.Learner(inner_loss, optimizer)
    state = learner.init(w, opt_state=opt_state)
    return mg.unroll(learner.step, state, mg.repeat((X, Y), steps), **options)[0]


def descend(w, rates, change=lambda g: g):
    for rate in rates:
        w = w - rate * change(gradient(w))
    return w


def assert_matches(trained, reference, meta):
    """The weights agree, and so does every entry of the meta-gradient."""

    def objective(meta):
        w = trained(meta)
        return outer_loss(w), w

    grads, w = jax.jit(jax.grad(objective, has_aux=True))(meta)
    assert_close(w, reference(meta))
    flat, unflatten = jax.flatten_util.ravel_pytree(meta)
    slopes = [
        finite_difference(
            lambda v: outer_loss(reference(jax.tree.map(np.asarray, unflatten(v)))), flat, unit
        )
        for unit in np.eye(len(flat))
    ]
    assert_close(grads, unflatten(np.array(slopes)), rtol=1e-5, atol=1e-8)
    return grads


def test_innerloop_ctx_is_unroll():
    assert_matches(
        lambda w: train(optax.sgd(0.1), w).params, lambda w: descend(w, [0.1] * STEPS), START
    )


def test_diffopt_step_is_learner_step():
    def stepped(w):
        learner = mg.Learner(loss, optax.sgd(0.1))
        state = learner.init(w)
        for _ in range(3):
            state, _ = learner.step(state, (X, Y))
        return state.params

    assert_matches(stepped, lambda w: descend(w, [0.1] * 3), START)


@pytest.mark.parametrize(
    "optimizer",
    [
        mg.optim.scale_by_rates,
        lambda rates: optax.partition(
            {group: optax.sgd(rate) for group, rate in rates.items()},
            {"body": "body", "head": "head"},
        ),
    ],
)
def test_override_per_group(optimizer):
    def joined(params):
        return jnp.concatenate([params["body"], params["head"]])

    def trained(rates):
        groups = {"body": START[:2], "head": START[2:]}
        state = train(optimizer(rates), groups, inner_loss=lambda p, *rest: loss(joined(p), *rest))
        return joined(state.params)

    def reference(rates):
        return descend(START, [np.array([rates["body"], rates["body"], rates["head"]])] * STEPS)

    assert_matches(trained, reference, {"body": 0.1, "head": 0.3})


def test_override_per_step():
    assert_matches(
        lambda rates: train(optax.sgd(lambda step: rates[step])).params,
        lambda rates: descend(START, rates),
        np.linspace(0.3, 0.1, STEPS),
    )


def test_override_of_any_hyperparameter_per_step():
    def trained(momenta):
        return train(optax.inject_hyperparams(optax.sgd)(0.1, lambda step: momenta[step])).params

    def reference(momenta):
        w, velocity = START, 0
        for momentum in momenta:
            velocity = momentum * velocity + gradient(w)
            w = w - 0.1 * velocity
        return w

    assert_matches(trained, reference, np.linspace(0.5, 0.9, STEPS))


# The update rules that PyTorch documents. Each maps (w, gradient, its state, t from 1) to new w.


def average(state, name, value, decay):
    state[name] = decay * state.get(name, 0) + (1 - decay) * value
    return state[name]


def sgd(w, g, state, t, lr, momentum):
    state["velocity"] = momentum * state.get("velocity", 0) + g
    return w - lr * (g + momentum * state["velocity"])  # Nesterov


def adam(w, g, state, t, lr, b1, b2, eps):
    mean = average(state, "mean", g, b1) / (1 - b1**t)
    return w - lr * mean / (np.sqrt(average(state, "square", g**2, b2) / (1 - b2**t)) + eps)


def adamw(w, g, state, t, lr, decay, **settings):
    return adam(w * (1 - lr * decay), g, state, t, lr, **settings)


def adamax(w, g, state, t, lr, b1, b2, eps):
    state["peak"] = np.maximum(b2 * state.get("peak", 0), abs(g) + eps)
    return w - lr * average(state, "mean", g, b1) / (1 - b1**t) / state["peak"]


def adadelta(w, g, state, t, lr, rho, eps):
    move = g * np.sqrt((state.get("moves", 0) + eps) / (average(state, "square", g**2, rho) + eps))
    average(state, "moves", move**2, rho)
    return w - lr * move


def adagrad(w, g, state, t, lr, initial, lr_decay):
    state["sum"] = state.get("sum", initial) + g**2
    return w - lr / (1 + (t - 1) * lr_decay) * g / np.sqrt(state["sum"])


def asgd(w, g, state, t, lr, lambd, alpha):
    eta = lr / (1 + lambd * lr * (t - 1)) ** alpha
    return w * (1 - lambd * eta) - eta * g


def rmsprop(w, g, state, t, lr, alpha, eps, momentum):
    variance = average(state, "square", g**2, alpha) - average(state, "mean", g, alpha) ** 2
    state["velocity"] = momentum * state.get("velocity", 0) + g / (np.sqrt(variance) + eps)
    return w - lr * state["velocity"]


def rprop(w, g, state, t, lr, eta_minus, eta_plus, min_step_size, max_step_size):
    agreement = g * state.get("previous", 0)
    factor = np.select([agreement > 0, agreement < 0], [eta_plus, eta_minus], 1)
    state["size"] = np.clip(state.get("size", lr) * factor, min_step_size, max_step_size)
    state["previous"] = np.where(agreement < 0, 0, g)
    return w - state["size"] * np.sign(state["previous"])


ADAM = {"lr": 0.1, "b1": 0.8, "b2": 0.7, "eps": 0.01}
NINE = {
    sgd: (
        lambda lr, momentum: optax.sgd(lr, momentum, nesterov=True),
        {"lr": 0.1, "momentum": 0.8},
    ),
    adam: (lambda lr, **rest: optax.adam(lr, **rest), ADAM),
    adamw: (
        lambda lr, decay, **rest: optax.adamw(lr, weight_decay=decay, **rest),
        {**ADAM, "decay": 0.1},
    ),
    adamax: (lambda lr, **rest: optax.adamax(lr, **rest), {**ADAM, "b2": 0.99}),
    adadelta: (lambda lr, **rest: optax.adadelta(lr, **rest), {"lr": 0.5, "rho": 0.8, "eps": 0.01}),
    adagrad: (
        lambda lr, initial, lr_decay: optax.adagrad(
            lambda step: lr / (1 + step * lr_decay), initial, eps=0.0
        ),
        {"lr": 0.1, "initial": 0.2, "lr_decay": 0.1},
    ),
    asgd: (lambda lr, **rest: mg.optim.asgd(lr, **rest), {"lr": 0.1, "lambd": 0.3, "alpha": 0.7}),
    rmsprop: (
        lambda lr, alpha, eps, momentum: optax.rmsprop(
            lr, alpha, eps, eps_in_sqrt=False, centered=True, momentum=momentum
        ),
        {"lr": 0.02, "alpha": 0.8, "eps": 0.01, "momentum": 0.5},
    ),
    rprop: (
        lambda lr, **rest: mg.optim.rprop(lr, **rest),
        {"lr": 0.3, "eta_minus": 0.5, "eta_plus": 1.2, "min_step_size": 0.1, "max_step_size": 0.4},
    ),
}


def follow(rule, w, steps, state=None, first=1, **settings):
    state = {} if state is None else state
    for t in range(first, first + steps):
        w = rule(w, gradient(w), state, t, **settings)
    return w


@pytest.mark.parametrize("rule", NINE, ids=lambda rule: rule.__name__)
@pytest.mark.costly
def test_the_nine_optimizers_learn_every_hyperparameter(rule):
    make, settings = NINE[rule]

    def trained(meta):
        w, weight_decay, settings = meta
        optimizer = optax.chain(optax.add_decayed_weights(weight_decay), make(**settings))
        return train(optimizer, w, steps=9).params

    def reference(meta):
        w, weight_decay, settings = meta

        def decayed(w, g, *rest, **settings):
            return rule(w, g + weight_decay * w, *rest, **settings)

        return follow(decayed, w, 9, **settings)

    grads = assert_matches(trained, reference, (START, 0.05, settings))
    assert all(grads[2].values())


def test_grad_callback_is_a_link_in_the_chain():
    def trained(scale):
        callback = optax.stateless(lambda grads, params: jnp.tanh(scale * grads))
        return train(optax.chain(callback, optax.sgd(0.1))).params

    assert_matches(
        trained, lambda scale: descend(START, [0.1] * STEPS, lambda g: np.tanh(scale * g)), 0.7
    )


def test_untracked_training_takes_the_same_memory_at_any_length():
    def final(steps, **options):
        return lambda rate: outer_loss(train(optax.adam(rate), START, steps, **options).params)

    for untracked in (final, lambda steps: jax.value_and_grad(final(steps, truncate=0))):
        assert temp_bytes(untracked(100), 0.1) == temp_bytes(untracked(10_000), 0.1)
    value, slope = jax.jit(jax.value_and_grad(final(STEPS, truncate=0)))(0.1)
    defaults = {"lr": 0.1, "b1": 0.9, "b2": 0.999, "eps": 1e-8}
    assert_close((value, slope), (outer_loss(follow(adam, START, STEPS, **defaults)), 0.0))


def test_copy_initial_weights_is_stop_gradient():
    def objective(w, rate, copy):
        return outer_loss(train(optax.sgd(rate), copy(w)).params)

    shared, copied = (
        jax.jit(jax.grad(objective, (0, 1)), static_argnums=2)(START, 0.1, copy)
        for copy in (lambda w: w, jax.lax.stop_gradient)
    )
    assert shared[0].all()
    assert_close(copied, (np.zeros(3), shared[1]))


@pytest.mark.parametrize("time", [0, 3])
def test_parameters_at_a_time_are_an_output_of_the_step(time):
    def trained(w):
        learner = mg.Learner(loss, optax.sgd(0.1))

        def step(state, batch):
            return learner.step(state, batch)[0], state.params

        return mg.unroll(step, learner.init(w), mg.repeat((X, Y), STEPS))[1][time]

    assert_matches(trained, lambda w: descend(w, [0.1] * time), START)


def test_a_live_optimizer_is_continued_and_its_state_carried_back():
    make, settings = NINE[adam]
    live = make(**settings)

    def plain_steps(w, opt_state, count):
        for _ in range(count):
            updates, opt_state = jax.jit(live.update)(gradient(w), opt_state, w)
            w = w + updates
        return w, opt_state

    w, opt_state = plain_steps(START, live.init(START), 2)
    moments = {}
    follow(adam, START, 2, moments, **settings)
    assert_matches(
        lambda meta: train(make(**meta), w, 3, opt_state=opt_state).params,
        lambda meta: follow(adam, np.asarray(w), 3, dict(moments), first=3, **meta),
        settings,
    )
    state = train(live, w, 3, opt_state=opt_state)
    assert_close(
        plain_steps(state.params, state.opt_state, 2)[0], follow(adam, START, 7, **settings)
    )


def test_an_inner_schedule_is_learned():
    def trained(meta):
        schedule = mg.optim.exponential(meta["initial"], decay_rate=meta["gamma"])
        return train(optax.sgd(schedule)).params

    def reference(meta):
        return descend(START, meta["initial"] * meta["gamma"] ** np.arange(STEPS))

    assert_matches(trained, reference, {"initial": 0.3, "gamma": 0.7})


@pytest.mark.parametrize(
    ("clip", "clipped"),
    [
        (optax.clip_by_global_norm, lambda g, limit: g * min(1, limit / np.linalg.norm(g))),
        (optax.clip, lambda g, limit: np.clip(g, -limit, limit)),
    ],
)
def test_a_clipping_threshold_is_learned(clip, clipped):
    grads = assert_matches(
        lambda meta: train(optax.chain(clip(meta[1]), optax.sgd(0.3)), meta[0]).params,
        lambda meta: descend(meta[0], [0.3] * STEPS, lambda g: clipped(g, meta[1])),
        (START, 0.1),
    )
    assert grads[1] != 0


def test_four_micro_batches_give_the_full_batchs_meta_gradient():
    make, settings = NINE[adam]
    quarters = np.tile(X.reshape(4, 2, 3), (3, 1, 1)), np.tile(Y.reshape(4, 2), (3, 1))

    def accumulated(meta):
        optimizer = optax.MultiSteps(make(**meta[1]), 4, accumulator_dtype=jnp.float64)
        learner = mg.Learner(loss, optimizer)
        return mg.unroll(learner.step, learner.init(meta[0]), mg.each(quarters))[0].params

    meta = (START, settings)
    grads = assert_matches(accumulated, lambda meta: follow(adam, meta[0], 3, **meta[1]), meta)
    full = jax.jit(jax.grad(lambda meta: outer_loss(train(make(**meta[1]), meta[0], 3).params)))
    assert_close(grads, full(meta))


def test_the_metagrad_code_in_the_guides_tables_runs(float32):
    page = (Path(__file__).parents[1] / "docs" / "from-higher.md").read_text()
    setup = re.search(r"```python\n(import jax.*?)```", page, re.DOTALL)[1]
    cells = re.findall(r"^\|.*\| (`.*`) \|$", page, re.MULTILINE)
    settings = "lr b1 b2 eps wd momentum rho alpha lambd initial gamma limit down up low high"

    def run_all():
        names = dict.fromkeys(settings.split(), jnp.float32(0.5))
        exec(setup, names)
        names["learner"] = mg.Learner(names["loss"], optax.adam(0.1))
        names["state"] = names["learner"].init(names["params"])
        names["live"], names["rates"], names["t"] = names["state"].opt_state, jnp.ones(5), 2
        names["feed"] = mg.repeat(names["support"], 5)
        for cell in cells:
            scope = dict(names)
            exec(cell.replace("`", "").replace("<br>", "\n"), scope)
            if "opt" in scope:
                learner = mg.Learner(scope["loss"], scope["opt"])
                learner.step(learner.init(scope["params"]), scope["support"])

    assert len(cells) == 22
    jax.eval_shape(run_all)
