import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._cpu.side_by_side import side_by_side
from metagrad._jaxpr.program import trace
from tests._core.problems import (
    loss,
    make_batches,
    make_params,
    row,
    score,
    sgd_by_hand,
    sgd_unrolled,
)
from tests.support import assert_close, random_like, temp_bytes

COUNT = 7


def weighted(scores):
    return scores @ jnp.arange(1, len(scores) + 1), scores


@pytest.mark.parametrize("chunk", ["auto", 1, 3, 4, COUNT, 100])
@pytest.mark.costly
def test_the_chunk_never_changes_the_answer(chunk):
    def ours(params, rate, tasks):
        return weighted(
            mg.map_tasks(lambda t: score(*sgd_unrolled(params, rate, t)), tasks, chunk=chunk)
        )

    def plain(params, rate, tasks):
        return weighted(
            jnp.stack([score(*sgd_by_hand(params, rate, row(tasks, i))) for i in range(COUNT)])
        )

    args = make_params(), 0.1, make_batches(COUNT, 2)
    actual = jax.jit(jax.grad(ours, (0, 1, 2), has_aux=True))(*args)
    assert_close(actual, jax.grad(plain, (0, 1, 2), has_aux=True)(*args))


@pytest.mark.parametrize("chunk", ["auto", 2])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_it_equals_vmap_for_any_tree(chunk, count):
    def fn(task):
        key, index = task
        return {
            "noise": jax.random.normal(key, (2,)),
            "odd": index % 2 == 1,
            "same": 1.0,
            "no": None,
        }

    tasks = jax.random.split(jax.random.key(0), count), jnp.arange(count)
    assert_close(mg.map_tasks(fn, tasks, chunk=chunk), jax.vmap(fn)(tasks))


@pytest.mark.parametrize(
    ("width", "rows", "form"),
    [(200, 10, "low-rank steps"), (200, 40, "1 at a time"), (256, 64, "at a time")],
)
@pytest.mark.costly
def test_costly_tasks_get_another_form_and_the_same_gradient(width, rows, form):
    params = random_like({"body": jnp.zeros((width, width)), "head": jnp.zeros(width)}, 0, 0.1)
    tasks = random_like((jnp.zeros((5, rows, width)), jnp.zeros((5, rows))), 1)

    def meta_loss(map_over, params):
        learner = mg.Learner(loss, optax.sgd(0.01))

        def task_loss(task):
            state, _ = mg.unroll(learner.step, learner.init(params), mg.repeat(task, 2))
            return learner.evaluate(state, task).loss

        return weighted(map_over(task_loss, tasks))[0]

    ours = jax.jit(jax.grad(lambda params: meta_loss(mg.map_tasks, params)))
    by_vmap = jax.jit(jax.grad(lambda params: meta_loss(lambda f, x: jax.vmap(f)(x), params)))
    assert_close(ours(params), by_vmap(params))
    if jax.default_backend() == "cpu":
        assert form in str(mg.plan(ours, params))


@jax.custom_vjp
def normalise_cotangent(x):
    return x


normalise_cotangent.defvjp(lambda x: (normalise_cotangent(x), None), lambda _, g: (jnp.tanh(g),))


@pytest.mark.parametrize(
    ("shared", "in_loss", "flags"),
    [
        (lambda p: mg.hooks.map_grad(p, lambda g: jax.tree.map(jnp.tanh, g)), lambda p: p, {}),
        (lambda p: jax.tree.map(normalise_cotangent, p), lambda p: p, {}),
        (lambda p: p, lambda p: jax.tree.map(normalise_cotangent, p), {"mixed_mode": True}),
        (lambda p: p, lambda p: p, {"mixed_mode": True}),
    ],
)
@pytest.mark.costly
def test_rules_on_shared_values_act_as_under_vmap(shared, in_loss, flags, monkeypatch):
    monkeypatch.setattr("metagrad._cpu.tasks.THREADED_FLOPS", 0)  # as if the tasks were large

    def gradient(map_over, **flags):
        learner = mg.Learner(lambda p, batch, ctx: loss(in_loss(p), batch), optax.sgd(0.1), **flags)

        def task_loss(params, batch):
            state, _ = mg.unroll(learner.step, learner.init(shared(params)), mg.repeat(batch, 2))
            return learner.evaluate(state, batch).loss

        def total(params):
            return map_over(lambda batch: task_loss(params, batch), make_batches(4)).sum()

        return jax.jit(jax.grad(total))(make_params())

    assert_close(gradient(mg.map_tasks, **flags), gradient(lambda fn, xs: jax.vmap(fn)(xs)))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere all tasks run at once")
