"""Settings that suit a process which runs one command and nothing else."""

import contextlib
import gc

import jax
import pooch

import metagrad as mg


def set_up() -> None:
    """Use every core, and keep compiled programs for the next run."""
    with contextlib.suppress(RuntimeError):  # under `runpy`, whose caller has set JAX up
        mg.config.use_cores()
        # Importing and tracing make millions of lasting objects, which each collection would walk.
        gc.set_threshold(50_000)
        if jax.config.values["jax_compilation_cache_dir"] is None:
            jax.config.update("jax_compilation_cache_dir", str(pooch.os_cache("metagrad/compiled")))
