import os
from pathlib import Path

import jax
import pytest

import metagrad as mg


@pytest.fixture(autouse=True)
def strict_jax():
    """Tests run in float64, and fail on a silent broadcast. Opt out with the `float32` fixture."""
    # Set globally, since a context manager would not reach the threads that run callbacks.
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    yield
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_numpy_rank_promotion", "allow")


@pytest.fixture
def float32(strict_jax):
    """JAX's default precision, as most users run it."""
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def optimised():
    """For the few tests that run for longer than they compile."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(params=[True, False], ids=["tuned", "untuned"])
def tuning(request):
    with mg.config.tuning(request.param):
        yield


@pytest.fixture(params=[(), ("jax_custom_vjp3", "jax_remat3")], ids=["default", "new-forms"])
def jax_options(request):
    """With these options, a `custom_vjp` and a checkpoint are traced to other primitives."""
    before = {name: getattr(jax.config, name) for name in request.param}
    for name in before:
        jax.config.update(name, True)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("METAGRAD_DATA")
    if not folder or not (Path(folder) / "omniglot").is_dir():
        pytest.skip("needs the real data sets: set METAGRAD_DATA to a folder that holds omniglot/")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """The folders of an untrained language model and of an encoder."""
    pytest.importorskip("transformers", reason="needs the `torch` extra")
    from tests._finetuning import tiny

    return {
        kind: tiny.save(tmp_path_factory.mktemp(kind), kind) for kind in ("language", "encoder")
    }
