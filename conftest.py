"""The tests compile thousands of tiny programs and time none of them, so they compile cheaply."""

import collections
import gc
import importlib.util
import os

import jax
import pytest

gc.set_threshold(100_000, 20, 20)  # each full collection walks all that JAX has cached
jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU
if not importlib.util.find_spec("transformers"):  # the `torch` extra is optional
    collect_ignore = ["metagrad/models/_torch", "tests/models/torch", "tests/_finetuning"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--thin", action="store_true", help="run every third case of each test")
    parser.addoption("--optimised", action="store_true", help="compile as users do")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--optimised"):
        return
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__[:2] == (0, 10):  # later releases refuse the first flag
        cheap = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{cheap} {os.environ.get('XLA_FLAGS', '')}"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    if config.getoption("--thin"):
        items[:] = [item for of_test in cases.values() for item in of_test[::3]]
        return
    for of_test in cases.values():
        for number, item in enumerate(of_test, 1):
            if number % 6 and item.get_closest_marker("costly"):
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Many tests lower to the same program. A folder per worker, so none reads a torn entry."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
