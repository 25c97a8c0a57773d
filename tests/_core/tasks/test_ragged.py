import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, count_compiles


def positive_items(seed, count, longest):
    rng = np.random.default_rng(seed)
    lengths = np.append(np.minimum(rng.lognormal(2, 1.5, count - 1), longest).astype(int), 0)
    return [rng.uniform(0.5, 2, (length, 2)) for length in rng.permutation(lengths)]


@pytest.mark.parametrize("chunk", ["auto", 3])
@pytest.mark.parametrize("seed", range(2))
def test_values_and_gradients_equal_the_unpadded_ones(seed, chunk):
    items, w = positive_items(seed, 30, 400), np.array([0.3, 1.1])
    assert len(mg.ragged(items).buckets) > 1

    def total(w, items):
        def per_item(pair):
            x, mask = pair
            return (jnp.log(x @ w) * mask).sum()  # NaN if the padding were zero

        sums = mg.map_tasks(per_item, mg.ragged(iter(items)), chunk=chunk)
        return sums @ np.arange(30), sums

    (by_w, by_items), sums = jax.jit(jax.grad(total, (0, 1), has_aux=True))(w, items)

    assert_close(sums, np.array([np.log(x @ w).sum() for x in items]))
    assert_close(by_w, sum(i * (x / (x @ w)[:, None]).sum(0) for i, x in enumerate(items)))
    assert_close(by_items, [i * np.outer(1 / (x @ w), w) for i, x in enumerate(items)])


def test_a_result_per_row_is_padded_in_the_items_order():
    items = positive_items(0, 30, 400)
    rows = mg.map_tasks(lambda pair: pair[0][:, 0] * pair[1], mg.ragged(items))
    longest = max(map(len, items))
    assert_close(rows, np.stack([np.pad(x[:, 0], (0, longest - len(x))) for x in items]))


def test_each_hands_over_the_items_in_order():
    items = positive_items(1, 30, 400)

    def step(total, pair):
        x, mask = pair
        return total / 2 + (jnp.log(x[:, 0]) * mask).sum(), mask.sum()

    total, lengths = mg.unroll(step, 0.0, mg.each(mg.ragged(items)))
    assert lengths.tolist() == list(map(len, items))
    assert_close(total, sum(np.log(x[:, 0]).sum() / 2**age for age, x in enumerate(items[::-1])))


def test_tasks_differ_in_support_query_and_steps():
    rng = np.random.default_rng(0)
    tasks = [
        {"support": rng.normal(size=support), "query": rng.normal(size=query), "steps": steps}
        for support, query, steps in [(1, 6, 3), (5, 2, 0), (3, 3, 4), (2, 1, 1)]
    ]

    def loss(w, batch, ctx=None):
        x, mask = batch
        return jnp.mean(jnp.cos(w * x), where=mask)

    def ours(w):
        learner = mg.Learner(loss, optax.sgd(0.3))

        def task_loss(pair):
            task, mask = pair
            feed = mg.repeat((task["support"], mask["support"]), 4)
            state, _ = mg.unroll(
                learner.step, learner.init(w), feed, until=lambda s: s.step >= task["steps"]
            )
            return learner.evaluate(state, (task["query"], mask["query"])).loss

        return mg.map_tasks(task_loss, mg.ragged(tasks))

    def plain(w, task):
        for _ in range(task["steps"]):
            w = w - 0.3 * jax.grad(loss)(w, (task["support"], None))
        return loss(w, (task["query"], None))

    assert_close(
        jax.jit(jax.jacrev(ours))(0.8), jnp.stack([jax.grad(plain)(0.8, t) for t in tasks])
    )


def test_with_fixed_sizes_a_stream_compiles_once_per_size():
    @jax.jit
    def sums(items):
        return mg.map_tasks(lambda pair: jnp.sum(pair[0][:, 0], where=pair[1]), items)

    with count_compiles() as compiled:
        for seed in range(25):
            items = positive_items(seed, 4, 64)
            actual = sums(mg.ragged(items, sizes=[64, 16]))
            assert_close(actual, np.array([x[:, 0].sum() for x in items]))
    assert 2 <= len(compiled) <= 4  # two sizes, and at most JAX's own two to place the order


def test_the_program_does_not_grow_with_the_items():
    def size(count):
        items = mg.ragged(positive_items(0, count, 600))
        return len(
            jax.make_jaxpr(lambda items: mg.map_tasks(lambda p: p[0].sum(), items))(items).eqns
        )

    assert size(15_000) <= 1.5 * size(1500)


def test_items_with_no_rows_at_all():
    items = mg.ragged([np.zeros((0, 2)), np.zeros((0, 2))])
    assert mg.map_tasks(lambda p: (jnp.log(p[0][:, 0]) * p[1]).sum(), items).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: mg.ragged(iter([])), "empty.*item 0"),
        (
            lambda: mg.ragged(
                [{"x": np.ones((2, 3))}, {"x": np.ones((1, 3))}, {"x": np.ones((2, 4))}]
            ),
            r"item 2/x has shape \(2, 4\), but item 0/x has \(2, 3\)",
        ),
        (lambda: mg.ragged([{"x": np.ones(1)}, {"y": np.ones(1)}]), "item 1.*item/x is missing"),
        (lambda: mg.ragged([np.ones(1), "text"]), "item 1 is a str"),
        (lambda: mg.ragged([np.ones(1), np.ones(9)], sizes=[8]), "item 1 has 9 rows.*at least 9"),
        (lambda: mg.ragged([np.ones(1)], sizes=8), "`sizes` is 8"),
        (lambda: mg.ragged({"x": np.ones(1)}), "`items` is a dict"),
    ],
)
def test_mistakes_are_explained(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
