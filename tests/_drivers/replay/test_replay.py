import itertools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import metagrad as mg
from metagrad._drivers.replay import budget, retreat
from metagrad._drivers.replay.programs import Programs
from metagrad._store import records
from tests._drivers.replay.problems import (
    BATCHES,
    META,
    PROBES,
    STEPS,
    by_jacrev,
    expected,
    make,
    on_all_probes,
    on_probe,
    replay,
)
from tests.support import assert_close, count_compiles, dot, finite_difference, random_like


@pytest.fixture
def calls(monkeypatch):
    """How often each compiled piece has run."""
    counts = {"advance": 0, "retreat": 0}
    for name in counts:

        def counted(*args, name=name, original=getattr(Programs, name)):  # noqa: B008
            counts[name] += 1
            return original(*args)

        monkeypatch.setattr(Programs, name, counted)
    return counts


def decay(rate):
    return (lambda x, _: (jnp.sin(x) * rate + 0.1, None)), jnp.linspace(0, 1, 1000)


@pytest.mark.parametrize(
    ("checkpoints", "group", "on_disk"),
    [("auto", "auto", False), (1, 2, True), (3, 1, False), (100, 3, True)],
)
@pytest.mark.costly
def test_any_budget_gives_jacrev_of_unroll(checkpoints, group, on_disk, tmp_path):
    found = replay(tmp_path if on_disk else None, checkpoints=checkpoints, group=group)
    assert_close(found, expected())


def test_a_scalar_agrees_with_finite_differences(tuning):
    def run(meta):
        return on_probe(mg.unroll(*make(meta), mg.each(BATCHES))[0], PROBES[0])

    value, gradient = replay(measure=lambda state: on_probe(state, PROBES[0]))
    direction, run = random_like(META, 0), jax.jit(run)
    assert_close(value, run(META))
    assert_close(dot(gradient, direction), finite_difference(run, META, direction), 1e-6)


def test_queries_are_the_rows_of_a_vector():
    assert_close(replay(measure=on_probe, queries=PROBES, group=2), expected())


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.costly
def test_batches_that_are_loaded_from_keys_or_repeated(steps):
    keys = jax.random.split(jax.random.key(1), steps)

    def make(scale):
        learner = mg.Learner(lambda w, x, ctx: jnp.cos(scale * w * x).sum(), optax.sgd(0.1, 0.5))
        return learner.step, learner.init(scale * jnp.ones(2))

    for feed in (mg.each(keys, lambda key: jax.random.normal(key, (2,))), mg.repeat(0.3, steps)):
        arguments = make, 0.7, feed, lambda state: state.params
        assert_close(mg.replay(*arguments, progress=False), by_jacrev(*arguments))


def test_complex_narrow_and_empty_leaves_are_stored_as_they_are(tmp_path):
    def step(state, _):
        z, narrow, empty, flag = state
        return (z * z + narrow.astype(float), narrow * 0.5, empty + 1, ~flag), None

    def make(meta):
        return step, (meta["z"], jnp.bfloat16(0.25), jnp.zeros((0, 2)), jnp.bool(True))

    arguments = make, {"z": 0.3 + 0.2j, "idle": 1.0}, mg.repeat(None, 4), lambda s: s[0].imag
    assert_close(mg.replay(*arguments, directory=tmp_path, progress=False), by_jacrev(*arguments))


def test_a_measurement_that_meta_does_not_reach_has_a_zero_gradient():
    value, gradient = replay(measure=lambda state: jnp.stack([state.step] * 3))
    assert_close(value, np.full(3, STEPS))
    assert_close(gradient, jax.tree.map(lambda x: np.zeros((3, *np.shape(x))), META))


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_stream_is_read_once(on_disk, tmp_path):
    source = iter([*BATCHES, "never read"])
    found = replay(tmp_path if on_disk else None, mg.stream(source, STEPS), checkpoints=1, group=3)
    assert_close(found, expected())
    assert list(source) == ["never read"]


