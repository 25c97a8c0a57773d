import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import metagrad as mg
from metagrad.forward import Online
from tests.support import assert_close, temp_bytes

rng = np.random.default_rng(0)
X = rng.normal(size=(12, 5, 3))
Y = X @ [1.0, -1.0, 0.5] + rng.normal(size=(12, 5))
META = {"rate": 0.05, "decay": np.array([0.1, 0.2, 0.3]), "start": 0.3}


def learner(meta):
    def loss(w, batch, ctx):
        x, y = batch
        noise = 0.1 * jax.random.normal(ctx.key)
        return ((x @ w + noise - y) ** 2).mean() + meta["decay"] @ w**2

    return mg.Learner(loss, optax.adam(meta["rate"]))


def reset(meta):
    return learner(meta).init(meta["start"] * jnp.ones(3), key=jax.random.key(0))


def segment(meta, state, feed):
    state, _ = mg.unroll(learner(meta).step, state, feed)
    return state, jnp.sin(state.params).sum()


@pytest.mark.costly
def test_jacfwd_equals_reverse_mode_in_memory_that_does_not_grow():
    def loss(steps):
        return lambda meta: segment(meta, reset(meta), mg.repeat((X[0], Y[0]), steps))[1]

    assert_close(jax.jit(jax.jacfwd(loss(7)))(META), jax.jit(jax.grad(loss(7)))(META))
    short, long = (temp_bytes(jax.jacfwd(loss(steps)), META) for steps in (100, 1_000_003))
    assert long < 3 * short < 100_000


@pytest.mark.costly
def test_held_still_each_segment_has_the_gradient_of_the_unroll_so_far():
    online = Online(reset, segment)
    batches = X.reshape(3, 4, 5, 3), Y.reshape(3, 4, 5)

    def call(run, batch):
        (value, run), grad = jax.value_and_grad(online, has_aux=True)(META, run, mg.each(batch))
        return run, (value, grad)

    def plain(meta):
        return lax.scan(lambda s, batch: segment(meta, s, mg.each(batch)), reset(meta), batches)[1]

    run, actual = jax.jit(lambda: lax.scan(call, online.init(META), batches))()
    assert_close(actual, jax.jit(lambda meta: (plain(meta), jax.jacrev(plain)(meta)))(META))
    assert run.inner.step == 12


def test_an_outer_learner_tunes_a_decay_during_one_run(float32):
    def advance(decay, w):
        inner = mg.Learner(lambda w, _, ctx: (w - 3) ** 2 + decay * w**2, optax.sgd(0.02))
        w = mg.unroll(inner.step, inner.init(w), mg.repeat(None, 2))[0].params
        return w, (w - 1) ** 2  # least where the minimum, 3 / (1 + decay), is 1

    online = Online(lambda decay: 0.0, advance)

    def loss(decay, batch, ctx):
        value, run = online(decay, ctx.model_state)
        return mg.Loss(value, model_state=run)

    outer = mg.Learner(loss, optax.sgd(0.1))
    start = outer.init(0.1, model_state=online.init(0.1))
    state, _ = mg.fit(outer.step, start, mg.repeat(None, 500), progress=False)
    assert state.params == pytest.approx(2.0, abs=1e-3)


POWERS = Online(lambda x: x, lambda x, s: (x * s, x * s))


def square(x):
    return POWERS(x, POWERS.init(x))[0]


def test_chained_calls_and_vmap_count_each_path_once():
    def cube(x):
        return POWERS(x, POWERS(x, POWERS.init(x))[1])[0]

    x = np.array([2.0, 3.0])
    assert_close(jax.jit(jax.grad(lambda x: jax.vmap(cube)(x).sum()))(x), 3 * x**2)
    assert_close(jax.jit(jax.vmap(jax.jacfwd(square)))(x), 2 * x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jax.hessian(square)(2.0), "first derivatives only"),
        (lambda: jax.hessian(lambda x: lax.map(square, x).sum())(np.ones(2)), "first derivatives"),
        (lambda: POWERS(2.0, None), "online.init"),
        (lambda: POWERS(np.ones(2), POWERS.init(2.0)), "1 entries, but this one has 2"),
        (lambda: POWERS(np.ones(2), POWERS.init(np.ones(2))), "`segment` gave.*scalar"),
        (lambda: Online(None, segment), "`reset` is a NoneType"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(mistake)
