"""How cost grows with a model's layers and leaves, with the rows of the data, and with padding."""

import argparse
import gzip
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad as mg
from benchmarks.timing import interleaved, seconds


def _tenfold(what: str, run: Callable[[int], Any], small: int) -> None:
    run(small + 1)  # so that no import is counted
    times = [seconds(lambda n=n: jax.block_until_ready(run(n))) for n in (small, 10 * small)]  # type: ignore[misc]
    ratio = times[1] / times[0]
    print(f"{what}: {times[0]:.1f} s for {small:,}, and {ratio:.1f} times that for {10 * small:,}.")


def layers(quick: bool) -> None:
    from benchmarks.speed.language import Run, llama

    def first_gradient(count: int) -> jax.Array:
        run = Run(llama(count, 32, 64), 3, 4, 8, lora=8)
        return mg.attribution.influence(
            run.train, lambda x: run.error(x, run.queries(1)[0]), run.count
        )

    _tenfold(
        "To the first meta-gradient of a Llama with LoRA, by layers",
        first_gradient,
        1 if quick else 4,
    )


def leaves(quick: bool) -> None:
    def replay(count: int) -> Any:
        def make(rate: jax.Array) -> tuple[Any, mg.State]:
            def loss(params: list[jax.Array], x: jax.Array, ctx: mg.Context) -> jax.Array:
                return jnp.stack(
                    [jnp.square(jnp.tanh(leaf * x) - 1).mean() for leaf in params]
                ).sum()

            learner = mg.Learner(loss, optax.adam(rate))
            return learner.step, learner.init([np.full(16, n / count) for n in range(count)])

        with tempfile.TemporaryDirectory() as folder:
            run = make, 0.01, mg.each(np.linspace(1, 2, 10)), lambda state: state.params[0].sum()
            return mg.replay(*run, directory=folder, progress=False)

    _tenfold("`replay` with a directory, by leaves", replay, 5 if quick else 50)


def rows(quick: bool) -> None:
    def influence(count: int, **options: Any) -> jax.Array:
        x = jnp.asarray(np.random.default_rng(0).normal(size=(count, 128)), jnp.float32)

        def train(weights: jax.Array) -> jax.Array:
            learner = mg.Learner(
                lambda w, i, _: (weights[i] * (x[i] - w) ** 2).mean(), optax.sgd(0.1)
            )
            feed = mg.each(np.arange(count // 32 * 32).reshape(-1, 32))
            return mg.unroll(learner.step, learner.init(jnp.zeros(128)), feed)[0].params

        return mg.attribution.influence(train, options.pop("measure"), x.shape, **options)

    for kind, measure in {"one measurement": jnp.sum, "four": lambda w: w[:4]}.items():
        what = f"`influence` with a weight per token and {kind}, by rows"
        _tenfold(what, lambda n, f=measure: influence(n, measure=f), 256 if quick else 10_240)  # type: ignore[misc]


def padding(quick: bool) -> None:
    """Needs `gsm8k/train.jsonl.gz` in `$METAGRAD_DATA`, and downloads distilgpt2."""
    with gzip.open(Path(os.environ["METAGRAD_DATA"], "gsm8k", "train.jsonl.gz"), "rt") as file:
        found = [json.loads(next(file)) for _ in range(8 if quick else 64)]

    def job_of(texts: list[str], length: int) -> Any:
        options: dict[str, Any] = {"lora": 8, "epochs": 1, "batch_size": len(texts) // 2}
        return mg.attribution.Finetuning(
            "distilbert/distilgpt2", mg.data.Texts(texts), max_length=length, **options
        )

    texts = [f"{row['question']}\n{row['answer']}" for row in found]
    uneven = job_of(texts, 512)
    mean = round(uneven.encode(uneven.texts)["mask"].sum(1).mean())
    jobs = {"uneven": uneven, "equal": job_of([text * 8 for text in texts], mean)}
    runs: dict[str, Callable[[], object]] = {
        name: lambda job=job: jax.block_until_ready(job.train(jnp.ones(len(texts))))  # type: ignore[misc]
        for name, job in jobs.items()
    }
    interleaved(runs, 1)
    times = interleaved(runs, 1)
    print(
        f"Rows of up to {uneven.shape[1]} tokens take {times['uneven'] / times['equal']:.2f} times "
        f"as long to train on as rows that all have their mean of {mean}."
    )


def main() -> None:
    parts = {part.__name__: part for part in (layers, leaves, rows, padding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="what to run")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to show that it runs")
    args = parser.parse_args()
    mg.config.use_cores()
    for name in args.only:
        parts[name](args.quick)


if __name__ == "__main__":
    main()
