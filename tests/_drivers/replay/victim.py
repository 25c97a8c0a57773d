"""A replay that saves and prints a line after each step, for test_resume.py to kill."""

import sys
import time

import jax

from metagrad._drivers.replay import run
from tests._drivers.replay import problems


def save_at_once(seconds):
    print(flush=True)
    time.sleep(0.01)  # or a whole pass is over before the kill arrives
    return 0


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    run._next_save = save_at_once
    problems.replay(sys.argv[1], checkpoints=2, group=2)
