"""How much each training example moves a measurement, and whether that predicts retraining.

The derivative by each example's weight is exact. It predicts the effect of dropping a few percent
of the data if training is smooth and repeats itself (Ilyas and Engstrom 2025, arXiv 2504.16430).
"""

from metagrad._finetuning.finetuning import Finetuning
from metagrad.attribution._candidates import candidates
from metagrad.attribution._check import Retraining, check
from metagrad.attribution._influence import influence
from metagrad.attribution._kept import KeptRun
from metagrad.attribution._mixture import Mixture, mixture
from metagrad.attribution._pick import pick
from metagrad.attribution._report import report
from metagrad.attribution._select import select

__all__ = [
    "Finetuning",
    "KeptRun",
    "Mixture",
    "Retraining",
    "candidates",
    "check",
    "influence",
    "mixture",
    "pick",
    "report",
    "select",
]
