"""The public names are those in public_api.txt, and include those of every release in released/.

After adding to the API, run `python tests/test_public_api.py` to write the file again.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import metagrad
from metagrad._cli import main

SNAPSHOT = Path(__file__).with_name("public_api.txt")
OPAQUE = (metagrad.Feed, metagrad.Ragged)  # only their makers build them
SPECIAL = {"__bool__", "__call__", "__enter__", "__len__"}
# A default may change only if every program still gets the same answer.
CHANGED_DEFAULTS = {("metagrad.Learner", "mixed_mode"): ("False", "'auto'")}


def public(module=metagrad):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}", value


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("metagrad")]
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name in SPECIAL}
    found = ((name, getattr(kind, name)) for name in sorted(names))
    return [(n, value) for n, value in found if callable(value) or isinstance(value, property)]


def spelled(function):
    """A signature without annotations, whose spelling depends on the versions installed."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters]
    return str(inspect.Signature(bare))


def lines():
    for name, value in public():
        if not inspect.isclass(value):
            yield name + spelled(value)
            continue
        is_built_by_users = value not in OPAQUE and not issubclass(value, Exception)
        yield name + (spelled(value) if is_built_by_users else "")
        if is_built_by_users and dataclasses.is_dataclass(value):
            yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name[0] != "_")
        for member, found in members(value):
            yield f"{name}.{member}{spelled(found) if callable(found) else ''}"
    flags = set(re.findall(r'"(--[a-z-]+)"', inspect.getsource(main)))
    yield from (f"python -m metagrad {flag}" for flag in sorted(flags))


def parameters(line):
    """Per parameter of a line: its position or None, whether it has a keyword, and its default."""
    spec = ast.parse(f"def f({line.partition('(')[2] or ')'}: pass").body[0].args
    ordered = [*spec.posonlyargs, *spec.args]
    defaults = [None] * (len(ordered) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    found = {
        arg.arg: (i if arg in ordered else None, arg not in spec.posonlyargs, d and ast.unparse(d))
        for i, (arg, d) in enumerate(zip([*ordered, *spec.kwonlyargs], defaults, strict=True))
    }
    stars = {"*": spec.vararg, "**": spec.kwarg}
    return found | {star: (None, False, "()") for star, arg in stars.items() if arg}


def breaks(released, current):
    """Each way in which a call that fitted the `released` lines may not fit the `current` ones."""
    by_name = {line.partition("(")[0]: line for line in current}
    for line in released:
        name = line.partition("(")[0]
        if name not in by_name or ("(" in line) != ("(" in by_name[name]):
            yield f"{name} is gone"
            continue
        old, new = parameters(line), parameters(by_name[name])
        yield from (f"{name} lost {arg}" for arg in old if arg not in new)
        for arg, (position, has_keyword, default) in new.items():
            was_at, had_keyword, was = old.get(arg, (None, False, None))
            if arg not in old and default is None:
                yield f"{name} now needs {arg}"
            if was_at not in (None, position) or had_keyword > has_keyword:
                yield f"{name} takes {arg} in another way"
            if was not in (None, default) and CHANGED_DEFAULTS.get((name, arg)) != (was, default):
                yield f"{name} has another default for {arg}"


@pytest.mark.parametrize(
    "released", [*SNAPSHOT.parent.glob("released/*/public_api.txt")], ids=lambda p: p.parent.name
)
def test_no_released_name_is_removed_or_narrowed(released):
    assert list(breaks(released.read_text().splitlines(), lines())) == []


@pytest.mark.parametrize(
    ("line", "is_a_break"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4, **rest)", False),
        ("f(a=0, b=1, c=2, **rest)", False),
        ("g(a, b=1, *, c=2, **rest)", True),
        ("f(a, b=1, **rest)", True),
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b, *, c=2, **rest)", True),
        ("f(a, b=2, *, c=2, **rest)", True),
        ("f(a, *, b=1, c=2, **rest)", True),
        ("f(a, /, b=1, *, c=2, **rest)", True),
        ("f(a, d=3, b=1, *, c=2, **rest)", True),
        ("f(a, b=1, *, c=2, d, **rest)", True),
    ],
)
def test_what_counts_as_a_break(line, is_a_break):
    assert any(breaks(["f(a, b=1, *, c=2, **rest)"], [line])) == is_a_break


def test_the_signatures_are_those_of_the_snapshot():
    assert list(lines()) == SNAPSHOT.read_text().splitlines(), __doc__


@pytest.mark.parametrize(("name", "value"), list(public()), ids=[name for name, _ in public()])
def test_every_name_has_a_docstring_with_an_example(name, value):
    assert ">>> " in value.__doc__
    for member, found in members(value) if inspect.isclass(value) else []:
        assert member in SPECIAL or inspect.getdoc(found), member


def test_the_reference_shows_every_module():
    page = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    modules = {name.rpartition(".")[0] for name, _ in public()}
    assert set(re.findall(r"^::: (\S+)", page, re.MULTILINE)) == modules


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines()))
