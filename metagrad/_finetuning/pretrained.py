"""Load a Hugging Face model with its tokenizer, and turn texts into its inputs."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from metagrad._finetuning import head
from metagrad.data import Texts

_MOST_CLASSES = 1000
_ROWS_AT_ONCE = 10_000


@dataclasses.dataclass(frozen=True)
class Encoder:
    """From texts to padded rows of tokens. `classes` is None for a language model."""

    tokenizer: Any
    classes: list[str] | None
    max_length: int
    has_own_classes: bool  # the model's, which a label may name by number or in any letter case

    def __call__(self, texts: Texts) -> dict[str, np.ndarray]:
        """`ids`, the `mask` of those that count, the `label`, and whether each row was `cut`."""
        # A language model is given a start token, so that it predicts the first one too.
        start = [] if self.classes else [self.start]
        rows, cut = [], []
        for begin in range(0, len(texts), _ROWS_AT_ONCE):
            chunk = list(texts.text[begin : begin + _ROWS_AT_ONCE])
            longer, found = (self._ids(chunk, self.max_length + spare) for spare in (1, 0))
            rows += [ids if text else [] for ids, text in zip(found, chunk, strict=True)]
            cut += [len(ids) > self.max_length for ids in longer]
        lengths = np.array(list(map(len, rows)))
        mask = np.arange(max(1, lengths.max())) < lengths[:, None]
        ids = np.full((len(rows), len(start) + mask.shape[1]), self.padding, np.int32)
        ids[:, : len(start)] = start
        ids[:, len(start) :][mask] = [token for row in rows for token in row]
        return {"ids": ids, "mask": mask, "label": self._labels(texts), "cut": np.array(cut)}

    @property
    def start(self) -> int:
        """The token that comes before a passage."""
        known = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        return next((token for token in known if token is not None), 0)

    @property
    def padding(self) -> int:
        """The token that fills a row."""
        return self.start if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id

    def pieces(self, text: str) -> list[str]:
        """`text`, cut where each token ends. What no token covers comes last."""
        if not self.tokenizer.is_fast:  # it knows no offsets
            return [*map(self.tokenizer.decode, self._ids([text], self.max_length)[0]), ""]
        spans = self.tokenizer(text, return_offsets_mapping=True, **self._options(self.max_length))
        ends = [0, *np.maximum.accumulate([0, *(end for _, end in spans["offset_mapping"])])[1:]]
        return [text[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]

    def _ids(self, passages: list[str], length: int) -> list[list[int]]:
        return self.tokenizer(passages, **self._options(length))["input_ids"]

    def _options(self, length: int) -> dict[str, Any]:
        return {"add_special_tokens": bool(self.classes), "truncation": True, "max_length": length}

    def _labels(self, texts: Texts) -> np.ndarray:
        if not self.classes:
            return np.zeros(len(texts), np.int32)
        numbers = {name: number for number, name in enumerate(self.classes)}
        found = _labels_of(texts)
        if self.has_own_classes:
            numbers, found = _aliases(self.classes), [label.casefold() for label in found]
        if unknown := [(n, x) for n, x in enumerate(found) if x and x not in numbers]:
            raise ValueError(
                f"Row {unknown[0][0]}, counting from 0, has the label {unknown[0][1]!r}, which is "
                f"not one of the classes {self.classes[:10]}. Spell it as the training rows do."
            )
        return np.array([numbers.get(label, 0) for label in found], np.int32)


def _labels_of(texts: Texts) -> list[str]:
    """Each row's label, or "" for a row without text."""
    if texts.label is None:
        raise ValueError(
            "The model is not a causal language model, so it is trained as a classifier, and each "
            "file needs a `label` column. Add one, or name a model such as GPT-2."
        )
    labels = ["" if label is None else str(label) for label in texts.label]
    labels = [re.sub(r"^(-?\d+)\.0$", r"\1", label) for label in labels]  # as pandas writes them
    pairs = list(zip(texts.text, labels, strict=True))
    if blank := [number for number, (text, label) in enumerate(pairs) if text and not label]:
        raise ValueError(
            f"Row {blank[0]}, counting from 0, has text but no label. Label it, or remove it."
        )
    return [label if text else "" for text, label in pairs]


