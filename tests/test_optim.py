import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad import optim
from tests.support import assert_close, dot, finite_difference, random_like


def first_update(optimizer):
    return lambda g: optimizer.update(g, optimizer.init(g), g)[0]


@pytest.mark.parametrize("gradient", [0.0, 1e-25, -1e-25, 1e-20, 1e-9, 0.3])
def test_adams_slope_is_right_at_and_near_zero_in_float32(gradient, float32):
    rate, eps = 0.1, 1e-3 if gradient > 0.1 else 1e-8
    slope = jax.jit(jax.grad(first_update(optim.safe(optax.adam(rate, eps=eps)))))(gradient)
    assert_close(
        slope, -rate * eps / (abs(gradient) + eps) ** 2, rtol=1e-2 if gradient > 0.1 else 1e-4
    )


def test_second_order_through_a_scan_is_finite_and_right():
    def run(rate, optimizer):
        learner = mg.Learner(lambda w, _, ctx: w[0] ** 4, optimizer(rate))  # w[1] is unused
        state, _ = mg.unroll(learner.step, learner.init(jnp.ones(2)), mg.repeat(None, 3))
        return (state.params**2).sum()

    slope = jax.jit(jax.grad(lambda rate: run(rate, optax.adam)))
    assert_close(jax.grad(slope)(0.1), finite_difference(slope, 0.1, 1.0), rtol=1e-6)


def test_a_users_own_stop_gradient_is_kept():
    blind = optax.stateless(lambda g, _: -jax.lax.stop_gradient(g) * g)
    assert jax.grad(first_update(optim.safe(blind)))(3.0) == -3.0


OPERATIONS = {
    "sqrt": lambda x, y: jnp.sqrt(x) * y,
    "rsqrt": lambda x, y: jax.lax.rsqrt(x) / y,
    "cbrt": lambda x, y: jnp.cbrt(x * y),
    "powers": lambda x, y: x**y + x**0.5 + x**-2 + y**3 + jnp.square(x),
    "logs": lambda x, y: jnp.log(x) * jnp.log1p(y) * jnp.exp(x),
    "broadcast": lambda x, y: x * y.sum() / x.sum(keepdims=True),
    "control flow": lambda x, y: jax.lax.cond(x[0] > 0, jnp.sqrt, jnp.cbrt, x * y),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.costly
def test_away_from_zero_the_safe_rules_are_jaxs_own(name):
    stock = optax.GradientTransformation(lambda _: (), lambda x, s, y: (OPERATIONS[name](x, y), s))

    def derivatives(optimizer):
        def fn(point):
            return optimizer.update(point[0], (), point[1])[0].sum()

        points = jnp.exp(random_like(jnp.zeros((4, 2, 3)), 0))
        return jax.jit(jax.vmap(lambda p: (fn(p), jax.grad(fn)(p), jax.hessian(fn)(p))))(points)

    assert_close(derivatives(optim.safe(stock)), derivatives(stock))


def test_rates_per_group_entry_and_step_have_closed_form_gradients():
    def run(rates):
        optimizer = optim.scale_by_rates(lambda step: {"a": rates[step, 0], "b": rates[step, 1:]})
        learner = mg.Learner(lambda p, _, ctx: optax.tree.norm(p, squared=True) / 2, optimizer)
        start = {"a": {"w": jnp.ones(3)}, "b": jnp.ones(2)}
        return optax.tree.sum(
            mg.unroll(learner.step, learner.init(start), mg.repeat(None, 4))[0].params
        )

    def closed_form(rates):
        return (1 - rates).prod(0) @ jnp.array([3.0, 1, 1])

    rates = random_like(jnp.zeros((4, 3)), 0, 0.3)
    assert_close(jax.value_and_grad(run)(rates), jax.value_and_grad(closed_form)(rates))


SCHEDULES = {
    "warmup_cosine": (
        lambda v: optim.warmup_cosine(
            v[1], initial=v[0], warmup_steps=v[2], total_steps=v[3], final=v[4]
        ),
        lambda v: optax.warmup_cosine_decay_schedule(*v),
        [0.1, 2.0, 3.0, 9.0, 0.3],
    ),
    "exponential": (
        lambda v: optim.exponential(v[0], transition_steps=v[1], decay_rate=v[2]),
        lambda v: optax.exponential_decay(*v),
        [0.5, 4.0, 0.8],
    ),
    "interpolated": (
        lambda v: optim.interpolated(v[:3], v[3:]),
        lambda v: lambda step: np.interp(step, v[:3], v[3:]),
        [1.0, 4.0, 9.0, 0.2, 1.0, 0.4],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_value_of_a_schedule_may_be_traced(name):
    ours, reference, values = SCHEDULES[name]
    steps, values = np.arange(12.0), np.array(values) + 0.25  # off the kinks

    def curve(values):
        return jax.vmap(ours(values))(steps)

    def expected(values):
        return np.array([reference(values.tolist())(step) for step in steps])

    assert_close(jax.jit(curve)(values), expected(values), rtol=1e-6)
    direction = np.asarray(random_like(values, 0))
    slope = dot(jax.grad(lambda values: curve(values) @ steps)(values), direction)
    assert_close(slope, finite_difference(expected, values, direction) @ steps, rtol=1e-6)


@pytest.mark.parametrize("warmup", [0.0, 5.0])
def test_a_phase_of_no_length_gives_no_nan(warmup):
    def total(values):
        schedule = optim.warmup_cosine(values[0], warmup_steps=values[1], total_steps=values[2])
        return jax.vmap(schedule)(jnp.arange(8)).sum()

    assert np.isfinite(jax.grad(total)(jnp.array([1.0, warmup, 5.0]))).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: first_update(optim.scale_by_rates({"b": 1.0}))({"a": 1.0}), "not a prefix tree"),
        (
            lambda: first_update(optim.scale_by_rates({"a": np.ones(3)}))({"a": np.ones(2)}),
            r"rate for a is float64\[3\].*lambda step",
        ),
        (lambda: optim.asgd(0.1).update(1.0, optim.asgd(0.1).init(1.0)), "params"),
        (lambda: optim.warmup_cosine(1.0, warmup_steps=5, total_steps=2), "`warmup_steps` is 5"),
        (lambda: optim.exponential(1.0, decay_rate=0.5, transition_steps=0), "positive"),
        (lambda: optim.interpolated([0, 1], [1.0]), "same length"),
        (lambda: optim.interpolated([1, 0], [1.0, 2.0]), "Sort the knots"),
    ],
)
def test_mistakes_are_explained(call, words):
    with pytest.raises(ValueError, match=words):
        call()
