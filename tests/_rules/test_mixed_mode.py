import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, dot, finite_difference, random_like, temp_bytes


def make_meta():
    shapes = {"layers": (2, 3, 3), "frozen": (3,), "weights": (5,), "x": (3, 5, 3), "mean": (3,)}
    return random_like({name: jnp.zeros(shape) for name, shape in shapes.items()}, 0, 0.6)


def trained(meta, mixed_mode=True, first_order=False):
    """Closed-over floats, integers and keys, a frozen leaf, model state and a scanned model."""
    order = jnp.argsort(meta["weights"])

    def loss(params, x, ctx):
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x[order], params["layers"])
        x *= jax.random.bernoulli(ctx.key, 0.8, x.shape)
        mean = (ctx.model_state + x.mean(0)) / 2
        errors = ((x - mean[None]) @ params["frozen"] - 1) ** 2
        return mg.Loss(errors @ jnp.exp(meta["weights"]), model_state=mean, aux=errors.max())

    learner = mg.Learner(
        loss,
        optax.adam(0.05, eps=0.1),
        trainable=lambda path: path == "layers",
        mixed_mode=mixed_mode,
        first_order=first_order,
    )
    params = {name: meta[name] for name in ("layers", "frozen")}
    state = learner.init(params, model_state=meta["mean"], key=jax.random.key(1))
    state, info = mg.unroll(learner.step, state, mg.each(meta["x"]))
    return learner.evaluate(state, meta["x"][0]).loss + info.loss.sum() + info.aux.sum()


@pytest.mark.costly
def test_grad_and_jvp_match_finite_differences():
    meta = make_meta()
    grads, value = jax.jit(jax.grad(trained))(meta), jax.jit(lambda m: trained(m, False))
    tangent = jax.jit(lambda direction: jax.jvp(trained, (meta,), (direction,))[1])
    for name in meta:
        direction = jax.tree.map(jnp.zeros_like, meta) | {name: random_like(meta[name], 1)}
        expected = finite_difference(value, meta, direction)
        assert_close((dot(grads, direction), tangent(direction)), (expected, expected), rtol=1e-6)


def test_a_loss_may_use_a_named_axis():
    def run(w, mixed_mode):
        def loss(w, x, ctx):
            return jnp.sin(w * x - jax.lax.pmean(w * x, "tasks"))

        def task(x):
            learner = mg.Learner(loss, optax.sgd(0.1), mixed_mode=mixed_mode)
            return learner.step(learner.init(w * x), x)[0].params ** 2

        return jax.vmap(task, axis_name="tasks")(jnp.arange(3.0)).sum()

    assert_close(
        jax.grad(run)(0.7, True), finite_difference(lambda w: run(w, False), 0.7, 1.0), 1e-7
    )


def vmap_of_grad(fn, meta):
    return jax.vmap(lambda scale: jax.grad(fn)(meta | {"x": scale * meta["x"]}))(jnp.arange(1.0, 3))


def grad_of_vmap(fn, meta):
    def total(meta):
        return jax.vmap(lambda scale: fn(meta | {"x": scale * meta["x"]}))(
            jnp.arange(1.0, 3)
        ).prod()

    return jax.grad(total)(meta)


def forward_over_reverse(fn, meta):
    return jax.jvp(jax.grad(fn), (meta,), (random_like(meta, 1),))[1]


def reverse_over_reverse(fn, meta):
    return jax.grad(lambda meta: optax.tree.norm(jax.grad(fn)(meta)))(meta)


def first_order(fn, meta):
    return jax.grad(functools.partial(fn, first_order=True))(meta)


@pytest.mark.parametrize(
    "transform",
    [vmap_of_grad, grad_of_vmap, forward_over_reverse, reverse_over_reverse, first_order],
)
@pytest.mark.costly
def test_it_changes_no_derivative(transform):
    mixed, plain = (
        jax.jit(functools.partial(transform, functools.partial(trained, mixed_mode=flag)))(
            make_meta()
        )
        for flag in (True, False)
    )
    assert_close(mixed, plain, rtol=1e-9)


@pytest.mark.parametrize(
    "wrap", [jax.checkpoint, lambda block: block], ids=["checkpointed", "bare"]
)
def test_a_deep_scanned_model_needs_far_less_memory(wrap):
    def loss(layers, x, ctx):
        def block(x, w):
            return x + jnp.tanh(x @ w) @ w.T, None

        return jnp.square(jax.lax.scan(wrap(block), x, layers)[0]).mean()

    def memory(mixed_mode):
        def run(layers, x):
            learner = mg.Learner(loss, optax.sgd(0.1), mixed_mode=mixed_mode)
            state, _ = mg.unroll(learner.step, learner.init(layers), mg.repeat(x, 3))
            return state.params.sum()

        return temp_bytes(jax.grad(run), jnp.ones((24, 16, 64)), jnp.ones((1024, 16)))

    assert memory(True) < memory(False) / 3


