import jax
import pytest


@pytest.fixture(autouse=True)
def broadcasting(strict_jax):
    """The libraries' own layers broadcast across ranks."""
    jax.config.update("jax_numpy_rank_promotion", "allow")
