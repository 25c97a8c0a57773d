"""Every meta-gradient estimator on the same three problems: error, time and memory.

python -m benchmarks.speed.estimators [--quick] [--figures DIR]
"""

import argparse
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import metagrad as mg
from metagrad import diagnostics, es, forward, plot, solvers

FEATURES, ROWS, SEGMENTS, PAIRS = 8, 64, 10, 128
LOG_DECAYS = np.linspace(-7.0, -5.0, FEATURES)

Estimator = Callable[[jax.Array, jax.Array], jax.Array]  # (meta, key) -> gradient


@dataclasses.dataclass(frozen=True)
class Problem:
    """Tune one weight decay per input feature, for the validation error after gradient descent."""

    name: str
    hidden: int  # 0 for a linear model
    rate: float
    steps: int
    sigma: float  # of the ES perturbations

    @functools.cached_property
    def _arrays(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        x = rng.normal(size=(2, ROWS, FEATURES))
        y = np.sin(2 * x[..., 0]) + x[..., 1] * x[..., 2] / 2 + 0.3 * rng.normal(size=(2, ROWS))
        width = max(self.hidden, 1)
        first = rng.normal(size=(FEATURES, width))
        start = [first, rng.normal(size=width) / width**0.5] if self.hidden else [first]
        return jax.tree.map(np.float32, {"x": x, "y": y, "start": start})

    def error(self, params: list[jax.Array], split: int) -> jax.Array:
        features = self._arrays["x"][split] @ params[0]
        outputs = jnp.tanh(features) @ params[1] if self.hidden else features[:, 0]
        return optax.log_cosh(outputs, self._arrays["y"][split]).mean()

    def objective(self, meta: jax.Array, params: list[jax.Array]) -> jax.Array:
        return self.error(params, 0) + jnp.exp(meta) @ (params[0] ** 2).sum(1)

    def learner(self, meta: jax.Array, first_order: bool = False) -> mg.Learner:
        return mg.Learner(
            lambda params, batch, ctx: self.objective(meta, params),
            optax.sgd(self.rate),
            first_order=first_order,
        )

    def reset(self, meta: jax.Array, key: Any = None) -> mg.State:
        return self.learner(meta).init(self._arrays["start"])

    def train(self, meta: jax.Array, first_order: bool = False, **options: Any) -> Any:
        step, feed = self.learner(meta, first_order).step, mg.repeat(None, self.steps)
        return mg.unroll(step, self.reset(meta), feed, **options)[0].params

    def segment(self, meta: jax.Array, state: mg.State, key: Any) -> tuple[mg.State, jax.Array]:
        feed = mg.repeat(None, self.steps // SEGMENTS)
        state, _ = mg.unroll(self.learner(meta).step, state, feed)
        return state, jnp.where(state.step == self.steps, self.error(state.params, 1), 0)

    def loss(self, meta: jax.Array, key: Any = None, **options: Any) -> jax.Array:
        return self.error(self.train(meta, **options), 1)

    def plain_loss(self, meta: jax.Array) -> jax.Array:
        """The same in plain JAX and in the dtype of `meta`, for the references."""

        def step(params: Any, _: None) -> tuple[Any, None]:
            grads = jax.grad(self.objective, 1)(meta, params)
            return optax.tree.add_scale(params, -self.rate, grads), None

        start = optax.tree.cast(self._arrays["start"], meta.dtype)
        return self.error(lax.scan(step, start, length=self.steps)[0], 1)


PROBLEMS = [
    Problem("converged", hidden=0, rate=0.5, steps=1000, sigma=0.1),
    Problem("unconverged", hidden=32, rate=0.05, steps=200, sigma=0.1),
    Problem("chaotic", hidden=32, rate=1.0, steps=400, sigma=1.0),
]


def estimators(problem: Problem) -> dict[str, Estimator]:
    def unrolled(**options: Any) -> Estimator:
        return jax.grad(functools.partial(problem.loss, **options))

    def implicit(solver: solvers.Solver) -> Estimator:
        def loss(meta: jax.Array, key: jax.Array) -> jax.Array:
            objective = functools.partial(problem.objective, meta)
            return problem.error(mg.implicit(objective, problem.train(meta), solver=solver), 1)

        return jax.grad(loss)

    def over_an_episode(method: Any) -> Estimator:
        def estimate(meta: jax.Array, key: jax.Array) -> jax.Array:
            def call(carried: Any, key: jax.Array) -> Any:
                return jax.grad(method, has_aux=True)(meta, carried, key)[::-1]

            return lax.scan(call, method.init(meta, key), jax.random.split(key, SEGMENTS))[1].sum(0)

        return estimate

    swarm: dict[str, Any] = {"pairs": PAIRS, "sigma": problem.sigma}
    pes = es.Persistent(problem.reset, problem.segment, segments=SEGMENTS, **swarm)
    return {
        'unroll, `checkpoints="off"`': unrolled(checkpoints="off"),
        "unroll": unrolled(),
        "unroll, `checkpoints=30`": unrolled(checkpoints=30),
        "`jax.jacfwd`": jax.jacfwd(problem.loss),
        "`forward.Online`": over_an_episode(forward.Online(problem.reset, problem.segment)),
        "`truncate`, last tenth": unrolled(truncate=problem.steps // 10),
        "`first_order`": unrolled(first_order=True),
        "implicit, `cg()`": implicit(solvers.cg()),
        "implicit, `minres()`": implicit(solvers.minres()),
        "implicit, `dense()`": implicit(solvers.dense()),
        "implicit, `neumann(20)`": implicit(solvers.neumann(20, step_size=problem.rate)),
        "`es.antithetic`": jax.grad(es.antithetic(problem.loss, **swarm)),
        "`es.Persistent`": over_an_episode(pes),
    }


def references(problem: Problem, samples: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The exact gradient; the slope of a plane fitted at the ES scale; that slope's error."""
    with jax.enable_x64(True):
        exact = jax.jit(jax.grad(problem.plain_loss))(LOG_DECAYS.copy())
    offsets = problem.sigma * np.random.default_rng(1).normal(size=(samples, FEATURES))
    values = jax.jit(lambda points: lax.map(problem.plain_loss, points, batch_size=16))(
        np.float32(LOG_DECAYS + offsets)
    )
    design = np.column_stack([offsets, np.ones(samples)])
    plane, squares, *_ = np.linalg.lstsq(design, np.asarray(values, np.float64))
    doubt = np.sqrt(FEATURES * squares[0]) / (samples * problem.sigma) / np.linalg.norm(plane[:-1])
    return np.asarray(exact), plane[:-1], float(doubt)


def measure(estimator: Estimator, repeats: int) -> tuple[np.ndarray, float, int, bool]:
    """A row of estimates per key, the least time, the working memory, and whether it warned."""
    meta, keys = jnp.asarray(np.float32(LOG_DECAYS)), jax.random.split(jax.random.key(0), repeats)
    compiled = jax.jit(estimator).lower(meta, keys[0]).compile()
    estimates, seconds = [], []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for key in list(keys):
            start = time.perf_counter()
            estimates.append(np.asarray(compiled(meta, key), np.float64))
            seconds.append(time.perf_counter() - start)
        jax.effects_barrier()
    warned = any(warning.category is solvers.ConvergenceWarning for warning in caught)
    memory: Any = compiled.memory_analysis()
    return np.array(estimates), min(seconds), memory.temp_size_in_bytes, warned


def relative_error(estimates: np.ndarray, reference: np.ndarray) -> str:
    errors = np.linalg.norm(estimates - reference, axis=1) / np.linalg.norm(reference)
    error = np.median(errors)
    if np.isnan(error):
        return "NaN"
    return f"{error:.2f}" if 0.01 <= error < 100 else f"{error:.0e}"


def report(problem: Problem, names: list[str] | None, samples: int, repeats: int) -> None:
    exact, plane, doubt = references(problem, samples)
    _, training, memory, _ = measure(problem.loss, repeats)
    print(
        f"\n{problem.name}: {problem.steps} steps. Training alone takes {1e3 * training:.2f} ms "
        f"and {memory / 1e3:.0f} kB. The exact gradient has length {np.linalg.norm(exact):.2g}, "
        f"and the smoothed {np.linalg.norm(plane):.2g} (standard error {doubt:.0%}).\n\n"
        "| estimator | error, exact | error, smoothed | time / training | memory, kB |\n"
        "|---|--:|--:|--:|--:|"
    )
    for name, estimator in estimators(problem).items():
        if names is None or name in names:
            estimates, seconds, memory, warned = measure(estimator, repeats)
            print(
                f"| {name}{' (warns)' * warned} | {relative_error(estimates, exact)} "
                f"| {relative_error(estimates, plane)} | {seconds / training:.1f} "
                f"| {memory / 1e3:,.0f} |",
                flush=True,
            )


def draw(problems: list[Problem], folder: Path) -> None:
    """What the diagnostics say of each problem."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    meta = jnp.asarray(np.float32(LOG_DECAYS))
    for problem in problems:
        path = diagnostics.trajectory(
            problem.learner(meta).step,
            problem.reset(meta),
            mg.repeat(None, problem.steps),
            lambda state, _, problem=problem: problem.error(state.params, 1),  # type: ignore[misc]
        )
        plot.trajectory(path, left, label=problem.name)
        plot.smoothness(diagnostics.smoothness(problem.loss, meta), right, label=problem.name)
    left.set_ylim(1e-7, 1e4)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "diagnostics.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small run of three estimators")
    parser.add_argument("--figures", type=Path, metavar="DIR", help="draw the diagnostics instead")
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.default_backend()}, float32")
    problems = [dataclasses.replace(PROBLEMS[0], steps=100)] if args.quick else PROBLEMS
    if args.figures:
        draw(problems, args.figures)
    elif args.quick:
        report(problems[0], ["unroll", "implicit, `cg()`", "`es.antithetic`"], 64, 2)
    else:
        for problem in problems:
            report(problem, None, 4096, 5)


if __name__ == "__main__":
    main()
