"""Tasks to meta-learn on: sinusoids, and N-way K-shot episodes of Omniglot or your own data."""

from metagrad.data._classes import Classes, Splits, group, split
from metagrad.data._images import images
from metagrad.data._mnist import mnist
from metagrad.data._omniglot import omniglot
from metagrad.data._tasks import Task, episodes, sinusoids

__all__ = [
    "Classes",
    "Splits",
    "Task",
    "episodes",
    "group",
    "images",
    "mnist",
    "omniglot",
    "sinusoids",
    "split",
]