@pytest.mark.parametrize("slots", [1, 2, 5, 39])
def test_all_groups_share_the_least_possible_recomputation(slots, calls):
    steps = 40
    mg.replay(decay, 0.9, mg.repeat(None, steps), lambda x: x[:6], checkpoints=slots, group=2)
    # Griewank and Walther's count, for the first state, the stored ones and the measured one.
    repeats = next(r for r in itertools.count(1) if math.comb(slots + 1 + r, r) > steps)
    least = repeats * (steps + 1) - math.comb(slots + 1 + repeats, slots + 2)
    spot_checks = 2
    assert calls == {"advance": least + spot_checks, "retreat": 3 * steps}


def test_the_rows_that_fill_the_last_group_do_not_go_back():
    passed = []
    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(passed.append, g) or g,))

    def make(rate):
        return (lambda x, _: (watched(x * rate), None)), jnp.ones(3)

    found = mg.replay(make, 0.5, mg.repeat(None, 2), lambda x: x, group=2, progress=False)
    assert_close(found, (np.full(3, 0.25), np.ones(3)))
    assert len(passed) == 3 * 2


@pytest.mark.costly
def test_the_device_holds_a_few_states_and_the_compilations_do_not_grow(monkeypatch, tmp_path):
    def watched(*args, original=Programs.retreat):
        held.append(sum(x.size // 1000 for x in jax.live_arrays() if x.shape[-1:] == (1000,)))
        return original(*args)

    monkeypatch.setattr(Programs, "retreat", watched)
    found = []
    for steps, count in [(3, 4), (200, 40)]:
        held, options = [], {"directory": tmp_path / str(steps), "group": 2, "progress": False}
        with count_compiles() as compiles:
            mg.replay(decay, 0.9, mg.repeat(None, steps), lambda x, n=count: x[:n], **options)
        found.append((max(held), len(compiles)))
    (held, compiles), (more_held, more_compiles) = found
    assert more_compiles <= compiles
    assert max(held, more_held) <= 12


def test_auto_takes_what_fits_and_says_so(monkeypatch, capsys):
    state = records.size([np.zeros(1000)])
    monkeypatch.setattr(budget, "free_device_bytes", lambda: 30 * state)
    free = types.SimpleNamespace(available=40 * state)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: free)
    arguments = decay, 0.9, mg.repeat(None, 50), lambda x: x[:8]
    assert_close(mg.replay(*arguments), by_jacrev(*arguments))
    said = capsys.readouterr().err
    assert 1 <= int(said.split("checkpoints=")[1].split(":")[0]) < 24
    assert 1 <= int(said.split("in groups of ")[1][0]) < 8
    assert all(text in said for text in ("forward: 100%", "backward: 100%", "<"))
    with pytest.raises(ValueError, match=r"Storing 49 states needs .* Pass `checkpoints=\d+`"):
        mg.replay(*arguments, checkpoints=49, group=1)


@pytest.mark.costly
def test_a_group_that_needs_more_than_was_guessed_stops_sharing_and_then_shrinks(monkeypatch):
    def make(rate):
        def loss(layers, x, ctx):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x * w), None), x, layers)[0].sum()

        learner = mg.Learner(loss, optax.sgd(rate), mixed_mode=True)
        return learner.step, learner.init(jnp.linspace(0.5, 1.5, 10).reshape(2, 5))

    def hungry(programs, size, x, **options):
        tried.append((size, options["shares"]))
        return compile_group(programs, size, x, **options) + size * 2**28

    tried, compile_group = [], Programs.compile_group
    monkeypatch.setattr(Programs, "compile_group", hungry)
    monkeypatch.setattr(budget, "free_device_bytes", lambda: 2**30)
    arguments = make, 0.1, mg.repeat(jnp.ones(5), 3), lambda state: state.params[0]
    assert_close(mg.replay(*arguments, progress=False), by_jacrev(*arguments))
    assert tried == [(5, True), (5, False), (2, False)]


@pytest.mark.parametrize("checkpoints", [1, "auto"])
def test_training_that_does_not_repeat_itself_is_caught(checkpoints):
    rng = np.random.default_rng(0)

    def load(step):
        return jax.pure_callback(lambda step: rng.normal() * (step == 3), 0.0 * step, step)

    def make(rate):
        return (lambda x, noise: (rate * x + noise, None)), 1.0

    with pytest.raises(RuntimeError, match=r"step 4 of 6 \(batch 3.*Draw all randomness"):
        mg.replay(make, 0.5, mg.each(np.arange(6), load), jnp.sin, checkpoints=checkpoints)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.costly
