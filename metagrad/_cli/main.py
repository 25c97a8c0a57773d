"""Parse the command line, run a command, and turn failures into plain messages."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

import metagrad as mg
from metagrad._cli import (
    attribute,
    backbone,
    classify,
    mix,
    predict,
    pretrained,
    recipes,
    select,
    sinusoid,
)
from metagrad._cli.out import require_local, require_own
from metagrad._cli.training import Run

_LARGEST_INT = 2**31 - 1
_ASSUME_SAME = "resume the run in --out even if it cannot be shown to be this one"
_ON_TEXT: dict[str, Any] = {
    "attribute": attribute.attribute,
    "select": select.select,
    "mix": mix.mix,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    flags = vars(_parser(argv).parse_args(argv))
    command = flags.pop("command")
    unsupported = (TypeError,) if command in _ON_TEXT else ()  # an operation of the user's model
    try:
        if command == "predict":
            for line in predict.predict(**flags):
                print(line)
            return 0
        if command not in _ON_TEXT:
            _fill_in(command, flags)
        out = flags["out"] = require_local(flags["out"] or _default_out(command, flags), "--out")
        require_own(out, command)
        if command in _ON_TEXT:
            with jax.default_matmul_precision(pretrained.PRECISIONS[flags["precision"]]):
                print(_ON_TEXT[command](**flags))
        else:
            print(_run(command, flags))
            print(f"Wrote metrics.json and {command}.png to {out}")
    except (ValueError, OSError, FloatingPointError, ImportError, *unsupported) as error:
        message = str(error).replace("`assume_same=True`", "--assume-same")
        print(f"error: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    return 0


def _fill_in(command: str, flags: dict[str, Any]) -> None:
    """The defaults that depend on --backbone."""
    defaults: dict[str, Any] = {"method": "maml"}
    if command != "sinusoid":
        defaults["network"] = "fc" if command == "omniglot" else "conv"
    if flags.get("backbone"):
        defaults = {"method": next(iter(backbone.RECIPES)), "network": "backbone"}
        names = "network", "size", "inner_steps", "test_steps", "inner_rate"
        if given := [name.replace("_", "-") for name in names if flags[name] is not None]:
            raise ValueError(f"--{given[0]} has no meaning with --backbone. Leave it out.")
        if flags["method"] not in (None, *backbone.RECIPES):
            raise ValueError(f"With --backbone, --method is {' or '.join(backbone.RECIPES)}.")
    defaults |= {"size": 28} if command == "images" else {}
    flags |= {name: value for name, value in defaults.items() if flags[name] is None}


def _run(command: str, flags: dict[str, Any]) -> str:
    def take(record: type[Any]) -> Any:
        return record(**{field.name: flags.pop(field.name) for field in dataclasses.fields(record)})

    if command == "sinusoid":
        return sinusoid.regress(recipes.from_flags(recipes.REGRESSION, flags), take(Run), **flags)
    defaults = recipes.for_classes(flags["network"], mg.settings_of(flags["out"]))
    recipe = recipes.from_flags(backbone.RECIPES if flags.get("backbone") else defaults, flags)
    run = classify.omniglot if command == "omniglot" else classify.images
    return run(recipe, take(Run), take(classify.Problem), **flags)


def _default_out(command: str, flags: dict[str, Any]) -> Path:
    parts = [
        flags["folder"].resolve().stem if command == "images" else command,
        Path(flags["backbone"]).name if flags.get("backbone") else flags.get("network"),
        flags["method"],
        f"{flags['ways']}way" if "ways" in flags else None,
        f"{flags['shots']}shot",
        flags.get("validate") and "validate",
        str(flags["seed"]),
    ]
    return Path("runs", "-".join(filter(None, parts)))


def _parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m metagrad",
        description="Meta-train a few-shot model, or attribute and choose a pretrained one's data.",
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
    frozen = "a Hugging Face vision model, such as facebook/dinov2-small; use one for photographs"
    flag("--backbone", metavar="NAME_OR_FOLDER", help=frozen)
    _number(flag, "--size", 1, None, "the side that images are scaled to (28)")
    levels = "how many levels of folders name a class, if there are several"
    _number(flag, "--depth", 1, None, levels)
    _add_classifying(flag, "conv", 1000)

    flag = add("predict", "Classify images from a few examples of each class.")
    flag("--backbone", metavar="NAME_OR_FOLDER", help="a vision model, in place of RUN_DIR")
    # argparse cannot leave out the first of two positional arguments that lie apart.
    if not any(word.startswith("--b") for word in argv):
        flag("run_dir", type=Path, metavar="RUN_DIR", help="the --out of `images` or `omniglot`")
    where = "a folder or archive with a sub-folder of examples per class"
    flag("--support", type=Path, required=True, metavar="FOLDER", help=where)
    flag("images", type=Path, nargs="+", metavar="IMAGE", help="the images to classify")
    _number(flag, "--size", 1, None, "the --size of training, for a run that does not say it")
    _number(flag, "--depth", 1, None, levels)

    flag = add("attribute", "Score how much each training row helps or harms each query.")
    _add_finetuning(flag)
    flag("--queries", type=Path, required=True, metavar="FILE", help="the rows to explain")
    _number(flag, "--check", 3, None, "retrain this many times, each without 5%% of the rows")
    flag("--mean", action="store_true", help="score the queries' mean loss, for the price of one")
    flag("--by", metavar="COLUMN", help="also add the scores up by this column")

    flag = add("select", "Keep the rows of --train, or of a --pool, that most help a target file.")
    _add_finetuning(flag)
    flag("--target", type=Path, required=True, metavar="FILE", help="the rows to do well on")
    flag("--keep", type=_share, default=0.5, metavar="X", help="the share to keep (%(default)s)")
    flag("--pool", type=Path, metavar="FILE", help="rows to add to --train, of any number")
    draw = "of the draw from --pool; 0 takes the best scores, which are often too much alike (1)"
    flag("--temperature", type=_not_negative, metavar="X", help=draw)

    flag = add("mix", "Learn the share of training that each source should get.")
    _add_finetuning(flag)
    flag("--by", required=True, metavar="COLUMN", help="the column that names a row's source")
    flag("--target", type=Path, required=True, metavar="FILE", help="the rows to do well on")
    _number(flag, "--rounds", 2, 8, "meta-gradients to take; a finished run can be given more")
    return parser


def _add_finetuning(flag: Callable[..., Any]) -> None:
    flag("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face model")
    kinds = "rows with `messages`, `prompt` and `completion`, or `text` (and `label`)"
    flag("--train", type=Path, required=True, metavar="FILE", help=kinds)
    names = "the file's own names for those, as in prompt=question completion=answer"
    flag("--columns", type=_pair, nargs="+", metavar="ROLE=NAME", help=names)
    where = "where to save the run and its results; a run found there is resumed"
    flag("--out", type=Path, required=True, metavar="DIR", help=where)
    flag("--assume-same", action="store_true", help=_ASSUME_SAME)
    _number(flag, "--lora", 1, None, "train adapters of this rank, in place of all the weights")
    _number(flag, "--epochs", 1, None, "passes over the rows (by their number)")
    _number(flag, "--batch-size", 1, None, "rows per step (by their number)")
    _number(flag, "--max-length", 3, 128, "tokens to keep of each row")
    flag("--rate", type=_positive, metavar="X", help="the peak learning rate (by --optimizer)")
    _number(flag, "--seed", 0, 0, "random seed")
    kinds = "smooth is made for scores that predict well; the others train as PyTorch would"
    flag("--optimizer", choices=["smooth", "adamw", "sgd"], default="smooth", help=kinds)
    flag("--weight-decay", type=float, metavar="X", help="of all but biases and norms (0)")
    flag("--clip", type=_positive, metavar="X", help="the largest norm of a gradient")
    flag("--warmup", type=float, metavar="X", help="a share of the steps, or their number (0.25)")
    flag("--schedule", choices=["linear", "cosine", "constant"], help="after the warm-up (linear)")
    flag("--adam-eps", type=_positive, metavar="X", help="a larger one is smoother (1e-8)")
    flag("--lora-alpha", type=_positive, metavar="X", help="as in peft (the rank)")
    flag("--lora-targets", nargs="+", metavar="NAME", help="the layers to adapt (all-linear)")
    kinds = "of products on an accelerator; less is faster, and the scores are less exact (full)"
    flag("--precision", choices=list(pretrained.PRECISIONS), default="full", help=kinds)


def _add_classifying(flag: Callable[..., Any], network: str, episodes: int) -> None:
    flag("--network", choices=list(classify.STEPS), help=f"dense or convolutional ({network})")
    _number(flag, "--ways", 2, 5, "classes per task")
    _number(flag, "--shots", 1, 1, "support images per class")
    _number(flag, "--queries", 1, None, "query images per class (as many as --shots)")
    flag(
        "--validate",
        action="store_true",
        help="score on held-out training classes, and keep the best",
    )
    steps = ", ".join(f"{steps} for {name}" for name, steps in classify.STEPS.items())
    _add_common(flag, recipes.CLASSIFICATION, steps, episodes)


def _add_common(flag: Callable[..., Any], methods: Any, steps: object, episodes: int) -> None:
    flag("--method", choices=list(methods), help="(maml, or ridge with --backbone)")
    _number(flag, "--steps", 1, None, f"meta-training steps ({steps})")
    _number(flag, "--seed", 0, 0, "random seed")
    where = "where to save the run and its results; a run found there is resumed (in runs/)"
    flag("--out", type=Path, metavar="DIR", help=where)
    flag("--assume-same", action="store_true", help=_ASSUME_SAME)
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


def _not_negative(text: str) -> float:
    return 0.0 if text.strip("0.") == "" and "0" in text else _positive(text)


def _pair(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    if not (role and name):
        raise argparse.ArgumentTypeError(f"{text!r} is not a role and a name, as in text=review")
    return role, name


def _share(text: str) -> float:
    if _positive(text) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share of at most 1, such as 0.5")
    return float(text)
