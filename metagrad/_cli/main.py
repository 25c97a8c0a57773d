"""Parse the command line, run a command, and turn failures into plain messages."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from metagrad._cli import classify, recipes, sinusoid
from metagrad._cli.training import Run

_LARGEST_INT = 2**31 - 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return the exit status."""
    flags = vars(_parser().parse_args(argv))
    command = flags.pop("command")
    out = flags["out"] = (flags["out"] or _default_out(command, flags)).expanduser()
    try:
        print(_run(command, flags))
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    print(f"Wrote metrics.json and {command}.png to {out}")
    return 0


def _run(command: str, flags: dict[str, Any]) -> str:
    def take(record: type[Any]) -> Any:
        return record(**{field.name: flags.pop(field.name) for field in dataclasses.fields(record)})

    if command == "sinusoid":
        return sinusoid.regress(recipes.from_flags(recipes.REGRESSION, flags), take(Run), **flags)
    recipe = recipes.from_flags(recipes.CLASSIFICATION, flags)
    run = classify.omniglot if command == "omniglot" else classify.images
    return run(recipe, take(Run), take(classify.Problem), **flags)


def _default_out(command: str, flags: dict[str, Any]) -> Path:
    parts = [
        flags["folder"].resolve().stem if command == "images" else command,
        flags.get("network"),
        flags["method"],
        f"{flags['ways']}way" if "ways" in flags else None,
        f"{flags['shots']}shot",
        flags.get("validate") and "validate",
        str(flags["seed"]),
    ]
    return Path("runs", "-".join(filter(None, parts)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m metagrad", description="Meta-train a few-shot model, and test it."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> Callable[..., Any]:
        return commands.add_parser(name, help=summary, description=summary).add_argument

    flag = add("sinusoid", "Regress sine waves from a few points. Needs no data.")
    _number(flag, "--shots", 1, 10, "support points per task")
    _add_common(flag, recipes.REGRESSION, sinusoid.STEPS, 1000)

    flag = add("omniglot", "Classify new handwritten characters from a few examples of each.")
    where = "the data folder; what is missing is downloaded ($METAGRAD_DATA, then your cache)"
    flag("--data", dest="folder", type=Path, metavar="DIR", help=where)
    _add_classifying(flag, "fc", 4000)

    flag = add("images", "Classify new classes of your own images from a few examples of each.")
    flag("folder", type=Path, help="a folder, zip or tar archive with a sub-folder per class")
    _number(flag, "--size", 1, 28, "the side that images are scaled to")
    _number(
        flag, "--depth", 1, None, "how many levels of folders name a class, if there are several"
    )
    _add_classifying(flag, "conv", 1000)
    return parser


def _add_classifying(flag: Callable[..., Any], network: str, episodes: int) -> None:
    kinds = "fully connected or convolutional (%(default)s)"
    flag("--network", choices=list(classify.STEPS), default=network, help=kinds)
    _number(flag, "--ways", 2, 5, "classes per task")
    _number(flag, "--shots", 1, 1, "support images per class")
    _number(flag, "--queries", 1, None, "query images per class (as many as --shots)")
    flag("--validate", action="store_true", help="score on held-out training classes, for tuning")
    steps = ", ".join(f"{steps} for {name}" for name, steps in classify.STEPS.items())
    _add_common(flag, recipes.CLASSIFICATION, steps, episodes)


def _add_common(flag: Callable[..., Any], methods: Any, steps: object, episodes: int) -> None:
    flag("--method", choices=list(methods), default="maml", help="(%(default)s)")
    _number(flag, "--steps", 1, None, f"meta-training steps ({steps})")
    _number(flag, "--seed", 0, 0, "random seed")
    where = "where to save the run and its results; a run found there is resumed (in runs/)"
    flag("--out", type=Path, metavar="DIR", help=where)
    _number(flag, "--save-every", 1, 500, "steps between saves")
    _number(flag, "--episodes", 2, episodes, "held-out tasks to test on")
    _number(flag, "--tasks", 1, None, "tasks per meta-training step (by method)")
    _number(flag, "--inner-steps", 1, None, "steps of adaptation in meta-training (by method)")
    _number(flag, "--test-steps", 0, None, "steps of adaptation in the test (by method)")
    flag("--inner-rate", type=_positive, metavar="X", help="the rate of adaptation (by method)")
    flag("--outer-rate", type=_positive, metavar="X", help="Adam's rate (by method)")


def _number(
    flag: Callable[..., Any], name: str, least: int, default: int | None, text: str
) -> None:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= _LARGEST_INT):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {_LARGEST_INT}"
            )
        return int(text)

    suffix = "" if default is None else f" ({default})"
    flag(name, type=parse, default=default, metavar="N", help=text + suffix)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
