"""A device per core: when tasks are spread, and that the answer is the same."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import metagrad as mg
from metagrad import config
from metagrad._cpu import cores, tasks
from tests.support import assert_close, random_like, with_notes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="spreads only on a CPU")


@pytest.fixture
def two_cores(monkeypatch):
    """The tests' process has its devices already."""
    monkeypatch.setattr(config, "_cores", 2)
    monkeypatch.setattr(cores, "_LEAST_BYTES", 10_000)
    monkeypatch.setattr(tasks, "_CACHED_BYTES", 0)


def recurrent(w, xs, ctx):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()


def meta_loss(w, data, ctx=None, **options):
    learner = mg.Learner(recurrent, optax.sgd(0.1))

    def task(xs):
        state, _ = mg.unroll(learner.step, learner.init(w), mg.repeat(xs, 2))
        return learner.evaluate(state, xs).loss

    return jnp.sin(mg.map_tasks(task, data, **options)).sum()


def arguments(count):
    return random_like((jnp.zeros((4, 4)), jnp.zeros((count, 12, 2, 4))), 0, 0.3)


@with_notes
def lowered(fn, *args):
    return jax.jit(lambda *args: fn(*args)).lower(*args).as_text(debug_info=True)


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize("count", [4, 5])
@pytest.mark.costly
def test_spread_tasks_give_the_untuned_gradient(count):
    gradient, args = jax.jit(jax.value_and_grad(meta_loss, (0, 1))), arguments(count)
    text = lowered(gradient, *args)
    assert "dealt to 2 devices" in text
    spread = gradient(*args)
    with mg.config.tuning(False):
        assert "dealt to" not in lowered(gradient, *args)
        assert_close(spread, gradient(*args))


@pytest.mark.usefixtures("two_cores")
@pytest.mark.costly
def test_a_spread_run_resumes_and_its_result_goes_on_outside_jit(tmp_path):
    w, data = arguments(4)
    outer = mg.Learner(meta_loss, optax.sgd(0.01))

    def fit(steps, **options):
        feed = mg.repeat(data, steps)
        return mg.fit(outer.step, outer.init(w), feed, progress=False, **options)[0]

    found = outer.step(fit(1, directory=tmp_path), data)[0], fit(2, directory=tmp_path)
    with mg.config.tuning(False):
        assert_close(found, (fit(2),) * 2)


@pytest.mark.usefixtures("two_cores")
def test_what_would_not_pay_or_was_chosen_is_not_spread():
    w, data = arguments(4)
    assert "dealt to" not in lowered(lambda *args: meta_loss(*args, chunk=2), w, data)
    assert "dealt to" not in lowered(meta_loss, w, data[:1])
    assert "dealt to" not in lowered(lambda x: mg.map_tasks(jnp.sin, x), data)

    def nested(w, data):
        return mg.map_tasks(lambda rows: meta_loss(w, rows), jnp.stack([data] * 3))

    assert "3 tasks: dealt to" not in lowered(nested, w, data)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.costly
def test_use_cores_keeps_to_the_affinity_and_comes_before_jax_starts():
    code = """if True:
        import os, jax, metagrad as mg
        allowed = os.sched_getaffinity(0)
        mg.config.use_cores()
        print(jax.config.jax_num_cpu_devices == len(allowed))
        os.sched_setaffinity(0, [min(allowed)])
        mg.config.use_cores(8)
        print(jax.device_count())
        mg.config.use_cores()
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n1\n"
    jax.devices()
    with pytest.raises(RuntimeError, match="right after the imports"):
        mg.config.use_cores(1)
    with pytest.raises(ValueError, match="`count`"):
        mg.config.use_cores(0)