def load(
    name: str | os.PathLike[str], texts: Texts, max_length: int, seed: int
) -> tuple[Any, Encoder]:
    """The model in float32, with a head for the labels of `texts` if it is a classifier."""
    try:
        import torch
        import transformers as hf
    except ImportError as error:
        raise ImportError(f'{error}. Install metagrad with its extra "[torch]".') from error

    name = os.path.expanduser(name)
    options: dict[str, Any] = {"trust_remote_code": False}
    with _loading(name):
        config = hf.AutoConfig.from_pretrained(name, **options)
    kind, classes, has_new_head = hf.AutoModelForCausalLM, None, False
    if not _is_causal(config):
        kind = hf.AutoModelForSequenceClassification  # type: ignore[assignment]
        if has_new_head := not _head_fits(config, texts):
            config.id2label = dict(enumerate(_classes(texts)))
            config.label2id = {label: number for number, label in config.id2label.items()}
        classes = [config.id2label[number] for number in range(config.num_labels)]
    if any("experts" in field for field in config.to_dict()):
        options["experts_implementation"] = "batched_mm"  # the default has its own backward pass
    with _loading(name), torch.random.fork_rng([]):
        torch.manual_seed(seed)  # for a new head
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, loaded = kind.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=bool(classes),
            **options,
        )
        if has_new_head and not (loaded["missing_keys"] or loaded["mismatched_keys"]):
            head.last_layer(model)[1].reset_parameters()  # it was for as many other classes
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer. Save one there, with `save_pretrained`.")
    length = min(max_length, tokenizer.model_max_length, _positions(model) or max_length)
    encoder = Encoder(tokenizer, classes, length, has_own_classes=not has_new_head)
    if classes and model.config.pad_token_id is None:
        model.config.pad_token_id = encoder.padding
    if "pre_classifier.bias" in loaded["missing_keys"]:
        head.open_relu(model)
    return model, encoder


def untied(model: Any) -> Any:
    """`model`, with an output layer that no longer shares the embedding's weight."""
    if (layer := model.get_output_embeddings()) is not None:
        layer.weight = copy.deepcopy(layer.weight)
        model.config.tie_word_embeddings = False
    return model


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library beneath has its own
        cause = str(error).strip().partition("\n")[0][:200]
        place = "folder" if Path(name).is_dir() else "name"
        raise ValueError(
            f"Cannot load a model from the {place} {name!r} ({cause}). Pass a name on the Hugging "
            "Face hub or a folder from `save_pretrained`, of a model that needs no code of its own."
        ) from error


def _is_causal(config: Any) -> bool:
    names: Sequence[str] = config.architectures or ()
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def _positions(model: Any) -> int | None:
    """How many tokens the model can number. RoBERTa counts from after its padding."""
    for name, layer in model.named_modules():
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            return len(layer.weight) - layer.padding_idx - 1
    return getattr(model.config, "max_position_embeddings", None)


def _aliases(classes: list[str]) -> dict[str, int]:
    by_name = {name.casefold(): number for number, name in enumerate(classes)}
    return {str(number): number for number in range(len(classes))} | by_name


def _head_fits(config: Any, texts: Texts) -> bool:
    """Whether the model is a classifier whose classes the labels name or number."""
    known = _aliases([config.id2label[number] for number in range(config.num_labels)])
    has_head = any(name.endswith("SequenceClassification") for name in config.architectures or ())
    labels = {label.casefold() for label in _labels_of(texts)} - {""}
    return has_head and config.num_labels > 1 and labels <= known.keys()


def _classes(texts: Texts) -> list[str]:
    labels = set(_labels_of(texts)) - {""}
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