@pytest.mark.costly
def test_products_are_stored_as_far_as_they_fit(monkeypatch):
    rng = np.random.default_rng(0)
    layers = rng.normal(size=(8, 256, 128)) / 16, rng.normal(size=(8, 128, 256)) / 16
    x = rng.normal(size=(64, 256))

    def loss(params, x, ctx):
        def layer(x, weights):
            return jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]), None

        return jnp.square(jax.lax.scan(layer, x, params)[0]).mean()

    def slope_and_products(room):
        def after_a_step(x):
            # A loss with another number in it is not found among earlier compilations.
            learner = mg.Learner(lambda *args: loss(*args) + room, optax.sgd(1.0))
            return learner.step(learner.init(layers), x)[0].params[0].sum()

        monkeypatch.setattr("metagrad._rules.mixed_mode._MOST_PRODUCT_BYTES", room)
        monkeypatch.setattr("metagrad._core.learner.gradients._MIXED_MODE_BYTES", 0)
        lowered = jax.jit(jax.grad(after_a_step)).lower(x)
        return lowered.compile()(x), lowered.as_text().count("dot_general")

    (first, none), (second, some), (third, every) = map(slope_and_products, (0, 2**21, 2**30))
    assert none > some > every
    assert_close(second, first)
    assert_close(third, first)


def test_a_small_loop_stores_less_by_default_and_keeps_its_slope():
    def loss(w, xs, ctx):
        def cell(h, x):
            gate = jax.nn.sigmoid(h @ w + x)
            return gate * h + (1 - gate) * jnp.tanh(x * h + 1), None

        return jax.lax.scan(cell, xs[0], xs)[0].var()

    def run(w, mixed_mode="auto"):
        learner = mg.Learner(loss, optax.sgd(0.5), mixed_mode=mixed_mode)
        return mg.unroll(learner.step, learner.init(w), mg.repeat(xs, 2))[1].loss[-1]

    w, xs = random_like((jnp.zeros((8, 8)), jnp.zeros((40, 4, 8))), 0)
    lean, plain = jax.grad(run), jax.grad(lambda w: run(w, False))
    assert "mixed mode" not in str(mg.plan(lean, w))
    assert temp_bytes(lean, w) < temp_bytes(plain, w)
    assert_close(dot(jax.jit(lean)(w), w), finite_difference(jax.jit(run), w, w), 1e-6)


@pytest.mark.parametrize("rows", [4, 2048], ids=["small", "large enough to mix modes"])
def test_a_loop_over_complex_numbers(rows):
    def loss(w, x, ctx):
        def layer(h, _):
            return jnp.tanh(h @ w) + jax.lax.complex(h.imag, h.real) / 4, None

        return jnp.square(jnp.abs(jax.lax.scan(layer, x + 0.5j * x, length=4)[0])).mean()

    def run(w):
        learner = mg.Learner(loss, optax.sgd(0.5))
        return mg.unroll(learner.step, learner.init(w), mg.repeat(x, 2))[1].loss[-1]

    w, x = random_like((jnp.zeros((32, 32)), jnp.zeros((rows, 32))), 0, 0.1)
    assert ("mixed mode" in str(mg.plan(jax.grad(run), w))) == (rows > 4)
    assert_close(dot(jax.jit(jax.grad(run))(w), w), finite_difference(jax.jit(run), w, w), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "entries"),
    [
        (jnp.float8_e4m3fn, [0.01, 0.04]),
        (jnp.float8_e4m3fn, [448, -300]),
        (jnp.float4_e2m1fn, [0.5, 6]),
    ],
)
def test_a_loop_keeps_the_whole_range_of_a_small_float(dtype, entries):
    table = jnp.array([entries, entries[::-1]], dtype)

    def loss(w, x, ctx):
        def layer(h, i):
            return jnp.tanh(h * w * table[i].astype(w.dtype) / max(entries)), None

        return jnp.square(jax.lax.scan(layer, x, jnp.arange(2))[0]).sum()

    def run(w):
        learner = mg.Learner(loss, optax.sgd(0.1))
        return learner.step(learner.init(w), x)[0].params.sum()

    w, x = jnp.array([0.9, 1.3]), jnp.array([0.5, 0.8])
    expected = jax.value_and_grad(lambda w: (w - 0.1 * jax.grad(loss)(w, x, None)).sum())
    assert_close(jax.jit(jax.value_and_grad(run))(w), jax.jit(expected)(w))
