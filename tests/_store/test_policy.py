"""One policy for `fit`, `replay`, `check` and `tune`: resume, compute again, or refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._store import identity
from tests._drivers.fit.runs import contents
from tests.support import assert_close

TARGETS = np.array([1.0, 2.0, 3.0])


def plain(w, ctx):
    return ((w - TARGETS) ** 2).sum()


def training(loss, weights):
    learner = mg.Learner(lambda w, _, ctx: weights.mean() * loss(w, ctx), optax.sgd(0.05))
    return learner.step, learner.init(0.0)


def train(loss, weights):
    return mg.unroll(*training(loss, weights), mg.repeat(None, 6))[0].params


def fit(loss, **options):
    run = *training(loss, np.ones(3)), mg.repeat(None, 6)
    return mg.fit(*run, progress=False, **options)[0].params


def replay(loss, **options):
    run = lambda weights: training(loss, weights), np.ones(3), mg.repeat(None, 6)
    return mg.replay(*run, lambda state: state.params, progress=False, **options)


def check(loss, **options):
    run = lambda weights: train(loss, weights), jnp.square, np.arange(3.0), jax.random.key(0)
    return mg.attribution.check(*run, **options).actual


def tune(loss, **options):
    return mg.tune(lambda x: train(loss, x), np.ones(3), runs=2, progress=False, **options).history


@pytest.fixture(params=[fit, replay, check, tune])
def driver(request, tmp_path):
    return lambda loss, **options: request.param(loss, directory=tmp_path, **options)


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(identity, "_own_version", lambda: "metagrad 99")


def assert_refused(driver, loss, words, folder, **options):
    before = contents(folder)
    with pytest.raises(ValueError, match=f"holds another run: .*{words}"):
        driver(loss, **options)
    assert contents(folder) == before


def penalised(w, ctx):
    """Neither the first step nor the last shows the change."""
    return plain(w, ctx) + jnp.where((ctx.step > 1) & (ctx.step < 4), 2.0, 0.0) * w**2


def respelled(w, ctx):
    return jnp.square(TARGETS - w).sum()


def test_the_same_run_is_only_read_after_an_upgrade(driver, upgrade, tmp_path, capsys):
    first = driver(plain)
    before = contents(tmp_path)
    upgrade()
    with mg.config.tuning(False), jax.default_matmul_precision("highest"):
        assert_close(driver(lambda w, ctx: jax.jit(jax.checkpoint(plain))(w, ctx)), first, 0, 0)
    assert (contents(tmp_path), capsys.readouterr().err) == (before, "")


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_another_run_is_refused(driver, is_upgraded, upgrade, tmp_path):
    driver(plain)
    if is_upgraded:
        upgrade()
    other_data = lambda w, ctx: ((w - TARGETS[::-1]) ** 2).sum()  # noqa: E731
    assert_refused(driver, other_data, "other data or weights, in `w - TARGETS", tmp_path)
    words = "computed again" if is_upgraded else "rule has changed, in .*ctx.step"
    assert_refused(driver, penalised, words, tmp_path)


def test_a_run_that_an_upgrade_spells_otherwise_is_computed_again_once(driver, upgrade, capsys):
    first = driver(plain)
    upgrade()
    for times in (1, 0):
        assert_close(driver(respelled), first)
        assert capsys.readouterr().err.count("again, to see if this is the same run") == times


def test_a_file_that_a_callback_reads_counts(driver, tmp_path):
    rows = TARGETS.copy()

    def loaded(w, ctx):
        return ((w - jax.pure_callback(rows.copy, TARGETS)) ** 2).sum()

    assert_close(driver(loaded), driver(loaded))
    rows[1] = -20
    assert_refused(driver, loaded, "computed again", tmp_path)


def test_a_user_who_knows_better_is_obeyed_but_for_the_settings(driver, tmp_path):
    first = driver(plain, settings={"name": "a"})
    assert_refused(driver, plain, "name was a", tmp_path, settings={"name": "b"}, assume_same=True)
    for options in ({"assume_same": True}, {}):
        assert_close(driver(penalised, settings={"name": "a"}, **options), first, 0, 0)


def test_a_stream_that_cannot_be_read_again_needs_the_users_word(upgrade, tmp_path):
    def run(step, **options):
        feed = mg.stream(iter(TARGETS), 3, replay=False)
        return mg.fit(step, 0.0, feed, directory=tmp_path, progress=False, **options)[0]

    run(lambda total, x: (total + x, None))
    upgrade()
    assert_refused(run, lambda total, x: (total - -x, None), "cannot be computed again", tmp_path)
    assert run(lambda total, x: (total - -x, None), assume_same=True) == 6


def test_a_finished_run_opens_without_write_access(driver, monkeypatch):
    def read_only(*args, **options):
        raise OSError(30, "Read-only file system")

    first = driver(plain)
    monkeypatch.setattr("filelock.FileLock.acquire", read_only)
    monkeypatch.setattr("metagrad._store.files.replace", read_only)
    assert_close(driver(plain, assume_same=True), first, 0, 0)


def test_no_derivative_of_the_model_is_taken_to_know_a_run():
    def step(state, _):
        # Reverse mode cannot pass a while loop.
        loss = lambda w, *_: jax.lax.while_loop(lambda x: x < 9, lambda x: x * w, w)  # noqa: E731
        return mg.Learner(loss, optax.sgd(0.1)).step(state, None)

    state = mg.Learner(plain, optax.sgd(0.1)).init(2.0)
    assert "while" in identity.Identity(step, state, None).record["operations"]


@pytest.mark.parametrize("solve", [mg.implicit, lambda f, w, **kw: mg.root(jax.grad(f), w, **kw)])
def test_a_solver_is_part_of_a_run(solve):
    def program(damping):
        solver = mg.solvers.cg(damping=damping)
        return identity.Identity(lambda t: solve(lambda w: (w - t) ** 2, t, solver=solver), 1.0)

    assert program(0.5).difference(program(0.5).record) is None
    assert program(0.5).difference(program(0.25).record).is_certain


def test_every_supported_jax_gives_the_digest_that_is_stored(float32):
    """If this changes, every saved run is computed again before it resumes."""

    def loss(w, x, ctx):
        return jnp.tanh(x @ w).mean() + (w**2).sum()

    def run(w, xs):
        learner = mg.Learner(loss, optax.sgd(0.1, momentum=0.9))
        return mg.unroll(learner.step, learner.init(w), mg.each(xs))[0].params

    found = identity.Identity(run, jnp.ones(3), jnp.ones((4, 2, 3))).record["program"]
    assert found == "1bc7944f479acc8d57259854c0f6eaf1"
