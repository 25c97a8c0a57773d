import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import metagrad as mg
from metagrad import es
from tests.support import assert_close, temp_bytes

KEY = jax.random.key(0)


def assert_unbiased(samples, expected, precision=0.05):
    """The mean of the rows is within 4 standard errors of `expected`, and those are small."""
    error = np.std(samples, axis=0) / np.sqrt(len(samples))
    assert np.all(np.abs(np.mean(samples, axis=0) - expected) < 4 * error)
    assert np.all(error < precision * np.abs(expected))


def test_value_gradient_and_hessian_are_those_of_the_smoothed_objective():
    smoothed = es.antithetic(lambda x, key: jnp.sin(x).sum(), pairs=200, sigma=0.8)
    x, fade = np.array([0.5, -1.0]), np.exp(-(0.8**2) / 2)

    def orders(key):
        return *jax.value_and_grad(smoothed)(x, key), jnp.diag(jax.hessian(smoothed)(x, key))

    value, grad, curvature = jax.jit(jax.vmap(orders))(jax.random.split(KEY, 200))
    assert_unbiased(value, fade * np.sin(x).sum())
    assert_unbiased(grad, fade * np.cos(x))
    assert_unbiased(curvature, -fade * np.sin(x))


def test_a_pair_shares_its_key_and_different_pairs_do_not():
    noise = es.antithetic(lambda x, key: jax.random.normal(key), pairs=10_000, sigma=0.1)
    value, grad = jax.jit(jax.value_and_grad(noise))(1.0, KEY)
    assert grad == 0
    assert 0 < abs(value) < 0.04


def test_leaves_get_independent_noise_and_integers_none():
    def fn(meta, key):
        return meta["a"] * meta["n"] + 0 * meta["b"]

    smoothed = es.antithetic(fn, pairs=20_000, sigma=0.1)
    grad = jax.jit(jax.grad(smoothed, allow_int=True))({"a": 1.0, "b": 1.0, "n": 3}, KEY)
    assert_close((grad["a"], grad["b"]), (3.0, 0.0), atol=0.1)


@pytest.mark.costly
def test_chunks_bound_the_memory_and_keep_the_answer():
    def grad(pairs, chunk):
        smoothed = es.antithetic(lambda x, _: jnp.sin(x).sum(), pairs=pairs, sigma=0.1, chunk=chunk)
        return jax.jit(jax.grad(smoothed))

    x = np.linspace(0, 1, 5000)
    assert_close(grad(7, 3)(x, KEY), grad(7, 14)(x, KEY), 1e-9, 1e-9)
    assert temp_bytes(grad(1000, 4), x, KEY) < 50 * x.nbytes
    assert temp_bytes(grad(1024, "auto"), jax.ShapeDtypeStruct((10**6,), float), KEY) < 1e9


def test_an_outer_learner_climbs_accuracy_which_has_no_derivative(float32):
    x = np.random.default_rng(0).normal(size=(200, 3))
    labels = x @ [1.0, -2.0, 0.5] > 0

    def errors(w, key=None):
        on_host = jax.pure_callback(  # differentiating this would raise
            lambda w: w, w, w, vmap_method="expand_dims"
        )
        return ((x @ on_host > 0) != labels).sum()

    def loss(w, batch, ctx):
        sigma = 0.3 / (1 + ctx.step / 50)
        return es.antithetic(errors, pairs=16, sigma=sigma)(w, ctx.key)

    outer, start = mg.Learner(loss, optax.adam(0.05)), jnp.array([-1.0, 1.0, 0.0])
    state, _ = mg.fit(outer.step, outer.init(start, key=KEY), mg.repeat(None, 150), progress=False)
    assert errors(start) > 150
    assert errors(state.params) <= 6


# A linear system with a quadratic loss, whose gradient smoothing leaves as it is.


def reset(meta, key):
    return {"x": 2 * meta[0] + 0.1 * jax.random.normal(key), "steps": 0, "key": KEY}


def segment(meta, inner, key):
    x = 0.9 * inner["x"] + meta[1] + 0.1 * jax.random.normal(key)
    return inner | {"x": x, "steps": inner["steps"] + 1}, x**2


def mean_episode_loss(meta):
    x, total = 2 * meta[0], 0.0
    for _ in range(4):
        x = 0.9 * x + meta[1]
        total += x**2
    return total


META = np.array([0.7, 0.4])


def estimates(pes, calls, key):
    def call(particles, key):
        grad, particles = jax.grad(pes, has_aux=True)(META, particles, key)
        return particles, (grad, particles.inner["steps"])

    first, *_ = keys = jax.random.split(key, calls + 1)
    return lax.scan(call, pes.init(META, first), keys[1:])[1]


@pytest.mark.parametrize("stagger", [False, True])
@pytest.mark.costly
def test_pes_summed_over_an_episode_is_unbiased(stagger):
    pes = es.Persistent(reset, segment, segments=4, pairs=160, sigma=0.2, stagger=stagger)
    grads, steps = jax.jit(jax.vmap(lambda key: estimates(pes, 8, key)))(jax.random.split(KEY, 500))
    expected = jax.jit(jax.grad(mean_episode_loss))(META)
    grads, steps = np.asarray(grads), np.asarray(steps[0])
    assert_unbiased(grads[:, :4].sum(1), expected, 0.01)
    assert_unbiased(grads[:, 4:].sum(1), expected, 0.01)
    if stagger:  # every call, the first too, stands for the whole episode
        assert_unbiased(4 * grads[:, 0], expected, 0.02)
        assert all(np.bincount(row).tolist() == [0, 80, 80, 80, 80] for row in steps)
    else:
        assert [set(row) for row in steps] == [{1}, {2}, {3}, {4}] * 2


