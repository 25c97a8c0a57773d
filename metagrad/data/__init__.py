"""Data to meta-learn on: sinusoids, N-way K-shot episodes of images, and files of texts."""

from metagrad.data._backbone import Backbone
from metagrad.data._classes import Classes, Splits, group, split
from metagrad.data._images import image, images
from metagrad.data._mnist import mnist
from metagrad.data._omniglot import omniglot
from metagrad.data._tasks import Mask, Task, episodes, sinusoids
from metagrad.data._texts import Texts, text_batches, texts

__all__ = [
    "Backbone",
    "Classes",
    "Mask",
    "Splits",
    "Task",
    "Texts",
    "episodes",
    "group",
    "image",
    "images",
    "mnist",
    "omniglot",
    "sinusoids",
    "split",
    "text_batches",
    "texts",
]
