"""Independent references and small probes that many tests share."""

import contextlib

import jax
import jax.monitoring
import jax.numpy as jnp
import numpy as np

from metagrad._cpu import tuning
from metagrad._jaxpr.notes import noting
from metagrad._rules.exact import trace_exact


def assert_close(actual, expected, rtol=1e-10, atol=1e-12):
    """Trees agree in structure, shape and value. NaN agrees with nothing."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, left), right in pairs:
        name = jax.tree_util.keystr(path)
        assert np.shape(left) == np.shape(right), name
        np.testing.assert_allclose(left, right, rtol, atol, equal_nan=False, err_msg=name)


def random_like(tree, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: jnp.asarray(scale * rng.normal(size=np.shape(x)), jnp.result_type(x)), tree
    )


def dot(left, right):
    return sum(map(np.vdot, jax.tree.leaves(left), jax.tree.leaves(right)))


def finite_difference(fn, point, direction, step=1e-6):
    """The central difference of `fn` along `direction`."""
    ahead, behind = (
        fn(jax.tree.map(lambda x, d, h=h: x + h * d, point, direction)) for h in (step, -step)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


def python_loop(step, state, batches):
    outputs = []
    for batch in batches:
        state, output = step(state, batch)
        outputs.append(output)
    return state, jax.tree.map(lambda *rows: jnp.stack(rows), *outputs)


def tuned(fn):
    """`fn` with the rewrites that a loss gets."""
    return lambda *args: tuning.tuned(lambda program: program(*args), trace_exact(fn, *args))


def with_notes(fn):
    """`fn`, whose programs have the labels that `plan` reads."""

    def run(*args):
        with noting(True):
            return fn(*args)

    return run


def temp_bytes(fn, *args):
    """The working memory of `fn` once compiled."""
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def count_compiles():
    """Yield a list that gains an entry for each program compiled."""
    events = []

    def listener(name, duration, **details):
        if name.endswith("backend_compile_duration"):
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
