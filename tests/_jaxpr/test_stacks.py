"""Like leaves are updated together, with the results and derivatives of leaf-by-leaf code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._jaxpr.equations import walk
from metagrad._jaxpr.program import trace
from metagrad._jaxpr.stacks import Packing, dense, on_rows
from tests.support import assert_close, finite_difference

pytestmark = pytest.mark.costly


def model(layers):
    like = {"layers": [{"w": np.zeros((2, 2)), "b": np.zeros(2)}] * layers, "head": np.zeros(2)}
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(size=x.shape) / 2, like)


def loss(params, x, ctx=None):
    layers = jax.tree.map(lambda *rows: jnp.stack(rows), *params["layers"])
    x, _ = jax.lax.scan(lambda x, p: (x + jnp.tanh(x @ p["w"] + p["b"]) / 4, None), x, layers)
    return (x @ params["head"] - 1) ** 2


def test_which_leaves_share_a_stack():
    tree = {f"h{n}": [np.zeros(2), np.zeros(2), np.zeros(n % 2)] for n in range(11)}
    packing = Packing.of(tree)
    assert sorted(map(len, packing.groups)) == [5, 6, 11, 11]
    numbered = {name: [np.full(x.shape, int(name[1:])) for x in row] for name, row in tree.items()}
    assert [0, *range(1, 11)] in [x[:, 0].tolist() for x in packing.pack(numbered) if x.size]
    assert_close(packing.unpack(packing.pack(numbered)), numbered)
    assert not Packing.of(model(8))


OPERATIONS = [
    lambda x, other, n: x * other,
    lambda x, other, n: jnp.where(x > 0, x, jnp.sin(other)),
    lambda x, other, n: x / (1 + jnp.square(other).sum()),
    lambda x, other, n: x * (1 + n),
    lambda x, other, n: jnp.cumsum(x),
    lambda x, other, n: jnp.stack([x, other]).mean(0),
    lambda x, other, n: jnp.unstack(jnp.stack([other, x]))[n % 2],
    lambda x, other, n: jax.nn.softplus(x) + jnp.ones(3),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_the_same_on_rows(seed):
    def program(leaves):
        rng = np.random.default_rng(seed)
        for _ in range(6):
            operation, shift, stride = rng.choice(OPERATIONS), rng.integers(2), rng.integers(1, 3)
            leaves = [
                x if n % stride else operation(x, leaves[n - shift], n)
                for n, x in enumerate(leaves)
            ]
        return leaves[::-1]

    leaves = list(np.random.default_rng(seed).normal(size=(9, 3)))
    packing, traced = Packing.of(leaves, 0), trace(program, leaves)
    found = jax.jit(lambda packed: dense(on_rows(traced, packing.rows(packed))))
    assert_close(found(packing.pack(leaves)), jax.jit(program)(leaves))


def is_early(params):
    return jax.tree.map_with_path(lambda path, _: len(path) > 1 and path[1].idx < 6, params)


OPTIMIZERS = {
    "clipped adamw": lambda rate: optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(rate, weight_decay=0.1, mask=is_early)
    ),
    "lamb": optax.lamb,
    "guarded": lambda rate: optax.apply_if_finite(optax.sgd(rate, momentum=0.5), 3),
    "a rate per leaf": lambda rate: mg.optim.scale_by_rates(
        jax.tree.map(lambda x: rate * abs(x.flat[0]), model(16))
    ),
}
XS = np.sin(np.arange(6.0)).reshape(3, 2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_driver_gives_the_run_of_a_plain_loop(name, tmp_path):
    def make(rate):
        learner = mg.Learner(loss, OPTIMIZERS[name](rate))
        return learner.step, learner.init(model(16))

    @jax.jit
    def plain(rate):
        def step(carry, x):
            changes, state = optimizer.update(jax.grad(loss)(carry[0], x), carry[1], carry[0])
            return (optax.apply_updates(carry[0], changes), state), None

        optimizer = OPTIMIZERS[name](rate)
        params = jax.lax.scan(step, (model(16), optimizer.init(model(16))), XS)[0][0]
        return loss(params, XS[0])

    def measure(state):
        return loss(state.params, XS[0])

    expected, feed = (plain(0.01), finite_difference(plain, 0.01, 1.0)), mg.each(XS)
    unrolled = jax.value_and_grad(lambda rate: measure(mg.unroll(*make(rate), feed)[0]))
    assert_close(jax.jit(unrolled)(0.01), expected, 1e-6)
    options = {"directory": tmp_path, "checkpoints": 1, "progress": False}
    assert_close(mg.replay(make, 0.01, feed, measure, **options), expected, 1e-6)
    assert_close(measure(mg.fit(*make(0.01), feed, progress=False)[0]), expected[0])


def test_a_stop_reads_the_leaves_and_frozen_ones_stay():
    learner = mg.Learner(loss, optax.adam(0.1), trainable=lambda path: "/3/" not in path)
    start = learner.init(model(20))

    def until(state):
        return abs(state.params["layers"][7]["b"] - start.params["layers"][7]["b"]).max() > 0

    found = mg.unroll(learner.step, start, mg.each(XS), until=until)[0]
    assert_close(found, learner.step(start, XS[0])[0])


def on_rows_of(params, xs, ctx=None):
    return jax.vmap(loss, (None, 0))(params, xs).mean()


def after_training(rate, layers, parts):
    learner = mg.Learner(on_rows_of, optax.adamw(rate), microbatches=parts)
    state, _ = mg.unroll(learner.step, learner.init(model(layers)), mg.repeat(XS, 3))
    return on_rows_of(state.params, XS)


@pytest.mark.parametrize("parts", [1, 3])
def test_the_loops_program_does_not_grow_with_the_layers(parts):
    def size(layers):
        jaxpr = jax.make_jaxpr(jax.grad(lambda rate: after_training(rate, layers, parts)))(0.1)
        return sum(len(x.invars) for x, repeats in walk(jaxpr.jaxpr) if repeats > 1)

    assert size(64) == size(16)


def test_microbatches_of_stacked_layers_have_the_whole_batchs_slope():
    slope = jax.jit(jax.grad(lambda rate: after_training(rate, 16, 3)))(0.01)
    whole = jax.jit(lambda rate: after_training(rate, 16, 1))
    assert_close(slope, finite_difference(whole, 0.01, 1.0), 1e-6)


def test_rows_enter_a_loop_beside_rows_that_it_carries_and_scans():
    def program(leaves):
        @jax.checkpoint
        def body(carry, x):
            scaled = [jnp.sin(leaf) * x for leaf in leaves[2:]]
            return carry * scaled[0] + jnp.stack(scaled).sum(0), scaled[::-1]

        return jax.lax.scan(body, leaves[0], leaves[1], reverse=True)

    leaves = list(np.random.default_rng(0).normal(size=(9, 3)))
    packing, traced = Packing.of(leaves, 0), trace(program, leaves)
    assert_close(dense(on_rows(traced, packing.rows(packing.pack(leaves)))), program(leaves))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_two_refs_of_one_type_stay_apart(microbatches):
    first, second = jax.new_ref(jnp.ones(())), jax.new_ref(3 * jnp.ones(()))

    def loss(leaves, x, ctx):
        return x.mean() * (first[...] * sum(leaves) + second[...] * leaves[0])

    learner = mg.Learner(loss, optax.sgd(1.0), microbatches=microbatches)
    state, _ = learner.step(learner.init([0.0] * 32), jnp.ones(2))
    assert_close(jnp.stack(state.params), np.array([-4.0] + [-1.0] * 31))


def test_two_numbers_that_print_alike_stay_apart():
    rates = [np.float64(0.1 + n * 1e-3) for n in range(32)]
    with np.printoptions(precision=1):
        learner = mg.Learner(lambda leaves, *_: sum(leaves), mg.optim.scale_by_rates(rates))
        state, _ = jax.jit(learner.step)(learner.init([0.0] * 32), None)
    assert_close(jnp.stack(state.params), -np.array(rates))
