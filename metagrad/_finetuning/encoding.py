"""Turn rows of text into a model's padded inputs."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from metagrad._finetuning import turns
from metagrad._finetuning.labels import Labels
from metagrad.data import Texts

_ROWS_AT_ONCE = 10_000


class _Row(NamedTuple):
    ids: list[int]  # for a language model one more than the others, since the first is only read
    counts: list[bool]
    is_cut: bool
    types: list[int] | None = None


@dataclasses.dataclass(frozen=True)
class Encoder:
    """From texts to rows of tokens. `labels` is None for a language model."""

    tokenizer: Any
    labels: Labels | None
    max_length: int
    words: int  # in the embedding
    padding: int

    def __call__(self, texts: Texts, *, to_max_length: bool = False) -> dict[str, np.ndarray]:
        """`ids`, the `mask` of those that count, the `label`, and whether each row was `cut`."""
        self._require_form(texts)
        rows, extra = list(self._rows(texts)), self.labels is None
        width = self.max_length if to_max_length else max(1, *(len(row.counts) for row in rows))
        found = {
            "ids": _padded([row.ids for row in rows], width + extra, self.padding, np.int32),
            "mask": _padded([row.counts for row in rows], width, False, bool),
            "label": self.labels(texts) if self.labels else np.zeros(len(texts), np.int32),
            "cut": np.array([row.is_cut for row in rows]),
        }
        if any(row.types for row in rows):
            found["types"] = _padded([row.types or [] for row in rows], width, 0, np.int32)
        if len(beyond := np.argwhere(found["ids"] >= self.words)):
            token = self.tokenizer.decode(found["ids"][*beyond[0]])
            raise ValueError(
                f"Row {beyond[0][0]}, counting from 0, has the token {token!r}, which is not among "
                f"the model's {self.words:,}. Call `resize_token_embeddings` before saving it."
            )
        return found

    def pieces(self, texts: Texts, row: int) -> list[str]:
        """A row's text, cut where each of its scored positions ends. The rest comes last."""
        (found,), pair = self._rows(texts[[row]]), texts.text_pair and [texts.text_pair[row]]
        text, options = texts.text[row], self._options(self.max_length)
        if not self.tokenizer.is_fast:  # it knows no offsets
            return [*map(self.tokenizer.decode, found.ids[self.labels is None :]), ""]
        if _has_turns(texts):
            text, adds_special_tokens, *_ = turns.tokens_of(self.tokenizer, texts, row)
            options["add_special_tokens"] = adds_special_tokens
        if not self.labels:
            options["max_length"] += 1
        spans = self.tokenizer([text], pair, return_offsets_mapping=True, **options)
        shifts = [(len(text) + 1) * (part == 1) for part in spans.sequence_ids()]
        reach = np.maximum.accumulate(
            [0, *(np.reshape(spans["offset_mapping"], (-1, 2))[:, 1] + shifts)]
        )
        is_first_read = not self.labels and found.ids[:1] == spans["input_ids"][0][:1]
        ends = [0, *reach[1 + is_first_read :][: len(found.counts)].astype(int)]
        text = "\n".join([text, *(pair or ())])
        return [text[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]

    def _require_form(self, texts: Texts) -> None:
        if self.labels and _has_turns(texts):
            raise ValueError(
                "The rows are chats or prompts, but the model is not a causal language model. "
                "Choose one that is, or give the rows a `text` and a `label`."
            )
        if not self.labels and texts.text_pair is not None:
            raise ValueError(
                "The rows have a `text_pair`, which only a classifier reads. For a language "
                "model, pass `--columns prompt=text completion=text_pair`."
            )

    def _rows(self, texts: Texts) -> Iterator[_Row]:
        if _has_turns(texts):
            yield from (self._of_turns(texts, row) for row in range(len(texts)))
            return
        for begin in range(0, len(texts), _ROWS_AT_ONCE):
            part = slice(begin, begin + _ROWS_AT_ONCE)
            inputs = list(texts.text[part]), texts.text_pair and list(texts.text_pair[part])
            longer = self.tokenizer(*inputs, **self._options(self.max_length + 2))["input_ids"]
            cut = self.tokenizer(*inputs, **self._options(self.max_length)) if self.labels else {}
            for n, text in enumerate(inputs[0]):
                if not text:
                    yield _Row([] if self.labels else [start_of(self.tokenizer)], [], False)
                elif self.labels:
                    ids = cut["input_ids"][n]
                    types = cut.get("token_type_ids") if inputs[1] else None
                    is_cut = len(longer[n]) > self.max_length
                    yield _Row(ids, [True] * len(ids), is_cut, types and types[n])
                else:
                    yield self._of_passage(longer[n])

    def _of_passage(self, ids: list[int]) -> _Row:
        """It gets a start token if it has none, so that the first word is predicted too."""
        start = start_of(self.tokenizer)
        whole = ids if ids[:1] == [start] else [start, *ids]
        kept = whole[: self.max_length + 1]
        return _Row(kept, [True] * (len(kept) - 1), len(whole) > len(kept))

    def _of_turns(self, texts: Texts, row: int) -> _Row:
        tokens = turns.tokens_of(self.tokenizer, texts, row)
        last = np.flatnonzero([True, *tokens.is_learned[1 : self.max_length]])[-1]
        is_cut = len(tokens.ids) > self.max_length
        return _Row(tokens.ids[: last + 1], tokens.is_learned[1 : last + 1], is_cut)

    def _options(self, length: int) -> dict[str, Any]:
        return {"add_special_tokens": bool(self.labels), "truncation": True, "max_length": length}


def start_of(tokenizer: Any) -> int:
    """The token that comes before a passage."""
    known = tokenizer.bos_token_id, tokenizer.eos_token_id
    return next((token for token in known if token is not None), 0)


def _has_turns(texts: Texts) -> bool:
    return texts.prompt is not None or texts.messages is not None


def _padded(rows: list[list[Any]], width: int, fill: Any, dtype: Any) -> np.ndarray:
    found = np.full((len(rows), width), fill, dtype)
    for padded, row in zip(found, rows, strict=True):
        padded[: len(row)] = row
    return found
