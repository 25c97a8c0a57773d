"""`tune` against random search and Optuna's TPE, chosen on validation data and scored on test data.

    python -m benchmarks.published.tuning [--only mnist noisy omniglot] [--seeds 5] [--quick]

All sides start from one random first guess, and search the same ranges. With 2 hyperparameters,
`tune` has 20 runs and the others 20 or 200. With many, it has 60, they get the wall time that it
took, and each side pays for its own compiling.
"""

import argparse
import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optuna

import metagrad as mg

Hyper = dict[str, Any]
Data = tuple[jax.Array, jax.Array]
STEPS, BATCH, ROWS, RUNS = 200, 50, 2000, 20
RANGES = {
    "rate": (1e-4, 10.0),
    "decay": (1e-6, 1.0),
    "schedule": (0.1, 10.0),
    "layer rates": (0.1, 10.0),
    "layer decays": (0.1, 10.0),
    "scales": (0.3, 3.0),
    "weights": (0.01, 10.0),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """An MLP's training. `more` has the sizes of the factors that the large search adds."""

    data: str
    widths: tuple[int, ...]
    activation: Callable[[jax.Array], jax.Array]
    optimizer: optax.GradientTransformation
    more: dict[str, int]

    def loss_after(self, hyper: Hyper, splits: list[Data], key: jax.Array, split: int) -> jax.Array:
        """Train on the first split, and take the cross-entropy on another."""
        (x, y), layers = splits[0], len(self.widths) - 1
        rates, decays, scales = (
            hyper.get(name, jnp.ones(layers)) for name in ("layer rates", "layer decays", "scales")
        )
        knots, weights = hyper.get("schedule", jnp.ones(2)), hyper.get("weights", jnp.ones(len(x)))

        def losses(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
            for depth, (kernel, bias) in enumerate(params):
                x = (self.activation(x) if depth else x) @ kernel + bias
            return optax.softmax_cross_entropy_with_integer_labels(x, y)

        def loss(params: Any, rows: jax.Array, ctx: mg.Context) -> jax.Array:
            sizes = jnp.stack([jnp.square(kernel).sum() for kernel, _ in params])
            penalty = hyper["decay"] * decays @ sizes / 2
            return (weights[rows] * losses(params, x[rows], y[rows])).mean() + penalty

        def rates_at(step: jax.Array) -> Any:
            factor = jnp.interp(step, jnp.linspace(0, STEPS, len(knots)), knots)
            return [(hyper["rate"] * factor * (1 - step / STEPS) * rate,) * 2 for rate in rates]

        order, *keys = jax.random.split(key, layers + 1)
        start = [
            (scale * jax.random.normal(key, (n, m)) / n**0.5, jnp.zeros(m))
            for key, scale, n, m in zip(keys, scales, self.widths, self.widths[1:], strict=False)
        ]
        learner = mg.Learner(loss, optax.chain(self.optimizer, mg.optim.scale_by_rates(rates_at)))
        rows = jax.random.permutation(order, STEPS * BATCH).reshape(STEPS, BATCH) % len(x)
        state, _ = mg.unroll(learner.step, learner.init(start), mg.each(rows))
        return losses(state.params, *splits[split]).mean()


PROBLEMS = {
    "MNIST, tanh MLP, momentum": Problem(
        "mnist",
        (196, 64, 10),
        jnp.tanh,
        optax.trace(0.9),
        {"schedule": 16, "layer rates": 2, "layer decays": 2, "scales": 2},
    ),
    "MNIST with 40% random labels, linear": Problem(
        "noisy", (196, 10), jnp.tanh, optax.trace(0.5), {"weights": ROWS}
    ),
    "100 Omniglot characters, ReLU MLP, Adam": Problem(
        "omniglot",
        (196, 64, 64, 64, 100),
        jax.nn.relu,
        optax.scale_by_adam(eps_root=1e-8),
        {"schedule": 8, "layer rates": 4, "layer decays": 4, "scales": 4},
    ),
}


def load(name: str) -> list[Data]:
    """Training, validation and test data, at 14x14."""
    if name == "omniglot":
        drawings = mg.data.omniglot(size=14).train[:100].reshape(100, 20, -1)
        parts = jnp.split(drawings, [10, 15], axis=1)
        return [(x.reshape(-1, 196), jnp.arange(100).repeat(x.shape[1])) for x in parts]
    digits = mg.data.mnist(validation=ROWS)
    splits = [
        (x[:n].reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196), y[:n])
        for (x, y), n in [(digits.train, ROWS), (digits.validation, None), (digits.test, None)]
    ]
    if name == "noisy":
        rng, (x, y) = np.random.default_rng(0), splits[0]
        splits[0] = x, jnp.where(rng.random(ROWS) < 0.4, rng.integers(10, size=ROWS), y)
    return splits


def drawn(rng: np.random.Generator, shapes: dict[str, tuple[int, ...]]) -> Hyper:
    return {
        name: np.exp(rng.uniform(*np.log(RANGES[name]), shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def at_random(train: Any, start: Hyper, seed: int, goes_on: Callable[[int], bool]) -> Any:
    """Each run's value and hyperparameters."""
    rng, runs = np.random.default_rng([seed, 1]), [(float(train(start)), start)]
    while goes_on(len(runs)):
        hyper = drawn(rng, {name: x.shape for name, x in start.items()})
        runs.append((float(train(hyper)), hyper))
    return runs


def by_tpe(train: Any, start: Hyper, seed: int, goes_on: Callable[[int], bool]) -> Any:
    study, runs = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
    study.enqueue_trial(
        {f"{name} {i}": float(x) for name, xs in start.items() for i, x in enumerate(xs.flat)}
    )
    while not runs or goes_on(len(runs)):
        trial, hyper = study.ask(), {}
        for name, xs in start.items():
            found = [
                trial.suggest_float(f"{name} {i}", *RANGES[name], log=True) for i in range(xs.size)
            ]
            hyper[name] = np.array(found, np.float32).reshape(xs.shape)
        runs.append((float(train(hyper)), hyper))
        study.tell(trial, np.nan_to_num(runs[-1][0], nan=np.inf))
    return runs


def contest(problem: Problem, splits: list[Data], seed: int, is_large: bool) -> dict[str, Any]:
    """Each side's test loss and runs, and the seconds of `tune`."""
    key, start = jax.random.key(seed), drawn(np.random.default_rng(seed), {"rate": (), "decay": ()})
    if is_large:
        start |= {name: np.ones(size, np.float32) for name, size in problem.more.items()}

    def train(hyper: Hyper, splits: list[Data] = splits, key: jax.Array = key) -> jax.Array:
        return problem.loss_after(hyper, splits, key, 1)

    jax.clear_caches()
    began = time.perf_counter()
    bounds = {name: RANGES[name] for name in start}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        tuned = mg.tune(
            train, start, runs=3 * RUNS if is_large else RUNS, bounds=bounds, progress=False
        )
    seconds, began = time.perf_counter() - began, time.perf_counter()
    compiled = jax.jit(train).lower(start, splits, key).compile()
    left = seconds - (time.perf_counter() - began)
    found = {"tune": [(run.value, run.hyper) for run in tuned.history]}
    for name, search in {"random": at_random, "TPE": by_tpe}.items():
        end = time.perf_counter() + left

        def goes_on(runs: int, end: float = end) -> bool:
            return time.perf_counter() < end if is_large else runs < 10 * RUNS

        found[name] = search(lambda hyper: compiled(hyper, splits, key), start, seed, goes_on)
        if not is_large:
            found[f"{name}, {RUNS} runs"] = found[name][:RUNS]
    test = jax.jit(lambda hyper, splits: problem.loss_after(hyper, splits, key, 2))
    best = {
        name: min(runs, key=lambda run: np.nan_to_num(run[0], nan=np.inf))[1]
        for name, runs in found.items()
    }
    sides = {name: (float(test(best[name], splits)), len(found[name])) for name in found}
    return {"sides": sides, "seconds": seconds, "is_rough": tuned.is_rough}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="one seed, with many hyperparameters")
    names = [problem.data for problem in PROBLEMS.values()]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    flags = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for name, problem in PROBLEMS.items():
        if problem.data not in flags.only:
            continue
        splits = load(problem.data)
        for is_large in [True] if flags.quick else [False, True]:
            seeds = range(1 if flags.quick else flags.seeds)
            results = [contest(problem, splits, seed, is_large) for seed in seeds]
            count = 2 + is_large * sum(problem.more.values())
            seconds = np.mean([result["seconds"] for result in results])
            rough = sum(result["is_rough"] for result in results)
            print(f"\n{name}: {count} hyperparameters; tune took {seconds:.1f} s; rough in {rough}")
            print("| side | test loss | runs | seeds on which tune is lower |\n|---|--:|--:|--:|")
            ours = np.array([result["sides"]["tune"][0] for result in results])
            for side in results[0]["sides"]:
                losses, runs = np.array([result["sides"][side] for result in results]).T
                spread = f"{losses.mean():.4f} ± {losses.std():.4f}"
                print(f"| {side} | {spread} | {runs.mean():.0f} | {(ours < losses).sum()} |")


if __name__ == "__main__":
    main()
