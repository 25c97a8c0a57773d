"""Use a Flax, Equinox or PyTorch model as parameters, state and a pure function."""

from metagrad.models._attention import attention
from metagrad.models._lora import lora
from metagrad.models._split import SplitModel, split

__all__ = ["SplitModel", "attention", "lora", "split"]
