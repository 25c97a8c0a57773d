"""The public names are those in public_api.txt.

After changing the API, run `python tests/test_public_api.py` to write the file again.
"""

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
