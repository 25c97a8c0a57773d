"""Every optax optimizer inside a Learner: optax's own values, and a finite, right derivative."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from optax import contrib

import metagrad as mg
from tests.support import assert_close, dot, finite_difference, random_like

STEPS = 7  # radam starts to use its second moment at the sixth


def scaled(optimizer):
    """For an optimizer that takes no rate of its own."""
    return lambda rate: optax.chain(optimizer, optax.scale(20 * rate))


def adam_after(transformation):
    return lambda rate: optax.chain(transformation, optax.adam(rate))


ALIAS_NAMES = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage
lamb lars lion nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop
rprop sgd sign_sgd signum yogi""".split()  # noqa: SIM905
CONTRIB_NAMES = """acprop ademamix adopt dadapt_adamw dog dowg madgrad momo momo_adam muon prodigy
schedule_free_adamw schedule_free_sgd simplified_ademamix""".split()  # noqa: SIM905

OPTIMIZERS = {
    **{name: getattr(optax, name) for name in ALIAS_NAMES},
    **{name: getattr(contrib, name) for name in CONTRIB_NAMES},
    "lbfgs": lambda rate: optax.lbfgs(rate, memory_size=2, linesearch=None),
    "noisy_sgd": lambda rate: optax.noisy_sgd(rate, key=0),
    "optimistic_adam": lambda rate: optax.optimistic_adam(rate),
    "polyak_sgd": lambda rate: optax.polyak_sgd(scaling=rate, max_learning_rate=1e3),
    "sm3": optax.sm3,
    "factored adafactor": lambda rate: optax.adafactor(rate, min_dim_size_to_factor=2),
    "centered rmsprop": lambda rate: optax.rmsprop(rate, centered=True, momentum=0.5),
    "rmsprop, eps outside": lambda rate: optax.rmsprop(rate, eps_in_sqrt=False),
    "cocob": scaled(contrib.cocob()),
    "mechanize": lambda rate: contrib.mechanize(optax.adam(rate), s_init=0.1),
    "sam": lambda rate: contrib.sam(
        optax.adam(rate), optax.chain(contrib.normalize(), optax.sgd(0.01))
    ),
    "reduce_on_plateau": lambda rate: optax.chain(optax.adam(rate), contrib.reduce_on_plateau()),
    "clip": adam_after(optax.clip(0.1)),
    "clip_by_global_norm": adam_after(optax.clip_by_global_norm(0.1)),
    "clip_by_block_rms": adam_after(optax.clip_by_block_rms(0.1)),
    "adaptive_grad_clip": adam_after(optax.adaptive_grad_clip(0.1)),
    "MultiSteps": lambda rate: optax.MultiSteps(optax.adam(rate), 2, accumulator_dtype=float),
    "apply_if_finite": lambda rate: optax.apply_if_finite(optax.adam(rate), 3),
    "inject_hyperparams": lambda rate: optax.inject_hyperparams(optax.adamw)(rate, b2=1 - rate),
    "partition": lambda rate: optax.partition(
        {"fast": optax.adam(rate), "slow": optax.rmsprop(rate / 10)},
        {"hidden": "fast", "bias": "slow", "out": "slow", "unused": "fast"},
    ),
    "masked": lambda rate: optax.masked(
        optax.adam(rate), {"hidden": True, "bias": True, "out": False, "unused": True}
    ),
    "flatten": lambda rate: optax.flatten(optax.adam(rate)),
    "ema": lambda rate: optax.chain(optax.adam(rate), optax.ema(0.5)),
    "metagrad asgd": mg.optim.asgd,
    "metagrad rprop": mg.optim.rprop,
}
# These scale a leaf's step by its norm, so they jump or bend where the bias is exactly zero.
KINKED_AT_A_ZERO_LEAF = {"lamb", "lars", "fromage"}


def problem():
    params = random_like(
        {"hidden": jnp.zeros((3, 4)), "out": jnp.zeros((4, 2)), "unused": jnp.zeros(2)}, 0, 0.7
    )
    params["bias"] = jnp.zeros(4)
    # The inputs are positive, so this makes unit 0 dead and keeps the others alive.
    params["hidden"] = (0.3 + jnp.abs(params["hidden"])).at[:, 0].multiply(-5)
    x, y = random_like((jnp.zeros((STEPS, 5, 3)), jnp.zeros((STEPS, 5, 2))), 1)
    return params, (jnp.abs(x), y)


def loss(params, batch, ctx=None):
    x, y = batch
    return (
        (jax.nn.relu(x @ params["hidden"] + params["bias"][None]) @ params["out"] - y) ** 2
    ).mean()


