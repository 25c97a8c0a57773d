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
    return "\n".join([textwrap.fill(summary, 96, break_on_hyphens=False), "", *lines]).rstrip()


def some_of(names: Sequence[str]) -> str:
    """The first few distinct names."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more
