"""Exact, flat-cost meta-gradients for JAX: training is a pure function, so `jax.grad` works."""

from metagrad import (
    attribution,
    config,
    data,
    diagnostics,
    es,
    fewshot,
    forward,
    hooks,
    models,
    optim,
    plot,
    solvers,
    truncated,
)
from metagrad._core.implicit.minimum import implicit
from metagrad._core.implicit.roots import fixed_point, root
from metagrad._core.learner.learner import Learner
from metagrad._core.loop.feeds import Feed, each, repeat, stream
from metagrad._core.loop.unroll import unroll
from metagrad._core.plan import Plan, plan
from metagrad._core.state import Context, Info, Loss, State
from metagrad._core.tasks.map_tasks import map_tasks
from metagrad._core.tasks.ragged import Ragged, ragged
from metagrad._drivers.fit.driver import fit
from metagrad._drivers.fit.load import load
from metagrad._drivers.replay.driver import replay
from metagrad._drivers.tune.driver import Tuned, tune
from metagrad._store.manifest import settings_of

__version__ = "0.2.0"

__all__ = [
    "Context",
    "Feed",
    "Info",
    "Learner",
    "Loss",
    "Plan",
    "Ragged",
    "State",
    "Tuned",
    "attribution",
    "config",
    "data",
    "diagnostics",
    "each",
    "es",
    "fewshot",
    "fit",
    "fixed_point",
    "forward",
    "hooks",
    "implicit",
    "load",
    "map_tasks",
    "models",
    "optim",
    "plan",
    "plot",
    "ragged",
    "repeat",
    "replay",
    "root",
    "settings_of",
    "solvers",
    "stream",
    "truncated",
    "tune",
    "unroll",
]