def outer_loss(params, batches):
    return loss(params, jax.tree.map(lambda a: a[0], batches)) + jnp.sin(params["unused"]).sum()


def with_metagrad(make, params, rate, batches):
    learner = mg.Learner(loss, make(rate))
    state, _ = mg.unroll(learner.step, learner.init(params), mg.each(batches))
    return outer_loss(state.params, batches), state.params


def with_plain_optax(make, params, rate, batches):
    optimizer = make(rate)
    accepted = inspect.signature(optimizer.update).parameters
    takes_value = "value" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values())

    def step(carry, batch):
        params, opt_state = carry
        value, grads = jax.value_and_grad(loss)(params, batch)
        extra = {"value": value} if takes_value else {}
        updates, opt_state = optimizer.update(grads, opt_state, params, **extra)
        return (optax.apply_updates(params, updates), opt_state), None

    # A few optimizers widen their state in the first update, which a scan would refuse.
    carry = params, optimizer.init(params)
    widened = jax.eval_shape(step, carry, jax.tree.map(lambda a: a[0], batches))[0]
    carry = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), carry, widened)
    (params, _), _ = lax.scan(step, carry, batches)
    return outer_loss(params, batches), params


def test_the_table_holds_every_alias():
    aliases = {
        name
        for name, member in inspect.getmembers(optax, inspect.isfunction)
        if inspect.getmodule(member) is inspect.getmodule(optax.adam)
    }
    assert len(aliases) > 25
    assert aliases <= set(OPTIMIZERS)


def test_the_problem_defeats_stock_adam():
    params, batches = problem()
    grads = jax.jit(jax.grad(lambda p: with_plain_optax(optax.adam, p, 0.01, batches)[0]))(params)
    assert np.isnan(grads["hidden"]).any()


@pytest.mark.filterwarnings("ignore:.*optimistic_adam.*:DeprecationWarning")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.costly
def test_contract(name):
    jax.config.update("jax_numpy_rank_promotion", "allow")  # optax broadcasts
    make, (params, batches), rate = OPTIMIZERS[name], problem(), jnp.array(0.01, float)
    if name == "lbfgs":  # on changing batches it is chaotic, and finite differences fail
        batches = jax.tree.map(lambda a: jnp.broadcast_to(a[0], a.shape), batches)
    plain = jax.jit(lambda meta: with_plain_optax(make, *meta, batches))
    ours = jax.value_and_grad(lambda meta: with_metagrad(make, *meta, batches), has_aux=True)

    values, grads = jax.jit(ours)((params, rate))

    assert_close(values, plain((params, rate)), rtol=1e-12)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    for seed in range(2):
        direction = random_like(params, seed + 2), seed * rate
        if name in KINKED_AT_A_ZERO_LEAF:
            direction[0]["bias"] = jnp.zeros(4)
        slope = finite_difference(lambda meta: plain(meta)[0], (params, rate), direction)
        assert_close(dot(grads, direction), slope, rtol=1e-6, atol=1e-8)


@pytest.mark.costly
def test_a_line_search_works_forwards_and_says_why_not_in_reverse():
    params, batches = problem()

    def run(scale):
        start = jax.tree.map(lambda leaf: scale * leaf, params)
        learner = mg.Learner(loss, optax.lbfgs(memory_size=2))
        batch = jax.tree.map(lambda a: a[0], batches)
        return learner.evaluate(
            mg.unroll(learner.step, learner.init(start), mg.repeat(batch, 2))[0], batch
        ).loss

    jax.config.update("jax_numpy_rank_promotion", "allow")
    value_and_slope = jax.jit(lambda scale: jax.jvp(run, (scale,), (1.0,)))
    slope = finite_difference(lambda scale: value_and_slope(scale)[0], 1.0, 1.0)
    assert_close(value_and_slope(1.0)[1], slope, rtol=1e-5)
    with pytest.raises(ValueError, match=r"while_loop.*line search.*linesearch=None"):
        jax.make_jaxpr(jax.grad(run))(1.0)


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (lambda: optax.lookahead(optax.sgd(0.1), 2, 0.5), "pair of parameter trees"),
        (lambda: contrib.dpsgd(0.1, 1.0, 0.1, 0), "per-example"),
        (lambda: contrib.sophia(0.1), "obj_fn"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_optimizer_that_needs_more_than_a_gradient_says_so(optimizer, reason):
    params, batches = problem()
    with pytest.raises(ValueError, match=reason):
        jax.make_jaxpr(lambda: with_metagrad(lambda _: optimizer(), params, 0.1, batches))()
