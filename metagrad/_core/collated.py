"""Batches as a Hugging Face collator gives them: a mapping of tensors, whose length varies.

They are padded further on the right, as the collator would have, so that few shapes are compiled.
"""

import collections
import itertools
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from metagrad._checks import PyTree

Batch: TypeAlias = Mapping[str, Any]

_SHORTEST, _LOOK_AHEAD = 16, 8
_FILLS = {"labels": -100, "special_tokens_mask": 1}


def as_arrays(batch: PyTree) -> PyTree:
    """`batch`, with a dict for a `BatchEncoding`, and NumPy's arrays for PyTorch's tensors."""
    if (torch := sys.modules.get("torch")) is None and "transformers" not in sys.modules:
        return batch

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, collections.UserDict):
            return as_arrays(dict(leaf))
        return leaf.numpy(force=True) if torch and isinstance(leaf, torch.Tensor) else leaf

    is_plain = all(convert(leaf) is leaf for leaf in jax.tree.leaves(batch))
    return batch if is_plain else jax.tree.map(convert, batch)


def for_a_step(batch: PyTree) -> PyTree:
    """A collator's batch at the next of the lengths 16, 24, 32, 48 and so on. Others stay."""
    if (plain := as_arrays(batch)) is batch or not _is_tokens(plain):
        return plain
    if (pad := _pad_token(plain)) is None and "labels" not in _lengths(plain):
        return plain
    return _padded(plain, {name: _rounded(size) for name, size in _lengths(plain).items()}, pad)


def of_one_length(batches: Iterator[PyTree]) -> Iterator[PyTree]:
    """A stream's batches. If they are a collator's, all are read first and padded alike."""
    first = list(itertools.islice(batches, 1))
    if not (first and _is_tokens(as_arrays(first[0]))):
        yield from map(as_arrays, itertools.chain(first, batches))
        return
    may_vary = isinstance(first[0], collections.UserDict)
    copies = (jax.tree.map(np.array, as_arrays(x)) for x in itertools.chain(first, batches))
    ahead = list(itertools.islice(copies, _LOOK_AHEAD))
    if not may_vary and len({x["input_ids"].shape[1] for x in ahead}) == 1:
        yield from itertools.chain(ahead, copies)
        return
    widths, names, pad, count = collections.defaultdict(set), set[str](), None, 0
    with tempfile.TemporaryFile() as spool:
        for batch in itertools.chain(ahead, copies):
            pickle.dump(batch, spool)
            names |= _lengths(batch).keys()
            for name, value in batch.items():
                widths[name].add(np.shape(value)[1] if np.ndim(value) == 2 else 0)
            pad, count = _pad_token(batch) if pad is None else pad, count + 1
        longest = {name: max(widths[name]) for name in names}
        if len(widths["input_ids"]) > 1 and pad is None and "labels" not in names:
            raise ValueError(
                "The stream's batches vary in length, and none is padded on the right, so more "
                'padding may change the loss. Give the collator `padding="max_length"`.'
            )
        spool.seek(0)
        for _ in range(count):
            yield _padded(pickle.load(spool), longest, pad)


def _is_tokens(batch: Any) -> bool:
    """Whether a mask or labels can say that a token is padding."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get("input_ids"), np.ndarray):
        return False
    return batch["input_ids"].ndim == 2 and "attention_mask" in _lengths(batch)


def _lengths(batch: Batch) -> dict[str, int]:
    """Of each entry that has a value per token."""

    def is_per_token(name: str, value: Any) -> bool:
        if not isinstance(value, np.ndarray) or value.ndim != 2:
            return False
        if name == "labels":  # a row may also have several that are not of tokens
            is_copy = np.array_equal(value, batch.get("input_ids"))  # type: ignore[arg-type]
            return is_copy or "decoder_input_ids" in batch or bool((value == -100).any())
        return name.endswith(("_ids", "_mask", "_masks"))

    return {name: value.shape[1] for name, value in batch.items() if is_per_token(name, value)}


def _pad_token(batch: Batch) -> int | None:
    """If a row is padded on the right."""
    ends = batch["input_ids"][:, -1][batch["attention_mask"][:, -1] == 0]
    return int(ends[0]) if len(ends) else None


def _rounded(length: int) -> int:
    unit = max(_SHORTEST, 1 << length.bit_length()) // 4
    return max(_SHORTEST, -(-length // unit) * unit)


def _padded(batch: Batch, lengths: dict[str, int], pad: int | None) -> Batch:
    fills = _FILLS | {"input_ids": pad or 0}
    spare = {name: [(0, 0), (0, size - batch[name].shape[1])] for name, size in lengths.items()}
    longer = {k: np.pad(batch[k], x, constant_values=fills.get(k, 0)) for k, x in spare.items()}
    return dict(batch) | longer
