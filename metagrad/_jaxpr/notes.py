"""Label operations with what was chosen for them. Unlike a log, a label survives JAX's caches.

Only `plan` asks for labels, since they would fill a profile's names.
"""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeAlias, get_args

import jax

Kind: TypeAlias = Literal["choice", "rewrite"]

noting = jax.make_user_context(False)  # JAX keys its caches by this


def noted(text: str, kind: Kind = "choice") -> AbstractContextManager[None]:
    """Label the operations traced within."""
    return jax.named_scope(f"metagrad_{kind}[{text}]") if noting.value else nullcontext()


def read_notes(lowered: Any) -> dict[Kind, tuple[str, ...]]:
    """The distinct labels of each kind in a lowered program."""
    text, kinds = lowered.as_text(debug_info=True), get_args(Kind)
    found: Any = {
        k: tuple(dict.fromkeys(re.findall(rf"metagrad_{k}\[(.*?)\]", text))) for k in kinds
    }
    return found
