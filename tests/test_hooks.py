import gc
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad.hooks import GradHook, map_grad
from tests.support import assert_close, count_compiles, finite_difference, random_like, temp_bytes

RATE = 0.1
MODES = [{}, {"first_order": True}, {"mixed_mode": True}]


@pytest.fixture
def start():
    return random_like({"a": np.zeros(3), "b": np.zeros(())}, seed=0)


def bowl(params, shift=0.0):
    return (jnp.sin(params["a"] * params["b"] + shift) + params["a"] ** 2).sum() + params["b"] ** 2


def descend(params, change=lambda grads: grads):
    return jax.tree.map(lambda p, g: p - RATE * g, params, change(jax.grad(bowl)(params)))


def clip(limit):
    def clipped(grads):
        scale = jnp.minimum(1, limit / optax.tree.norm(grads))
        return jax.tree.map(lambda g: g * scale, grads)

    return clipped


def record(make, *args):
    """The result of `make(hook)(*args)`, and the cotangents that the hook saw."""
    seen = []
    with GradHook(seen.append) as hook:
        result = make(hook)(*args)
    return result, seen


def train(in_loss, params, steps, *, mode=None, **options):
    """An outer loss that uses the losses on the way too, so that every path is differentiated."""
    learner = mg.Learner(lambda p, _, ctx: bowl(in_loss(p)), optax.sgd(RATE), **(mode or {}))
    state, info = mg.unroll(learner.step, learner.init(params), mg.repeat(None, steps), **options)
    return bowl(state.params, 1.0) + info.loss.sum()


def inner_gradients(params, steps):
    gradient, step, found = jax.jit(jax.grad(bowl)), jax.jit(descend), []
    for _ in range(steps):
        found.append(gradient(params))
        params = step(params)
    return found


