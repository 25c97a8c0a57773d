"""What a classifier's head predicts, how labels become its targets, and its loss."""

import dataclasses
import functools
import re
from typing import Any, Self

import jax
import numpy as np
import optax

from metagrad.data import Texts

# As a Hugging Face config names them.
ONE_CLASS, CLASSES = "single_label_classification", "multi_label_classification"
NUMBERS = "regression"
_MOST_CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class Labels:
    """A head's outputs. If it is the model's own, a label may name one by number or in any case."""

    kind: str
    names: list[str]
    is_own: bool
    has_flags: bool = False  # a list has a 0 or a 1 for each class, and does not name classes

    @classmethod
    def of_model(cls, config: Any, texts: Texts) -> Self | None:
        """The head that a model has, if the labels fit it."""
        names = [config.id2label[number] for number in range(config.num_labels)]
        kind = config.problem_type or (NUMBERS if len(names) == 1 else ONE_CLASS)
        found = [label for label in _labels_of(texts) if label != ""]
        labels = cls(kind, names, True, kind == CLASSES and _are_flags(found, len(names)))
        return labels if all(labels._target(x) is not None for x in found) else None

    @classmethod
    def of_texts(cls, texts: Texts) -> Self:
        """A new head: for lists of classes, for fractions, or for one class in each row."""
        found = [label for label in _labels_of(texts) if label != ""]
        if any(isinstance(label, list) for label in found):
            numbered = list(map(str, range(len(found[0]))))
            if len(numbered) > 1 and _are_flags(found, len(numbered)):
                return cls(CLASSES, numbered, False, has_flags=True)
            rows = [_numbers(x, len(numbered)) for x in found]
            if all(x is not None for x in rows) and (np.array(rows) % 1).any():
                return cls(NUMBERS, numbered, False)
            return cls(CLASSES, _classes({x for label in found for x in _listed(label)}), False)
        if (values := _numbers(found, len(found))) is not None and (values % 1).any():
            return cls(NUMBERS, ["value"], False)
        return cls(ONE_CLASS, _classes(set(found)), False)

    def __call__(self, texts: Texts) -> np.ndarray:
        """Each row's target."""
        blank = 0 if self.kind == ONE_CLASS else np.zeros(len(self.names))
        targets = []
        for row, label in enumerate(_labels_of(texts)):
            if (target := blank if label == "" else self._target(label)) is None:
                wanted = "a number" if self.kind == NUMBERS else f"one of {self.names[:10]}"
                wanted = "a 0 or a 1 for each class" if self.has_flags else wanted
                raise ValueError(
                    f"Row {row}, counting from 0, has the label {label!r}, which is not {wanted}. "
                    "Spell it as the training rows do."
                )
            targets.append(target)
        return np.array(targets, np.int32 if self.kind == ONE_CLASS else np.float32)

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Each row's, as the model itself would compute them."""
        if self.kind == ONE_CLASS:
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        if self.kind == NUMBERS:
            return optax.squared_error(logits, targets).mean(1)
        return optax.sigmoid_binary_cross_entropy(logits, targets).mean(1)

    def _target(self, label: Any) -> Any:
        count = len(self.names)
        if self.kind == NUMBERS:
            return _numbers(_listed(label), count)
        if self.has_flags:
            return _numbers(label, count, {0, 1})
        if isinstance(label, list) and self.kind == ONE_CLASS:
            return None
        known = [self._numbered.get(x.casefold() if self.is_own else x) for x in _listed(label)]
        if None in known:
            return None
        return known[0] if self.kind == ONE_CLASS else np.isin(np.arange(count), known)  # type: ignore[arg-type]

    @functools.cached_property
    def _numbered(self) -> dict[str, int]:
        if not self.is_own:
            return {name: number for number, name in enumerate(self.names)}
        by_name = {name.casefold(): number for number, name in enumerate(self.names)}
        return {str(number): number for number in range(len(self.names))} | by_name


def _are_flags(labels: list[Any], count: int) -> bool:
    return all(_numbers(label, count, {0, 1}) is not None for label in labels)


def _listed(label: Any) -> list[str]:
    return label if isinstance(label, list) else [label]


def _numbers(cells: Any, count: int, among: set[int] | None = None) -> np.ndarray | None:
    if not isinstance(cells, list) or len(cells) != count:
        return None
    try:
        values = np.array(cells, float)
    except ValueError:
        return None
    return values if np.isfinite(values).all() and (not among or {*values} <= among) else None


def _spelled(label: Any) -> Any:
    if isinstance(label, list | tuple | np.ndarray):
        return list(map(_spelled, label))
    return re.sub(r"^(-?\d+)\.0$", r"\1", "" if label is None else str(label))  # as from pandas


def _labels_of(texts: Texts) -> list[Any]:
    """Each row's label or list of them, or "" for a row without text."""
    if texts.label is None:
        raise ValueError(
            "The model is not a causal language model, so it is trained as a classifier, and each "
            "file needs a `label` column. Name one, as in `--columns label=category`, or choose a "
            "model such as GPT-2."
        )
    labels = [_spelled(x) if text else "" for text, x in zip(texts.text, texts.label, strict=True)]
    for row, (text, label) in enumerate(zip(texts.text, labels, strict=True)):
        if text and label == "":
            raise ValueError(
                f"Row {row}, counting from 0, has text but no label. Label it, or remove it."
            )
        if isinstance(label, str) and re.fullmatch(r"\[(.*[,'\" ].*)?\]", label):
            raise ValueError(
                f"Row {row}, counting from 0, has a list written as text for its label. Save the "
                "rows as JSON Lines or Parquet, which hold lists."
            )
    return labels


def _classes(labels: set[str]) -> list[str]:
    if not 2 <= len(labels) <= _MOST_CLASSES:
        raise ValueError(
            f"The training rows have {len(labels)} distinct labels, but a classifier takes from 2 "
            f"to {_MOST_CLASSES}. Check the `label` column."
        )
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"The labels {other!r} and {label!r} differ only in letter case. Spell a class "
                "in one way, or give the two clearer names."
            )
    return sorted(labels)
