"""Keep the files of one command out of another's `--out`."""

import re
from pathlib import Path

# What only that command leaves. The others tell themselves apart by the settings in run.json.
_FEW_SHOT = "sinusoid, omniglot or images"
_MARKS = {
    _FEW_SHOT: ["run.json"],
    "attribute": ["kept/replay.json", "replay/replay.json", "scores.npy"],
    "select": ["replay/round-*", "pooled/round-*", "pool/pool.json", "selected.jsonl"],
    "mix": ["rounds/round-*"],
}
_ALSO_WRITTEN = {
    "attribute": ["model", "report.html", "scores.jsonl", "sources.json"],
    "mix": ["weights.json"],
}


def require_local(path: Path, flag: str) -> Path:
    """`path` with the home folder filled in. A URL has lost one of its slashes by now."""
    if re.match(r"[a-zA-Z][\w+.-]+:[/\\]", str(path)):
        raise ValueError(f"{flag} is the URL {path}. Pass a local or a mounted path.")
    return path.expanduser()


def require_own(out: Path, command: str) -> None:
    """Refuse a folder that holds the run or the results of another command."""
    if out.is_file():
        raise ValueError(f"{out} is a file, but --out needs a directory. Choose another.")
    own = command if command in _MARKS else _FEW_SHOT
    owners = [name for name, marks in _MARKS.items() if any(any(out.glob(x)) for x in marks)]
    if others := [name for name in owners if name != own]:
        raise ValueError(f"{out} holds a run of {others[0]}. Give {command} another --out.")
    for name in ["metrics.json", *_ALSO_WRITTEN.get(own, ())]:
        if not owners and (out / name).exists():
            raise ValueError(f"{out} holds a {name} of something else. Choose another --out.")


def begin_results(out: Path, command: str) -> None:
    """Before the first of several files: a stop must not leave them beside older figures."""
    require_own(out, command)
    (out / "metrics.json").unlink(missing_ok=True)
