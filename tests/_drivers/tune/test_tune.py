import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import metagrad as mg
from metagrad._drivers.tune import surface
from metagrad._drivers.tune.space import Space
from metagrad._store import files
from tests._drivers.fit.runs import assert_identical, contents
from tests.support import assert_close, count_compiles, finite_difference, random_like


def tune(*args, **options):
    return mg.tune(*args, **options, progress=False)


def descent(rate, steps=400):
    """Its best rate is 2 / (1 + 30). Not far above, it overflows."""
    learner = mg.Learner(lambda w, *_: jnp.array([1.0, 30.0]) @ w**2 / 2, optax.sgd(rate))
    state, _ = mg.unroll(learner.step, learner.init(jnp.ones(2)), mg.repeat(None, steps))
    return jnp.log(jnp.square(state.params).sum())


def bowl(hyper):
    return (jnp.log(hyper["rate"]) + 7) ** 2 + ((hyper["shift"] - jnp.array([2, -1])) ** 2).sum()


START = {"rate": 0.1, "shift": np.zeros(2)}


@pytest.mark.parametrize("entries", [1, 9], ids=["by a model", "by steps"])
@pytest.mark.parametrize("first", [1e-5, 10.0])
def test_it_finds_the_edge_of_stability_from_either_side(first, entries):
    with count_compiles() as compiles:
        result = tune(lambda rates: descent(rates.mean()), np.full(entries, first), runs=30)
    assert compiles.count("jit(<lambda>)") == 1
    assert (result.history[0].hyper == first).all()
    assert np.isfinite(result.history[0].value) == (first < 1)
    assert_close(result.best.mean(), 2 / 31, 0.02)
    assert result.value == np.nanmin([run.value for run in result.history])
    assert not result.is_rough
    lowest = mg.plot.tuning(result, Figure().subplots()).lines[0].get_ydata()
    assert (len(lowest), lowest[-1]) == (len(result.history), result.value)


def test_a_thousand_entries_of_all_sizes(float32):
    rng = np.random.default_rng(0)
    target, weights = np.exp(2 * rng.normal(size=1000)), 10 ** rng.uniform(-2, 2, 1000)
    result = tune(lambda x: weights @ jnp.log(x / target) ** 2, np.ones(1000), runs=25)
    assert np.median(np.abs(np.log(result.best / target))) < 0.02
    assert all((run.hyper > 0).all() and run.hyper.dtype == np.float32 for run in result.history)


@pytest.mark.costly
def test_signs_and_bounds():
    start = {"free": 0.0, "warm": np.array([0.0, 0.5]), "in": {"a": 0.5, "b": 1.0, "c": 0.5}}
    target = {"free": -3.0, "warm": -1.0, "in": {"a": -0.5, "b": 0.3, "c": 5.0}}

    def loss(hyper):
        return optax.tree.norm(optax.tree.sub(hyper, target), squared=True)

    result = tune(loss, start, runs=40, bounds={"in/a": (-1, None), "in": (0, 1)})
    expected = {"free": -3.0, "warm": np.zeros(2), "in": {"a": -0.5, "b": 0.3, "c": 1.0}}
    assert_close(result.best, expected, 0, 0.02)
    for run in result.history:
        assert run.hyper["warm"][0] >= 0 < run.hyper["warm"][1]
        assert 0 < run.hyper["in"]["c"] <= 1 >= run.hyper["in"]["b"]
    assert "best/in/c: 1\n" in str(result)


@pytest.mark.parametrize("seed", range(4))
def test_coordinates_invert_and_carry_the_gradient(seed):
    signed, gradient = (
        random_like([np.zeros(3)] * 4, seed),
        random_like([np.zeros(3)] * 4, seed + 9),
    )
    start = jax.device_get([np.exp(signed[0]), jax.nn.sigmoid(signed[1]), signed[2] - 3, signed[3]])
    space = Space(start, {"1": (0, 1), "3": (-9, 9)})
    assert_close(space.hyper(space.first), start)
    direction = np.random.default_rng(seed).normal(size=12)

    def value(position):
        return np.vdot(space.hyper(position), gradient)

    expected = finite_difference(value, space.first, direction)
    assert_close(space.slope(start, gradient) @ direction, expected, 1e-6)


def test_the_covariance_of_slopes_is_the_kernels_derivative():
    def kernel(x, y):
        r = jnp.sqrt(5 * jnp.square((x - y) / lengths).sum())
        return (1 + r + r * r / 3) * jnp.exp(-r)

    *points, lengths = np.random.default_rng(0).random((3, 2)) + 0.5
    found = surface._covariance(np.array(points), lengths)
    assert_close(found[2:4, 1], jax.grad(kernel)(*points))
    assert_close(found[2:4, 4:], jax.jacfwd(jax.grad(kernel), 1)(*points))


