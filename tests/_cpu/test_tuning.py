"""Tuning goes by the platform that a program is lowered for, and can be switched off."""

import collections
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import metagrad as mg
from tests.support import assert_close, random_like, with_notes

pytestmark = pytest.mark.usefixtures("float32")
ALL = (
    "channels last",
    "convolutions",
    "early gradients",
    "early pools",
    "flat products",
    "max pools",
)


def loss(params, x, ctx):
    x = jax.nn.relu(lax.conv(x, params["filter"], (1, 1), "SAME"))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return jnp.sin(x @ params["head"]).mean()


def arguments(width=3):
    params = {"filter": jnp.zeros((width, 3, 3, 3)), "head": jnp.zeros((8, 2))}
    return random_like((params, jnp.zeros((4, 2, 3, 16, 16))), 0)


def meta_gradient(trainable=None):
    learner = mg.Learner(loss, optax.sgd(0.1), trainable=trainable)

    def total(params, tasks):
        def task(x):
            state, _ = mg.unroll(learner.step, learner.init(params), mg.repeat(x, 17))
            return learner.evaluate(state, x).loss

        return mg.map_tasks(task, tasks).sum()

    return jax.jit(jax.grad(total))


@with_notes
def lowered(fn, platform, *args):
    return fn.trace(*args).lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def heavy_operations(text):
    """Each product, pool and loop with its dimensions, and the convolutions with their types."""
    text = re.sub(r"%[\w#]+| loc\(.*", "", text)
    found = re.findall(
        r"stablehlo\.(?:convolution|dot_general).*|stablehlo\.(?:while|select_and_scatter)", text
    )
    return set(found), collections.Counter(found)["stablehlo.while"]


def test_the_switch_reaches_a_function_and_a_learner_that_were_traced_before():
    fn, args = meta_gradient(), arguments(64)
    assert set(re.findall(r"metagrad_rewrite\[(.*?)\]", lowered(fn, "cpu", *args))) == set(ALL)
    with mg.config.tuning(False):
        assert "metagrad_rewrite" not in lowered(fn, "cpu", *args)
        with mg.config.tuning(True):
            assert "metagrad_rewrite" in lowered(fn, "cpu", *args)


def test_plan_lists_the_rewrites_and_the_answer_is_the_same():
    learner, (params, tasks) = mg.Learner(loss, optax.sgd(0.1)), arguments()
    args = learner.init(params), tasks[0]
    plan, tuned = mg.plan(learner.step, *args), learner.step(*args)
    assert plan.rewrites == tuple(name for name in ALL if name != "early gradients")
    assert "rewrites: channels last, convolutions" in str(plan)
    with mg.config.tuning(False):
        assert "rewrites: none" in str(mg.plan(learner.step, *args))
        assert_close(learner.step(*args), tuned, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_the_untuned_program(platform):
    fn, args = meta_gradient(), arguments(64)
    text = lowered(fn, platform, *args)
    assert "metagrad_rewrite" not in text
    assert "all at once" in text
    with mg.config.tuning(False):
        assert heavy_operations(text) == heavy_operations(lowered(fn, platform, *args))


def test_the_default_backend_has_no_say(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    text = lowered(meta_gradient(), "cpu", *arguments(64))
    assert all(f"metagrad_rewrite[{name}]" in text for name in ALL)


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("layout", [("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")])
def test_a_filter_that_tasks_share_gives_no_grouped_convolution(layout):
    def total(filters, tasks):
        def task(x):
            return jnp.sin(
                lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, layout)
            ).sum()

        return mg.map_tasks(task, tasks).sum()

    text = lowered(jax.jit(jax.grad(total)), "cuda", jnp.ones((3,) * 4), jnp.ones((5, 2, 3, 3, 3)))
    assert set(re.findall(r"(?:batch|feature)_group_count = (\d+)", text)) == {"1"}


@pytest.mark.usefixtures("jax_options")
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_rewrite_stores_what_the_users_policy_says(is_inside):
    def block(w, x):
        x = lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NHC", "HIO", "NHC"))
        return jnp.sin(jnp.sin(x) @ w[0, :2].T).sum()

    def stored(policy):
        def run(w, x):
            inner, outer = (
                (jax.checkpoint(block, policy=policy), None) if is_inside else (block, policy)
            )
            learner = mg.Learner(lambda w, x, _: inner(w, x), optax.sgd(0.1))
            evaluate = lambda w: learner.evaluate(learner.init(w), x).loss  # noqa: E731
            return jax.vjp(jax.checkpoint(evaluate, policy=outer) if outer else evaluate, w)[1]

        shapes = jax.eval_shape(run, jnp.ones((3, 4, 5)), jnp.ones((2, 7, 4)))
        return sorted(leaf.shape for leaf in jax.tree.leaves(shapes))

    policies = jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.nothing_saveable
    tuned = list(map(stored, policies))
    if is_inside or not jax.config.jax_remat3:  # which cannot ask about a tuned convolution
        with mg.config.tuning(False):
            assert tuned == list(map(stored, policies))
    assert (2, 7, 2) in tuned[0]
    assert (2, 7, 2) not in tuned[1]


@pytest.mark.parametrize(("value", "shown"), [("0", "False"), ("off", "Set it to 0")])
@pytest.mark.costly
def test_the_environment_sets_the_default(value, shown):
    command = [sys.executable, "-c", "import metagrad; print(metagrad.config.is_tuning())"]
    environment = os.environ | {"METAGRAD_TUNING": value}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert shown in result.stdout + result.stderr


def test_the_switch_takes_a_bool():
    with pytest.raises(TypeError, match="True or False"), mg.config.tuning("off"):
        pass
