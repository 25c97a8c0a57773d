"""Label operations with what was chosen for them. Unlike a log, a label survives JAX's caches."""

import re
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias, get_args

import jax

Kind: TypeAlias = Literal["choice", "rewrite"]


def noted(text: str, kind: Kind = "choice") -> AbstractContextManager[None]:
    """Label the operations traced within."""
    return jax.named_scope(f"metagrad_{kind}[{text}]")


def read_notes(lowered: Any) -> dict[Kind, tuple[str, ...]]:
    """The distinct labels of each kind in a lowered program."""
    text, kinds = lowered.as_text(debug_info=True), get_args(Kind)
    found: Any = {
        k: tuple(dict.fromkeys(re.findall(rf"metagrad_{k}\[(.*?)\]", text))) for k in kinds
    }
    return found