@pytest.mark.costly
def test_pes_chunks_keep_the_answer():
    def run(chunk):
        pes = es.Persistent(reset, segment, segments=2, pairs=5, sigma=0.2, chunk=chunk)
        return jax.jit(lambda key: estimates(pes, 3, key))(KEY)

    assert_close(run(3), run(10))


def test_a_reset_revives_particles_that_diverged():
    pes = es.Persistent(lambda x, _: x, lambda x, s, _: (s, s), segments=1, pairs=2, sigma=0.1)

    @jax.jit
    def after_nan(key):
        particles = jax.tree.map(
            lambda x: x * jnp.nan if x.dtype == float else x, pes.init(3.0, key)
        )
        return jax.value_and_grad(pes, has_aux=True)(3.0, particles, key)

    (value, _), grad = after_nan(KEY)
    assert value == pytest.approx(3.0)
    assert 0 < grad < np.inf


@pytest.mark.costly
def test_influence_balancing_defeats_truncation_but_not_pes(optimised):
    """The problem of Vicol et al. 2021: the early effect of theta opposes its lasting one."""
    signs = np.where(np.arange(23) < 10, 1.0, -1.0)

    def ten_steps(theta, s, key):
        def step(s, _):
            s = (s + jnp.append(s[1:], 0)) / 2 + theta * signs
            return s, (s[0] - 1) ** 2 / 2

        s, losses = mg.unroll(step, s, mg.repeat(None, 10))
        return s, losses.mean()

    def train(estimate, carried, steps):
        def loss(theta, batch, ctx):
            value, carried = estimate(theta, ctx.model_state, ctx.key)
            return mg.Loss(value, model_state=carried)

        outer = mg.Learner(loss, optax.adam(optax.cosine_decay_schedule(5e-3, steps)))
        start = outer.init(0.5, model_state=carried, key=KEY)
        return mg.fit(outer.step, start, mg.repeat(None, steps), progress=False)[0].params

    # s[0] settles at 2 * theta * sum(signs) = -6 * theta, and the loss wants it to be 1.
    pes = es.Persistent(
        lambda theta, key: jnp.ones(23), ten_steps, segments=1000, pairs=512, sigma=0.001
    )
    assert train(pes, pes.init(0.5, KEY), 1000) == pytest.approx(-1 / 6, abs=0.003)
    assert train(lambda *args: ten_steps(*args)[::-1], jnp.ones(23), 1000) > 1


def persistent(reset=reset, segment=segment, **changes):
    return es.Persistent(reset, segment, **({"segments": 2, "pairs": 2, "sigma": 0.1} | changes))


def call(pes, meta=META):
    return pes(meta, persistent().init(META, KEY), KEY)


def smooth(fn=lambda x, key: x.sum(), meta=META, key=KEY, pairs=2, sigma=0.1):
    return es.antithetic(fn, pairs=pairs, sigma=sigma)(meta, key)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: smooth(pairs=0), "`pairs` is 0"),
        (lambda: smooth(sigma=0.0), "`sigma` is 0.0.*positive"),
        (lambda: smooth(sigma=np.nan), "`sigma` is nan"),
        (lambda: smooth(sigma=np.ones(2)), "`sigma`.*one number"),
        (lambda: smooth(lambda x, key: x), r"`fn` gave float64\[2\].*scalar"),
        (lambda: smooth(key=None), "give `init` a `key`"),
        (lambda: smooth(meta=3), "no floating-point"),
        (lambda: persistent(pairs=0), "`pairs` is 0"),
        (lambda: persistent(segments=0), "`segments` is 0"),
        (lambda: persistent(sigma=-1.0), "`sigma` is -1.0"),
        (lambda: persistent()(META, None, KEY), "pes.init"),
        (lambda: call(persistent(pairs=3)), "number of `pairs`"),
        (lambda: call(persistent(), np.ones(3)), "another `meta`"),
        (lambda: call(persistent(segment=lambda m, s, k: s)), "must return a pair"),
        (lambda: call(persistent(segment=lambda m, s, k: (s, m))), "`segment` gave.*scalar"),
        (lambda: call(persistent(segment=lambda m, s, k: (s | {"x": m}, 0))), "shape of inner/x"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(mistake)


def test_an_infinite_metric_stays_infinite_and_spoils_nothing():
    def estimate(metric):
        def segment(rate, x, key):
            return x - rate * x, mg.Loss((x - rate * x) ** 2, aux=metric * x)

        pes = mg.es.Persistent(lambda rate, key: 1.0, segment, segments=2, pairs=4, sigma=0.01)
        particles = pes.init(0.5, jax.random.key(0))

        def loss(rate):
            result = pes(rate, particles, jax.random.key(1))[0]
            return result.value, result.aux

        return jax.jit(jax.grad(loss, has_aux=True))(0.5)

    (slope, metric), (expected, _) = estimate(jnp.inf), estimate(1.0)
    assert metric == jnp.inf
    assert slope == expected != 0
