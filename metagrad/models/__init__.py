"""Use a Flax Linen, Flax NNX or Equinox model as parameters, state and a pure function."""

from metagrad.models._attention import attention
from metagrad.models._split import SplitModel, split

__all__ = ["SplitModel", "attention", "split"]
