"""Show that a step costs the same however many came before it."""

import argparse
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax

import metagrad as mg
from benchmarks.timing import interleaved, seconds


def loss(layers: list[jax.Array], x: jax.Array, ctx: mg.Context | None) -> jax.Array:
    return jnp.square(jnp.tanh(x @ layers[0]) @ layers[1] - x).mean()


def problem(width: int) -> tuple[list[jax.Array], jax.Array]:
    *layers, x = jax.random.normal(jax.random.key(0), (3, width, width)) / width**0.5
    return layers, x


def meta_gradient(width: int, steps: int) -> tuple[Callable[[], object], int, int]:
    """A compiled meta-gradient, the characters in its program, and its working bytes."""

    def final_loss(rate: jax.Array, layers: list[jax.Array], x: jax.Array) -> jax.Array:
        learner = mg.Learner(loss, optax.adam(rate, eps=1e-3))
        state, _ = mg.unroll(learner.step, learner.init(layers), mg.repeat(x, steps))
        return learner.evaluate(state, x).loss

    args = jnp.float32(0.01 / steps), *problem(width)
    lowered = jax.jit(jax.grad(final_loss, (0, 1))).lower(*args)
    compiled = lowered.compile()
    memory = compiled.memory_analysis().temp_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*args)), len(lowered.as_text()), memory


def report_unrolls(width: int, lengths: tuple[int, ...], rounds: int) -> None:
    print(f"\n| steps, {2 * width**2:,} parameters | us per step | program, kB | memory, MB |")
    print("|--:|--:|--:|--:|")
    programs = {steps: meta_gradient(width, steps) for steps in lengths}
    times = interleaved({steps: program[0] for steps, program in programs.items()}, rounds)
    for steps, (_, size, memory) in programs.items():
        cost = 1e6 * times[steps] / steps
        print(f"| {steps:,} | {cost:.1f} | {size / 1e3:.0f} | {memory / 1e6:.2f} |")


def report_eager_steps(steps: int, rounds: int) -> None:
    learner, (layers, x) = mg.Learner(loss, optax.adam(1e-3)), problem(32)

    def time_each_step() -> list[float]:
        states = [learner.init(layers)]

        def step() -> None:
            states.append(jax.block_until_ready(learner.step(states.pop(), x)[0]))

        return [seconds(step) for _ in range(steps)]

    runs = [time_each_step() for _ in range(rounds)]
    early, late = (statistics.median(run[index] for run in runs) for index in (9, -1))
    print(
        f"\nOutside jit: step 10 takes {1e6 * early:.0f} us, and step {steps} {1e6 * late:.0f} us."
    )


def report_eager_against_jax(rounds: int) -> None:
    layers, x = problem(32)
    adam = optax.adam(1e-3)
    kept = mg.Learner(loss, adam)
    state = kept.init(layers)

    def by_hand() -> object:
        updates, moments = adam.update(jax.grad(loss)(layers, x, None), state.opt_state)
        return jax.block_until_ready((optax.apply_updates(layers, updates), moments))

    def anew() -> object:
        learner = mg.Learner(lambda *args: loss(*args), optax.adam(1e-3))
        return jax.block_until_ready(learner.step(state, x))

    runs = {"by hand": by_hand, "kept": lambda: jax.block_until_ready(kept.step(state, x))}
    interleaved(runs := runs | {"made anew": anew}, 1)
    times = ", ".join(f"{name} {1e3 * t:.2f} ms" for name, t in interleaved(runs, rounds).items())
    print(f"An eager step, by `jax.grad` and optax or by a Learner: {times}.")


def report_fit(steps: int, rounds: int) -> None:
    learner, (layers, x) = mg.Learner(loss, optax.adam(1e-3)), problem(128)
    start = learner.init(layers)
    scan = jax.jit(lambda state, x: lax.scan(lambda s, _: learner.step(s, x), state, length=steps))
    runs: dict[str, Callable[[], object]] = {
        "scan": lambda: jax.block_until_ready(scan(start, x)),
        "fit": lambda: mg.fit(learner.step, start, mg.repeat(x, steps), progress=False),
    }
    interleaved(runs, 1)
    times = interleaved(runs, rounds)
    print(f"fit takes {times['fit'] / times['scan']:.2f} times one scan of {steps:,} steps.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to show that it runs")
    quick = parser.parse_args().quick
    print(f"JAX {jax.__version__} on {jax.default_backend()}")
    if quick:
        report_unrolls(7, (50, 500), 1)
    else:
        report_unrolls(7, (500, 5000, 50_000, 1_000_000), 3)
        report_unrolls(64, (50, 500, 5000), 7)
    report_eager_steps(*(20, 2) if quick else (2000, 3))
    report_eager_against_jax(1 if quick else 7)
    report_fit(*(20, 1) if quick else (4000, 5))


if __name__ == "__main__":
    main()