@pytest.mark.parametrize("entries", [1, 9], ids=["by a model", "by steps"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: (jnp.log(x) + 3) ** 2 + 0.02 * jnp.sin(1e6 * jnp.log(x)),
        lambda x: jnp.round(10 * (jnp.log(x) + 3) ** 2) / 10,
    ],
    ids=["ripples", "stairs"],
)
@pytest.mark.costly
def test_a_rough_loss_is_noticed_and_still_lowered(loss, entries):
    with pytest.warns(RuntimeWarning, match="meta-loss is rough"):
        result = tune(lambda x: loss(x.mean()), np.ones(entries), runs=30)
    assert result.is_rough
    assert result.value < 0.5


def test_it_resumes_and_extends(tmp_path, monkeypatch):
    expected, replace = tune(bowl, START, runs=8), files.replace

    def killed(path, text):
        if '"runs": 4' in text:
            raise KeyboardInterrupt
        replace(path, text)

    with monkeypatch.context() as patch:
        patch.setattr(files, "replace", killed)
        with pytest.raises(KeyboardInterrupt):
            tune(bowl, START, runs=6, directory=tmp_path)
    for runs in (6, 8, 5):
        found = tune(bowl, START, runs=runs, directory=tmp_path)
        assert_close(found.history, expected.history[:runs], 0, 0)
    before = contents(tmp_path)
    with count_compiles() as compiles:
        assert_identical(tune(bowl, START, runs=8, directory=tmp_path).best, expected.best)
    assert "jit(<lambda>)" not in compiles
    for train, start, bounds in [
        (lambda hyper: 2 * bowl(hyper), START, None),
        (bowl, START | {"rate": 0.2}, None),
        (bowl, START | {"more": 1.0}, None),
        (bowl, START, {"rate": (0, 1)}),
    ]:
        with pytest.raises(ValueError, match="holds another run"):
            tune(train, start, bounds=bounds, directory=tmp_path)
    assert contents(tmp_path) == before


def test_what_a_callback_or_a_hook_does_is_part_of_the_search(tmp_path):
    def run(target, factor):
        def train(x):
            wanted = jax.pure_callback(lambda: np.float64(target), jax.ShapeDtypeStruct((), float))
            return (mg.hooks.map_grad(x, lambda g: factor * g) - wanted) ** 2

        return tune(train, 1.0, runs=2, directory=tmp_path).value

    assert run(3, 1.0) == run(3, 1.0)
    with pytest.raises(ValueError, match="computed again, `train` has other values"):
        run(4, 1.0)
    with pytest.raises(ValueError, match=r"other numbers|rule has changed"):
        run(3, -1.0)


def test_a_first_guess_that_is_too_low_to_run(float32):
    def train(temperature):
        shares = jnp.exp(jnp.array([10.0, 9.0]) / temperature)
        return (shares[0] / shares.sum() - jax.nn.sigmoid(1.0)) ** 2

    assert_close(tune(train, 0.07, bounds=(0.01, 10), runs=30).best, 1.0, 0.1)


def test_at_a_bound_no_run_passes_it_or_comes_twice(float32):
    history = tune(lambda x: -x, 0.5, runs=12, bounds=(0, 0.99)).history
    tried = [float(run.hyper) for run in history]
    assert len(set(tried)) == len(tried)
    assert 0.9899 < max(tried) <= 0.99


def test_format_1_keeps_opening(tmp_path):
    """Never rewrite format_1/, which holds three runs."""
    directory = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    history = tune(bowl, START, runs=4, directory=directory).history
    assert_close([run.hyper["rate"] for run in history[:3]], [0.1, 0.0497, 0.0174], 0.01)
    assert_close([run[1:] for run in history], [jax.value_and_grad(bowl)(r[0]) for r in history])


@pytest.mark.parametrize(
    ("train", "start", "options", "error", "words"),
    [
        (bowl, START | {"steps": 3}, {}, TypeError, "start/steps is int64.*no gradient"),
        (bowl, START | {"rate": np.nan}, {}, ValueError, "start/rate is not finite"),
        (bowl, START, {"bounds": {"rat": (0, 1)}}, ValueError, "names 'rat'.*'rate'"),
        (bowl, START, {"bounds": {"rate": (1, 2)}}, ValueError, "start/rate is not within"),
        (bowl, START, {"bounds": {"rate": 1}}, TypeError, r"Pass `\(low, high\)`"),
        (bowl, START, {"runs": 0}, ValueError, "`runs` is 0"),
        (bowl, START, {"directory": "gs://a/b"}, ValueError, "URL"),
        (lambda x: x, np.ones(2), {}, ValueError, "must give a real scalar"),
        (lambda x: x * np.nan, 1.0, {"runs": 3}, FloatingPointError, "any of 3 runs"),
    ],
)
def test_mistakes(train, start, options, error, words):
    with pytest.raises(error, match=words):
        tune(train, start, **options)
