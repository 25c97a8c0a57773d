"""Few-shot methods behind one interface, each a short composition of the core."""

from metagrad.fewshot._evaluation import Score, evaluate
from metagrad.fewshot._imaml import IMAML
from metagrad.fewshot._maml import ANIL, MAML, FirstOrderMAML, MetaSGD, Reptile
from metagrad.fewshot._maml_plus_plus import MAMLPlusPlus
from metagrad.fewshot._method import Method
from metagrad.fewshot._prototypes import ProtoNet
from metagrad.fewshot._ridge import Ridge

__all__ = [
    "ANIL",
    "IMAML",
    "MAML",
    "FirstOrderMAML",
    "MAMLPlusPlus",
    "MetaSGD",
    "Method",
    "ProtoNet",
    "Reptile",
    "Ridge",
    "Score",
    "evaluate",
]