class TestGradHook:
    @pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
    def test_sees_the_whole_gradient_once_and_changes_nothing(self, wrap, start):
        result, seen = record(lambda hook: jax.value_and_grad(wrap(lambda p: bowl(hook(p)))), start)
        assert_close(result, jax.value_and_grad(bowl)(start))
        assert_close(seen, [result[1]])
        assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(seen))

    def test_leaves_without_a_gradient_pass_through_as_none(self):
        def make(hook):
            def fn(x):
                tree = hook({"x": x, "n": jnp.int32(3), "key": jax.random.key(0), "f": jnp.sin})
                assert hook(("name", 1)) == ("name", 1)
                return tree["f"](tree["x"]) * tree["n"]

            return jax.jit(jax.grad(fn))

        assert record(make, 0.0)[1] == [{"x": 3.0, "n": None, "key": None, "f": None}]

    def test_constant_and_unused_leaves_get_their_true_cotangents(self):
        def fn(hook, x):
            x, constant, _ = hook((x, jnp.array(5.0), 2 * x))
            return x * constant

        assert record(lambda hook: jax.grad(lambda x: fn(hook, x)), 2.0)[1] == [(5.0, 2.0, 0.0)]

    def test_is_silent_without_a_backward_pass(self, start):
        def make(hook):
            return jax.jit(lambda p: (bowl(hook(p)), jax.jacfwd(lambda q: bowl(hook(q)))(p)))

        result, seen = record(make, start)
        assert_close(result, jax.value_and_grad(bowl)(start))
        assert seen == []

    @pytest.mark.parametrize("grad_outside", [False, True])
    def test_fires_per_element_of_nested_vmaps(self, grad_outside):
        def make(hook):
            def square(x):
                return hook(x) ** 2

            if grad_outside:
                return jax.jit(jax.grad(lambda xs: jax.vmap(jax.vmap(square), 1)(xs).sum()))
            return jax.jit(jax.vmap(jax.vmap(jax.grad(square)), 1))

        _, seen = record(make, jnp.arange(6.0).reshape(2, 3))
        assert sorted(seen) == [0, 2, 4, 6, 8, 10]

    def test_a_value_that_vmap_shares_reports_its_summed_gradient(self):
        def make(hook):
            return jax.grad(lambda w: jax.vmap(lambda x: hook(w) * x)(jnp.arange(4.0)).sum())

        assert record(make, 1.0)[1] == [6.0]

    def test_fires_once_at_third_order(self):
        def make(hook):
            return jax.jit(jax.grad(jax.jacfwd(jax.grad(jax.checkpoint(lambda x: hook(x) ** 4)))))

        assert record(make, 2.0) == (48.0, [32.0])

    @pytest.mark.parametrize(
        ("steps", "options"),
        [
            (1, {}),
            (5, {"checkpoints": "off"}),
            (5, {}),
            (13, {"checkpoints": 8}),  # a prime count, so some steps are spare
            (27, {"checkpoints": 9}),  # three levels
            (7, {"truncate": 3}),
            (5, {"mode": {"first_order": True}}),
            (13, {"mode": {"mixed_mode": True}, "checkpoints": 8}),
        ],
    )
    @pytest.mark.costly
    def test_in_the_loss_sees_each_inner_gradient_once(self, start, steps, options):
        def meta_grad(hook):
            return jax.jit(jax.grad(lambda p: train(hook, p, steps, **options)))

        grads, seen = record(meta_grad, start)
        assert_close(seen, inner_gradients(start, steps))
        assert_close(grads, meta_grad(lambda p: p)(start))

    @pytest.mark.parametrize("order", [lambda f: f, jax.jacfwd, jax.hessian])
    def test_in_the_loss_fires_once_per_step_at_any_order(self, start, order):
        _, seen = record(lambda hook: jax.jit(order(lambda p: train(hook, p, 4))), start)
        assert_close(seen, inner_gradients(start, 4))

    def test_a_constant_inner_gradient_is_still_reported_at_every_step(self):
        def make(hook):
            def objective(rate):
                learner = mg.Learner(lambda p, _, ctx: hook(p), optax.sgd(rate))
                return mg.unroll(learner.step, learner.init(1.0), mg.repeat(None, 6))[0].params ** 2

            return jax.jit(jax.grad(objective))

        assert record(make, 0.1)[1] == [1.0] * 6

    def test_stops_with_until(self, start):
        def make(hook):
            options = {"until": lambda state: state.step >= 3, "checkpoints": 6}
            return jax.jit(jax.grad(lambda p: train(hook, p, 7, **options)))

        assert_close(record(make, start)[1], inner_gradients(start, 3))

    def test_stops_with_each_task_in_a_loop_over_tasks(self):
        def make(hook):
            learner = mg.Learner(lambda p, _, ctx: hook(p) ** 2 / 2, optax.sgd(0.5))

            def adapt(p):
                options = {"until": lambda state: state.params < 2}
                return mg.unroll(learner.step, learner.init(p), mg.repeat(None, 3), **options)[0]

            return jax.jit(jax.grad(lambda ps: jax.lax.map(adapt, ps).params.sum()))

        assert record(make, jnp.array([3.0, 4.0]))[1] == [3, 4, 2]

    @pytest.mark.parametrize("chunk", [1, 2, 3])
    def test_fires_per_task_and_step(self, chunk):
        def make(hook):
            learner = mg.Learner(lambda p, y, ctx: (hook(p) - y) ** 2 / 2, optax.sgd(0.5))

            def adapt(p, y):
                return mg.unroll(learner.step, learner.init(p), mg.repeat(y, 2))[0].params ** 2

            targets = jnp.array([2.0, 6.0, 10.0])
            return jax.jit(
                jax.grad(lambda p: mg.map_tasks(lambda y: adapt(p, y), targets, chunk=chunk).sum())
            )

        assert sorted(record(make, 0.0)[1]) == [-10, -6, -5, -3, -2, -1]

    @pytest.mark.parametrize(
        ("steps", "options", "taken"),
        [
            (4, {"checkpoints": "off"}, 4),
            (13, {"checkpoints": 8}, 13),
            (7, {"until": lambda state: state.step >= 3}, 3),
        ],
    )
    def test_between_steps_sees_each_meta_gradient_once(self, steps, options, taken):
        learner = mg.Learner(lambda p, _, ctx: p**2 / 2, optax.sgd(0.5))

        def make(hook):
            def objective(p):
                state, _ = mg.unroll(
                    lambda state, batch: learner.step(hook(state), batch),
                    learner.init(p, key=jax.random.key(0)),
                    mg.repeat(None, steps),
                    **options,
                )
                return state.params

            return jax.jit(jax.grad(objective))

        _, seen = record(make, 1.0)
        assert [state.params for state in seen] == [0.5**k for k in range(1, taken + 1)]

    def test_stores_nothing_per_step(self):
        hook, wide = GradHook(print), {"a": jnp.ones(1000), "b": jnp.ones(())}
        watched, plain = (
            temp_bytes(jax.grad(lambda p, f=f: train(f, p, 400, checkpoints=40)), wide)
            for f in (hook, lambda p: p)
        )
        assert watched < 1.25 * plain

    def test_removal_needs_no_compilation_and_releases_the_function(self):
        seen = []

        def fn(cotangent):
            seen.append(cotangent)

        hook, alive = GradHook(fn), weakref.ref(fn)
        del fn
        slope = jax.jit(jax.grad(lambda x: hook(x) ** 2))
        slope(1.0)
        gc.disable()
        try:
            with count_compiles() as compiled:
                hook.remove()
                hook.remove()
                assert slope(2.0) == 4.0
                jax.effects_barrier()
            assert alive() is None
        finally:
            gc.enable()
        assert seen == [2.0]
        assert not [name for name in compiled if "lambda" in name]
        assert not jax.make_jaxpr(jax.grad(hook))(1.0).effects

    def test_can_remove_itself(self, start):
        seen = []
        hook = GradHook(lambda grads: (seen.append(grads), hook.remove()))
        jax.jit(lambda p: train(hook, p, 4))(start).block_until_ready()
        assert_close(seen, inner_gradients(start, 1))

    def test_hooks_leave_nothing_behind_with_the_collector_off(self):
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(25_000):
                GradHook(lambda cotangents: None)
                GradHook(lambda cotangents: None).remove()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
        assert held < 50_000  # under a byte each

    def test_an_unroll_outside_jit_compiles_once(self):
        seen, feed, first = [], mg.repeat(None, 3), jnp.ones(())
        with GradHook(seen.append) as hook:

            def step(x, _):
                return x - jax.grad(lambda x: hook(x) ** 2 / 4)(x), None

            mg.unroll(step, first, feed)
            with count_compiles() as compiled:
                mg.unroll(step, first, feed)
        assert compiled == []
        assert seen == [0.5, 0.25, 0.125] * 2

    def test_rejects_a_value_in_place_of_a_function(self):
        with pytest.raises(TypeError, match=r"`fn` is a dict.*GradHook\(fn\)\(tree\)"):
            GradHook({"w": 1.0})


