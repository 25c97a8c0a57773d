"""What a hook costs: to create after 50,000 others, and at each step of a meta-gradient."""

import gc
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import metagrad as mg
from benchmarks.timing import seconds
from metagrad.hooks import GradHook, map_grad

HOOKS, SAMPLE, STEPS, REPEATS = 50_000, 200, 200, 9


def early_and_late(use: Callable[[GradHook], object]) -> tuple[float, float]:
    """The time to create and use a hook, among the first and the last of many live ones."""
    live: list[GradHook] = []

    def create_and_use() -> None:
        live.append(GradHook(lambda cotangents: None))
        use(live[-1])

    def sample() -> float:
        return statistics.median(seconds(create_and_use) for _ in range(SAMPLE))

    early = sample()
    live.extend(GradHook(lambda cotangents: None) for _ in range(HOOKS - 2 * SAMPLE))
    return early, sample()


def meta_gradient(hook: Callable[[jax.Array], jax.Array]) -> Callable[[], object]:
    x = jax.random.normal(jax.random.key(0), (64, 128))
    learner = mg.Learner(lambda w, x, ctx: (jnp.tanh(x @ hook(w)) ** 2).mean(), optax.sgd(0.1))

    @jax.jit
    @jax.grad
    def run(w: jax.Array) -> jax.Array:
        state, _ = mg.unroll(learner.step, learner.init(w), mg.repeat(x, STEPS))
        return (state.params**2).sum()

    start = jnp.eye(128)
    return lambda: (run(start).block_until_ready(), jax.effects_barrier())


def report_creation() -> None:
    uses: dict[str, Callable[[GradHook], object]] = {
        "create": lambda hook: None,
        "create and fire, without jit": lambda hook: jax.grad(hook)(1.0),
    }
    for name, use in uses.items():
        use(GradHook(lambda cotangents: None))
        gc.collect()
        gc.disable()
        try:
            runs = [early_and_late(use) for _ in range(3)]
        finally:
            gc.enable()
        early, late = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: first {early * 1e6:.2f} us, last {late * 1e6:.2f} us, {late / early:.2f}x")


def report_steps() -> None:
    runs = {
        "no hook": meta_gradient(lambda w: w),
        "map_grad": meta_gradient(lambda w: map_grad(w, lambda g: jnp.clip(g, -1, 1))),
        "GradHook": meta_gradient(GradHook(lambda cotangents: None)),
    }
    rounds = [[seconds(run) for run in runs.values()] for _ in range(1 + REPEATS)][1:]
    medians = [statistics.median(times) / STEPS for times in zip(*rounds, strict=True)]
    for name, median in zip(runs, medians, strict=True):
        print(f"{name}: {median * 1e6:.0f} us per step, {median / medians[0]:.2f}x")


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.default_backend()}")
    report_creation()
    report_steps()
