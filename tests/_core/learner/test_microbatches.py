import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, temp_bytes

rng = np.random.default_rng(0)
X, Y, W = rng.normal(size=(7, 3)), rng.normal(size=7), rng.normal(size=3)
KEY = jax.random.key(0)


def errors(w, x, y):
    return (jax.nn.softplus(x @ w) - y) ** 2


@pytest.mark.parametrize(("parts", "mixed_mode"), [(3, True), (2, False), (7, "auto"), (99, True)])
@pytest.mark.costly
def test_a_mean_loss_gives_the_whole_batchs_answer_to_third_order(parts, mixed_mode):
    def trained(scale, **options):
        def loss(w, batch, ctx):
            return errors(scale * w, *batch).mean()

        learner = mg.Learner(loss, optax.sgd(0.3), **options)
        state, _ = learner.step(learner.init(scale * W), (X, Y))
        return learner.evaluate(state, (X[:5], Y[:5])).loss

    def derivatives(**options):
        return jax.jit(jax.value_and_grad(jax.grad(functools.partial(trained, **options))))(0.8)

    assert_close(derivatives(microbatches=parts, mixed_mode=mixed_mode), derivatives())


def noisy(w, batch, ctx):
    each = errors(w + ctx.model_state, *batch) * jax.random.uniform(ctx.key)
    aux = {"each": each, "pairs": jnp.stack([each, each]), "mean": each.mean()}
    aux["count"] = (batch[1] > 0).sum()
    return mg.Loss(each.mean(), model_state=0.5 * ctx.model_state + each.sum(), aux=aux)


def test_parts_get_their_own_keys_and_pass_the_model_state_on():
    def by_hand(w):
        state, results = jnp.zeros(()), []
        for number, rows in enumerate(np.array_split(np.arange(7), 3)):
            key = jax.random.fold_in(jax.random.fold_in(KEY, 0), number)
            results.append(noisy(w, (X[rows], Y[rows]), mg.Context(0, key, state, True)))
            state = results[-1].model_state
        each = jnp.concatenate([result.aux["each"] for result in results])
        return each.mean(), (state, each)

    learner = mg.Learner(noisy, optax.sgd(1.0), microbatches=3)
    state, info = learner.step(learner.init(W, model_state=0.0, key=KEY), (X, Y))
    (value, (model_state, each)), gradient = jax.value_and_grad(by_hand, has_aux=True)(W)
    assert_close((state.params, state.model_state, info.loss), (W - gradient, model_state, value))
    aux = {"each": each, "pairs": np.stack([each, each]), "mean": value, "count": (Y > 0).sum()}
    assert_close(info.aux, aux)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_memory_is_one_parts_at_every_order(order, optimised):
    def trained(scale, x, parts):
        def loss(w, x, ctx):
            return jnp.tanh(jnp.sin(x * w[None] * scale) @ jnp.diag(w)).mean()

        learner = mg.Learner(loss, optax.sgd(0.1), microbatches=parts)
        return learner.step(learner.init(jnp.ones(64)), x)[0].params[0]

    for _ in range(order - 1):
        trained = jax.grad(trained)
    x = jax.ShapeDtypeStruct((8192, 1), float)
    whole, cut = (temp_bytes(lambda s, x, n=n: trained(s, x, n), 1.0, x) for n in (1, 32))
    assert cut < whole / 10


@pytest.mark.parametrize(
    ("batch", "parts", "message"),
    [((X, Y[:5]), 2, "cuts the leading axis"), (1.0, 2, "cuts the"), (X, 0, "`microbatches`")],
)
def test_a_batch_that_cannot_be_cut_is_named(batch, parts, message):
    def step():
        learner = mg.Learner(lambda w, batch, ctx: w.sum(), optax.sgd(0.1), microbatches=parts)
        learner.step(learner.init(W), batch)

    with pytest.raises(ValueError, match=message):
        step()


@pytest.mark.parametrize(("parts", "mixed_mode"), [(1, False), (3, False), (4, True)])
def test_parts_of_a_mean_over_tokens_equal_the_whole_batch(parts, mixed_mode):
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(2, 7, 4, 3)), rng.random((2, 7, 4)) < 0.6
    mask[0, :3] = mask[1] = False  # a part with no token, and then a whole batch

    def loss(w, batch, ctx):
        count = batch[1].sum()
        value = (jnp.sin(batch[0] @ w) * batch[1]).sum() / count
        return mg.Loss(value, count=count, aux={"mean": value, "rows": batch[0][:, 0, 0]})

    def ours(w):
        learner = mg.Learner(loss, optax.sgd(0.5), microbatches=parts, mixed_mode=mixed_mode)
        state, info = mg.unroll(learner.step, learner.init(w), mg.each((x, mask)))
        return jnp.cos(state.params).sum() + info.loss.sum(), info.aux

    def by_hand(w):
        value, grad = jax.value_and_grad(lambda w: loss(w, (x[0], mask[0]), None).value)(w)
        return jnp.cos(w - 0.5 * grad).sum() + value, value

    starts = rng.normal(size=(2, 3))
    found, aux = jax.jit(jax.vmap(jax.grad(ours, has_aux=True)))(starts)
    expected, means = jax.jit(jax.vmap(jax.grad(by_hand, has_aux=True)))(starts)
    assert_close((found, aux["mean"][:, 0], aux["rows"][0]), (expected, means, x[:, :, 0, 0]))