class TestMapGrad:
    @pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
    def test_changes_the_gradient_and_not_the_value(self, wrap, start):
        result = jax.value_and_grad(wrap(lambda p: bowl(map_grad(p, clip(0.1)))))(start)
        assert_close(result, (bowl(start), clip(0.1)(jax.grad(bowl)(start))))

    def test_forward_mode_ignores_it(self, start):
        assert_close(
            jax.jit(jax.hessian(lambda x: jax.jacfwd(lambda y: map_grad(y, jnp.sin) ** 4)(x)))(2.0),
            48.0,
        )

    @pytest.mark.parametrize("mode", MODES)
    def test_in_the_loss_gives_the_meta_gradient_of_clipped_training(self, start, mode):
        def reference(params, limit):
            def step(params, _):
                point = jax.lax.stop_gradient(params) if "first_order" in mode else params
                grads = clip(limit)(jax.grad(bowl)(point))
                return jax.tree.map(lambda p, g: p - RATE * g, params, grads), bowl(params)

            params, losses = jax.lax.scan(step, params, length=7)
            return bowl(params, 1.0) + losses.sum()

        def hooked(params, limit):
            return train(lambda p: map_grad(p, clip(limit)), params, 7, mode=mode, checkpoints=6)

        assert optax.tree.norm(jax.grad(bowl)(start)) > 0.2  # so it does clip
        actual, expected = (jax.jit(jax.grad(f, (0, 1)))(start, 0.2) for f in (hooked, reference))
        assert_close(actual, expected)

    def test_in_the_loss_survives_vmap_forward_mode_and_second_order(self, start):
        def objective(limit):
            return train(lambda p: map_grad(p, clip(limit)), start, 3)

        orders = (objective, jax.jacfwd(objective), jax.grad(jax.grad(objective)))
        run = jax.jit(jax.vmap(lambda limit: [f(limit) for f in orders]))
        limits = jnp.array([0.1, 0.2])
        assert_close(run(limits)[1:], finite_difference(run, limits, jnp.ones(2))[:2], rtol=1e-6)

    def test_a_zero_inner_gradient_gives_a_finite_meta_gradient(self):
        def shrink(grads):
            return grads / (1 + jnp.linalg.norm(grads))

        def stepped(p):
            return (p - jax.grad(lambda p: (map_grad(p, shrink) ** 2).sum())(p)).sum()

        assert_close(jax.jit(jax.grad(stepped))(jnp.zeros(2)), -jnp.ones(2))

    def test_between_steps_clips_at_every_step(self):
        def objective(x):
            def step(x, _):
                return 3 * map_grad(x, lambda g: jnp.minimum(g, 5) - 1), None

            return mg.unroll(step, x, mg.repeat(None, 13), checkpoints=8)[0]

        assert jax.jit(jax.grad(objective))(1.0) == 4.0

    @pytest.mark.parametrize("chunk", [1, 2, 3])
    def test_a_shared_value_is_clipped_per_task_whatever_the_chunk(self, chunk):
        def objective(w):
            def task_loss(task):
                return map_grad(w, lambda g: jnp.minimum(g, task["limit"])) * task["x"]

            tasks = {"x": jnp.array([1.0, 5.0, 9.0]), "limit": jnp.array([2.0, 3.0, 4.0])}
            return mg.map_tasks(task_loss, tasks, chunk=chunk).sum()

        assert jax.jit(jax.grad(objective))(1.0) == 1 + 3 + 4

    def test_may_use_the_name_of_a_mapped_axis(self):
        def each(x):
            return map_grad(x, lambda g: jax.lax.pmean(g, "tasks")) ** 2

        grads = jax.grad(lambda xs: jax.vmap(each, axis_name="tasks")(xs).sum())(jnp.arange(3.0))
        assert grads.tolist() == [2, 2, 2]

    def test_only_its_closure_varying_does_not_use_it_up(self):
        def inner(x):
            return jax.value_and_grad(lambda scale: map_grad(x, lambda g: scale * g))(3.0)[0]

        assert jax.grad(inner)(1.0) == 3.0

    def test_keeps_the_dtype_of_each_cotangent(self):
        def objective(x):
            return map_grad(x, lambda g: g * jnp.float32(2)).astype(jnp.float32)

        grad = jax.jit(jax.grad(objective))(jnp.bfloat16(1))
        assert (grad.dtype, grad) == (jnp.bfloat16, 2)

    @pytest.mark.parametrize(
        ("fn", "message"),
        [
            (lambda g: None, "cotangents/a is missing"),
            (lambda g: {**g, "a": g["a"].sum()}, "shape of cotangents/a"),
        ],
    )
    def test_rejects_a_function_that_changes_the_tree(self, start, fn, message):
        with pytest.raises(ValueError, match=message):
            map_grad(start, fn)

    def test_rejects_swapped_arguments(self, start):
        with pytest.raises(TypeError, match=r"map_grad\(tree, fn\)"):
            map_grad(clip(1.0), start)
