"""Lay a batch's rows end to end in a few lines of tokens, so that a step reads little padding.

Each row keeps its own positions and sees only itself, so the loss is that of the padded batch.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._finetuning.recipe import Recipe

_LEAST_SAVING = 0.1
_HIDDEN = -1e30
_NARROWEST, _MOST_ROWS = 16, 128


class Plan(NamedTuple):
    """By step and line, the row numbers in it, and then -1. The lines make `parts` of one size."""

    lines: np.ndarray
    lengths: np.ndarray  # of each row, up to its last learned token
    parts: int


def plan(
    can_pack: Callable[[np.ndarray], bool],
    rows: dict[str, np.ndarray],
    order: np.ndarray,
    row_bytes: int,
) -> Plan | None:
    """None if the rows stay padded, since packing would save too little or change the result."""
    lengths = _lengths(rows["mask"])
    lines = _lines_for(order, lengths, rows["mask"].shape[1])
    if lines is None or not can_pack(rows["ids"][lengths.argmax(), :-1]):
        return None
    parts = Recipe.parts(lines.shape[1], row_bytes)
    spare = [(0, 0), (0, -lines.shape[1] % parts), (0, 0)]
    return Plan(np.pad(lines, spare, constant_values=-1), lengths, parts)


def by_length(
    rows: dict[str, np.ndarray], token_bytes: int
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """For rows that each need a result of their own: batches as wide as a power of two."""
    lengths, most = _lengths(rows["mask"]), rows["mask"].shape[1]
    widths = np.minimum(most, 2 ** np.ceil(np.log2(np.maximum(lengths, _NARROWEST))).astype(int))
    for width in np.unique(widths[lengths > 0]):
        own = np.flatnonzero((widths == width) & (lengths > 0))
        size = _MOST_ROWS // min(_MOST_ROWS, Recipe.parts(_MOST_ROWS, width * token_bytes))
        cut = {
            k: x[:, : x.shape[1] - most + width] if x.ndim > 1 and k != "label" else x
            for k, x in rows.items()
        }
        for numbers in np.pad(own, (0, -len(own) % size), constant_values=-1).reshape(-1, size):
            taken = np.where(numbers < 0, own[0], numbers)
            yield numbers, {name: column[taken] for name, column in cut.items()}


def _lengths(mask: np.ndarray) -> np.ndarray:
    return (mask * np.arange(1, mask.shape[1] + 1)).max(1)


def _lines_for(order: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray | None:
    steps = [_first_fit(numbers[numbers >= 0], lengths, width) for numbers in order]
    count, most = max(map(len, steps)), max(len(line) for lines in steps for line in lines)
    if count > (1 - _LEAST_SAVING) * order.shape[1]:
        return None
    found = np.full((len(steps), count, most), -1, np.int32)
    for step, lines in zip(found, steps, strict=True):
        for row, line in zip(step, lines, strict=False):
            row[: len(line)] = line
    return found


def _first_fit(numbers: np.ndarray, lengths: np.ndarray, width: int) -> list[list[int]]:
    rooms, lines = np.full(len(numbers), width), [list[int]() for _ in numbers]
    for number in numbers[np.argsort(-lengths[numbers], kind="stable")]:
        line = (rooms >= lengths[number]).argmax()
        rooms[line] -= lengths[number]
        lines[line].append(number)
    return list(filter(None, lines))


def places(lines: jax.Array, lengths: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """For each token of these lines, its row or -1, and its position in that row."""
    sizes = jnp.where(lines < 0, 0, lengths[lines])
    ends, tokens = sizes.cumsum(1), jnp.arange(width)[None]
    slots = (tokens[..., None] >= ends[:, None, :-1]).sum(-1)
    rows, starts = (jnp.take_along_axis(x, slots, 1) for x in (lines, ends - sizes))
    is_real = tokens < ends[:, -1:]
    return jnp.where(is_real, rows, -1), jnp.where(is_real, tokens - starts, 0)


def inputs(ids: Any, rows: Any, positions: Any) -> dict[str, Any]:
    """The model's arguments for lines of tokens."""
    order = jnp.arange(ids.shape[1])
    is_seen = (rows[:, :, None] == rows[:, None]) & (order[:, None] >= order[None])[None]
    mask = jnp.where(is_seen, 0, _HIDDEN).astype(jnp.float32)[:, None]
    return {"input_ids": ids, "position_ids": positions, "attention_mask": mask}


def is_exact(model: Any, longest: np.ndarray) -> bool:
    """Whether the model gives a packed row what it gives that row alone. A recurrent one cannot."""
    import torch

    first = max(1, len(longest) // 8)
    rows = (np.arange(len(longest)) >= first).astype(int)
    positions = np.arange(len(longest)) - first * rows
    layouts = [(rows, positions, first), (0 * rows, np.arange(len(longest)), 0)]
    try:
        with torch.no_grad():
            for rows, positions, start in layouts:  # the second shows a sliding window
                given = inputs(longest[None], rows[None], positions[None])
                tensors = {name: torch.tensor(np.asarray(x)) for name, x in given.items()}
                tensors |= {name: tensors[name].long() for name in ("input_ids", "position_ids")}
                packed = model(**tensors, use_cache=False).logits[:, start:]
                alone = model(tensors["input_ids"][:, start:], use_cache=False).logits
                if not (packed - alone).abs().max() <= 1e-4 * alone.abs().max():
                    return False
    except Exception:  # it does not take such a mask, or such positions
        return False
    return True
