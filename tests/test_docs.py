"""The code in the README and docs/ runs, and their links lead somewhere."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from metagrad._cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = {
    "peers": r"^import (higher|torchopt)",
    "torch": r"^import transformers",
    "data": r"data\.(omniglot|mnist)\(",
}


def fenced(page):
    """The language and the code of each block, padded to keep its line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield match[1], "\n" * text.count("\n", 0, match.start(2)) + match[2]


def need_of(code):
    return next((need for need, sign in NEEDS.items() if re.search(sign, code, re.M)), None)


def examples(need):
    """For each page, its Python blocks that need this."""
    for page in PAGES:
        if blocks := [c for kind, c in fenced(page) if kind == "python" and need_of(c) == need]:
            yield pytest.param(page, blocks, id=page.name)


@pytest.fixture
def run(float32, tmp_path, monkeypatch):
    jax.config.update("jax_numpy_rank_promotion", "allow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_NTASKS", raising=False)

    def run(page, blocks):
        namespace = {"__name__": __name__}
        for block in blocks:
            exec(compile(block, str(page), "exec"), namespace)

    return run


@pytest.mark.parametrize(("page", "blocks"), list(examples(None)))
@pytest.mark.costly
def test_the_examples_run(page, blocks, run):
    run(page, blocks)


@pytest.mark.parametrize(("page", "blocks"), list(examples("data")))
@pytest.mark.costly
def test_the_examples_on_real_data_run(page, blocks, real_data, run):
    run(page, blocks)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "blocks"), list(examples("torch")))
def test_the_examples_on_hugging_face_models_run(page, blocks, run):
    pytest.importorskip("transformers", reason="needs the `torch` extra")
    # From the top, as a reader would: no block may rebind a name that a later one needs.
    run(page, [code for kind, code in fenced(page) if kind == "python"])


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torchopt"), reason="needs the `peers` extra")
@pytest.mark.parametrize(("page", "blocks"), list(examples("peers")))
def test_the_pytorch_examples_run(page, blocks):
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_no_block_escapes_the_tests(page):
    """Commands take minutes, so tests/_cli and .ci/run run them at a smaller size."""
    ci = (ROOT / ".ci" / "run").read_text()
    for kind, code in fenced(page):
        assert kind in ("python", "sh", "text")
        for command in re.split(r"&&|\n", code) if kind == "sh" else []:
            match shlex.split(command, comments=True):
                case ["python", "-m", "metagrad", *flags]:
                    main._parser(flags).parse_args(flags)
                case ["python", "-m", module, *_]:
                    assert f"python -m {module} " in ci
                case ["pip", "install", *_, target]:
                    extras = re.findall(r"\w+", target)
                    assert all(re.search(rf"pip install .*\[.*{x}.*\]", ci) for x in extras)
                case [program, *_]:
                    assert re.search(rf"^[^#]* {program} |^ *{program} ", ci, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