def test_a_sharded_state_and_tasks_on_a_mesh(kind, tmp_path):
    mesh = jax.make_mesh((4,), ("tasks",), (kind,))
    spec = PartitionSpec("tasks" if kind == AxisType.Auto else None)
    start = jax.device_put(np.arange(1.0, 5.0), NamedSharding(mesh, spec))

    def make(meta, mesh=mesh):
        def loss(w, tasks, ctx):
            return mg.map_tasks(lambda x: jnp.cos(w * x).sum(), tasks, mesh=mesh).mean()

        learner = mg.Learner(loss, optax.adam(meta[0]))
        return learner.step, learner.init(meta[1])

    feed, measure = mg.each(BATCHES.reshape(3, 7, 4)), lambda state: state.params**2
    alone = by_jacrev(lambda meta: make(meta, None), (0.1, np.asarray(start)), feed, measure)
    options = {"directory": tmp_path, "checkpoints": 1, "group": 2, "progress": False}
    assert_close(mg.replay(make, (0.1, start), feed, measure, **options), alone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make": lambda meta: make(meta)[1]}, "`make` returned a State"),
        ({"meta": META | {"rate": 1}}, r"meta/rate .*no derivative"),
        ({"feed": BATCHES}, "`feed` is an array"),
        ({"measure": lambda state: state.params}, "`measure` gave a dict"),
        ({"measure": lambda state: jnp.eye(2)}, "scalar or vector"),
        ({"measure": lambda state, _: on_all_probes(state), "queries": PROBES}, "for each query"),
        ({"measure": on_probe, "queries": PROBES[:0]}, "`queries` has no rows"),
        ({"checkpoints": 0}, "`checkpoints`"),
        ({"checkpoints": "off"}, "`checkpoints`"),
        ({"group": 1.5}, "`group`"),
        ({"directory": "s3://bucket/run"}, "URL"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replay(**options)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_transformation_is_refused(transform):
    with pytest.raises(TypeError, match="driven from the host"):
        transform(lambda rate: mg.replay(decay, rate, mg.repeat(None, 2), jnp.sum)[0])(0.5)


@pytest.mark.costly
@pytest.mark.parametrize(("microbatches", "group"), [(1, 2), (2, 5)])
def test_adapters_on_a_frozen_base_go_back_side_by_side(microbatches, group, monkeypatch):
    rng = np.random.default_rng(0)
    base, x = rng.normal(size=(3, 32, 32)) / 6, rng.normal(size=(21, 32))
    start = {"down": rng.normal(size=(3, 32, 1)) / 6, "up": rng.normal(size=(3, 1, 32)) / 6}

    def errors(params, x):
        def layer(x, weights):
            return jnp.tanh(x @ weights[0] + x @ weights[1]["down"] @ weights[1]["up"]), None

        return jax.lax.scan(layer, x, (base, params))[0].mean(1) ** 2

    def make(weights):
        def loss(params, rows, ctx):
            return (weights[rows] * errors(params, jnp.asarray(x)[rows])).mean()

        learner = mg.Learner(loss, optax.sgd(1.0), mixed_mode=True, microbatches=microbatches)
        return learner.step, learner.init(start)

    sizes, tuned_map = [], retreat.tuned_map
    monkeypatch.setattr(
        retreat, "tuned_map", lambda *args: sizes.append(args[2]) or tuned_map(*args)
    )
    feed, ones = mg.each(np.arange(16).reshape(2, 8)), jnp.ones(16)
    options = {"queries": x[16:], "group": group, "progress": False}
    _, found = mg.replay(make, ones, feed, lambda s, x: errors(s.params, x[None])[0], **options)
    assert sizes == [min(group, 3)]
    whole = jax.jit(lambda w: errors(mg.unroll(*make(w), feed)[0].params, x[16:]))
    direction = random_like(ones, 0)
    assert_close(found @ direction, finite_difference(whole, ones, direction), 1e-6)
