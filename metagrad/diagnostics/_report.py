"""Reports as text."""

import textwrap
from collections.abc import Sequence


def page(summary: str, rows: Sequence[Sequence[str]]) -> str:
    """A paragraph above a table, whose first column is set left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in rows
    ]
    paragraph = textwrap.fill(summary, 96, break_on_hyphens=False, break_long_words=False)
    return "\n".join([paragraph, "", *lines]).rstrip()


def some_of(names: Sequence[str]) -> str:
    """The first few distinct names."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more


def blaming(operation: str | None) -> str:
    """A sentence on where a NaN comes from, with a space after it, if that is known."""
    return f"It comes from {operation}, which has no finite value or slope there. " * bool(
        operation
    )