def test_until_does_not_copy_a_frozen_body_per_task():
    def run(x, body, lengths):
        def task(length):
            def step(state, _):
                return (state[0] + 1, jnp.tanh(state[1] @ body)), None

            return mg.unroll(step, (0, x), mg.repeat(None, 4), until=lambda s: s[0] >= length)[0][
                1
            ].sum()

        return mg.map_tasks(task, lengths).sum()

    body = jnp.ones((500, 500))
    assert temp_bytes(jax.grad(run), body[0], body, jnp.arange(32)) < 4 * body.nbytes


def test_tasks_side_by_side_give_what_separate_calls_do():
    def run(call, gain):
        def fn(xs):
            def body(carry, x):
                value = jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, gain * carry[0] + x)
                return (jax.nn.relu(value), carry[1] + 1), (
                    jax.checkpoint(jnp.outer)(value, x),
                    gain,
                )

            (value, count), (outers, gains) = jax.lax.scan(body, (jnp.ones(3), 0), xs, reverse=True)
            return jax.jit(jnp.tanh)(value).sum() + outers[0].sum() * count + gains.sum()

        return weighted(jnp.stack(call(fn, list(random_like(jnp.zeros((3, 4, 3)), 0)))))

    def together(fn, rows):
        return side_by_side(trace(fn, rows[0]), rows)

    def in_turn(fn, rows):
        return [fn(xs) for xs in rows]

    gradient = jax.grad(run, 1, has_aux=True)
    assert_close(gradient(together, 0.7), gradient(in_turn, 0.7))


def test_a_chunk_bounds_the_memory_whatever_the_task_count():
    def memory(count, chunk):
        def meta_loss(w, shifts):
            def task(shift):
                return mg.unroll(lambda w, s: (jnp.sin(w + s), None), w, mg.repeat(shift, 10))[
                    0
                ].sum()

            return jnp.square(mg.map_tasks(task, shifts, chunk=chunk)).sum()

        return temp_bytes(jax.grad(meta_loss), jnp.ones(10_000), jnp.ones(count))

    assert memory(400, 4) < 1.05 * memory(8, 4)
    assert memory(402, 4) < 1.6 * memory(8, 4)
    assert memory(400, 4) < memory(400, 400) / 50


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: mg.map_tasks(jnp.sum, (np.ones(2), np.ones(3))), "tasks/0 has 2, tasks/1 has 3"),
        (lambda: mg.map_tasks(jnp.sum, np.ones(2), chunk=0), "`chunk` is 0"),
        (lambda: mg.map_tasks(jnp.sum, np.ones(2), chunk="all"), '`chunk`.*"auto"'),
        (lambda: mg.map_tasks(np.ones(2), jnp.sum), r"map_tasks\(fn, tasks\)"),
        (lambda: mg.map_tasks(jnp.sum, {}), "no arrays"),
        (lambda: mg.map_tasks(jnp.sum, (mg.ragged([np.ones(2)]), np.ones(1))), "scalar leaf"),
    ],
)
def test_mistakes_are_explained(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_a_rule_that_needs_the_sum_over_all_tasks_is_never_split(monkeypatch):
    flip = jax.custom_vjp(lambda x: x)
    flip.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    xs = np.arange(4.0) / 4

    def slope(fn, **options):
        return jax.grad(lambda w: mg.map_tasks(lambda x: fn(w, x), xs, **options).sum())(1.0)

    def on_shared(w, x):
        return normalise_cotangent(w) * x

    for options in ({"chunk": 2}, {"mesh": jax.make_mesh((2,), ("tasks",))}):
        with pytest.raises(ValueError, match=r"all tasks share, in `normalise_cotangent\(w\)`"):
            slope(on_shared, **options)
    assert_close(slope(lambda w, x: flip(w) * x, chunk=2), -xs.sum())
    assert_close(slope(lambda w, x: normalise_cotangent(w * x), chunk=2), np.tanh(1) * xs.sum())
    monkeypatch.setattr("metagrad._core.tasks.chunks.allowance", lambda share: 1)
    assert_close(slope(on_shared), np.tanh(xs.sum()))
