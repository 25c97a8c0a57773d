"""Load a Hugging Face model with its tokenizer: every weight from the checkpoint, or none."""

import copy
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from metagrad._finetuning import head
from metagrad._finetuning.encoding import Encoder, start_of
from metagrad._finetuning.labels import Labels
from metagrad._phases import tell
from metagrad.data import Texts

BASE_CONFIG = "base_config.json"  # beside an adapter, for the classes of its head
_LAST_LAYERS = "classifier.weight", "score.weight", "out_proj.weight"


class Loaded(NamedTuple):
    """A model in float32."""

    model: Any
    encoder: Encoder
    new_layers: list[str]  # which the checkpoint did not have
    holds_adapter: bool  # folded into its weights


class _Adapter(NamedTuple):
    folder: str
    base: str
    shapes: dict[str, list[int]]


def load(name: str | os.PathLike[str], texts: Texts, max_length: int, seed: int) -> Loaded:
    """The model, with a head for the labels of `texts` if it is a classifier."""
    try:
        import torch
        import transformers as hf
    except ImportError as error:
        raise ImportError(f'{error}. Install metagrad with its extra "[torch]".') from error

    name = os.path.expanduser(name)
    with _loading(name):
        adapter = _adapter_in(name)
        base = adapter.base if adapter else name
        config = hf.AutoConfig.from_pretrained(base, trust_remote_code=False)
        if adapter:
            _describe_head(config, adapter)
    kind, labels = _kind_of(config, texts, name)
    if adapter and labels and not labels.is_own and _head_size(adapter):
        raise ValueError(
            f"The labels do not fit the head of the adapter in {name}, which has "
            f"{list(config.id2label.values())[:10]}. Name or number its classes."
        )
    with _loading(name), torch.random.fork_rng([]):
        torch.manual_seed(seed)  # for a new head
        has_own = adapter is None or Path(name, "tokenizer_config.json").exists()
        tokenizer = hf.AutoTokenizer.from_pretrained(
            name if has_own else base, trust_remote_code=False
        )
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, found = kind.from_pretrained(
            base, config=config, dtype=torch.float32, trust_remote_code=False, **options
        )
        drawn = sorted({*found["missing_keys"], *(x[0] for x in found["mismatched_keys"])})
        if adapter:
            model = _with_adapter(model, adapter)
            drawn = [key for key in drawn if f"base_model.model.{key}" not in adapter.shapes]
        if labels and not labels.is_own and not drawn:
            head.last_layer(model)[1].reset_parameters()  # it was for as many other classes
    has_new_head = bool(labels and not labels.is_own)
    if lost := [key for key in drawn if not (has_new_head and _is_in_head(model, key))]:
        raise _lost_weights(name, lost, sorted(found["unexpected_keys"]))
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer. Save one there, with `save_pretrained`.")
    if Path(base).is_dir():  # so that a saved adapter finds it from anywhere
        model.name_or_path = str(Path(base).resolve())
    layers = {key.rpartition(".")[0] for key in drawn}
    layers |= {head.last_layer(model)[0]} if has_new_head else set()
    encoder = _encoder(model, tokenizer, labels, max_length)
    return Loaded(model, encoder, sorted(layers), adapter is not None)


def untied(model: Any) -> Any:
    """`model`, with an output layer that no longer shares the embedding's weight."""
    if (layer := model.get_output_embeddings()) is not None:
        layer = getattr(layer, "base_layer", layer)  # beneath peft's adapter
        layer.weight = copy.deepcopy(layer.weight)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    return model


def _kind_of(config: Any, texts: Texts, name: str) -> tuple[Any, Labels | None]:
    """The class that loads it, and its head. A new one is noted in `config`."""
    import transformers as hf

    names: Sequence[str] = config.architectures or ()
    is_multimodal = config.get_text_config() is not config and not config.is_encoder_decoder
    if is_multimodal and any(x.endswith("ForConditionalGeneration") for x in names):
        return hf.AutoModelForImageTextToText, None
    # These see both ways, whatever they are called.
    sees_ahead = config.model_type in ("xlnet", "xlm") or (
        type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True)
    )
    if any(x.endswith(("ForCausalLM", "LMHeadModel")) for x in names) and not sees_ahead:
        return hf.AutoModelForCausalLM, None
    has_head = any(x.endswith("SequenceClassification") for x in names)
    if (labels := Labels.of_model(config, texts) if has_head else None) is None:
        labels = Labels.of_texts(texts)
        if has_head:
            tell(f"The labels do not fit the head of {name}, so it gets a new one.")
        config.id2label, config.problem_type = dict(enumerate(labels.names)), labels.kind
        config.label2id = {label: number for number, label in config.id2label.items()}
    return hf.AutoModelForSequenceClassification, labels


def _encoder(model: Any, tokenizer: Any, labels: Labels | None, max_length: int) -> Encoder:
    words, config = len(model.get_input_embeddings().weight), model.config.get_text_config()
    # A decoder's head reads the last token that is not the config's padding.
    known = getattr(config, "pad_token_id", None) if labels else None, tokenizer.pad_token_id
    padding = next(x for x in (*known, start_of(tokenizer), 0) if x is not None and 0 <= x < words)
    if labels:
        config.pad_token_id = padding
    length = min(max_length, tokenizer.model_max_length, _positions(model) or max_length)
    return Encoder(tokenizer, labels, length, words, padding)


def _is_in_head(model: Any, key: str) -> bool:
    return not key.startswith(f"{model.base_model_prefix}.") or ".pooler." in key


def _lost_weights(name: str, lost: list[str], unused: list[str]) -> ValueError:
    remedy = "Save the whole model again with `save_pretrained`, with the config that fits it."
    if prefixes := [key.removesuffix(lost[0]) for key in unused if key.endswith(lost[0])]:
        remedy = (
            f"Its names begin with {prefixes[0]!r}, as those of a compiled or wrapped model do. "
            "Save the model within, such as `model._orig_mod` or `model.module`."
        )
    return ValueError(
        f"{name} lacks {len(lost)} of the model's weights, or has them in another shape: "
        f"{', '.join(lost[:3])}. They would be random. {remedy}"
    )


def _adapter_in(name: str) -> _Adapter | None:
    from safetensors import safe_open
    from transformers.utils import cached_file, find_adapter_config_file

    if (settings := find_adapter_config_file(name)) is None:
        return None
    with safe_open(cached_file(name, "adapter_model.safetensors"), "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    return _Adapter(
        name, json.loads(Path(settings).read_bytes())["base_model_name_or_path"], shapes
    )


def _head_size(adapter: _Adapter) -> int | None:
    sizes = (shape[0] for key, shape in adapter.shapes.items() if key.endswith(_LAST_LAYERS))
    return min(sizes, default=None)


def _describe_head(config: Any, adapter: _Adapter) -> None:
    if (size := _head_size(adapter)) is not None:
        config.architectures, config.num_labels = ["ForSequenceClassification"], size
    if (path := Path(adapter.folder, BASE_CONFIG)).exists():
        saved = type(config).from_json_file(path)
        config.id2label, config.problem_type = saved.id2label, saved.problem_type


def folded(adapted: Any) -> Any:
    """A `PeftModel` as a plain one. An adapter on a tied weight must reach only its own layer."""
    import torch

    model, ids = adapted.get_base_model(), torch.tensor([[1, 2, 3]])
    ends = [x for x in (model.get_input_embeddings(), model.get_output_embeddings()) if x]
    if len(ends) > 1 and any(hasattr(layer, "base_layer") for layer in ends):
        untied(model)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        before = adapted.eval()(input_ids=ids).logits
        merged = adapted.merge_and_unload().requires_grad_()
        if not (merged(input_ids=ids).logits - before).abs().max() <= 1e-3 * before.abs().max():
            raise ValueError("folding the adapter into its base changes what it computes")
    return merged


def _with_adapter(model: Any, adapter: _Adapter) -> Any:
    import peft

    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*missing adapter keys")
        return folded(peft.PeftModel.from_pretrained(model, adapter.folder))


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


def _positions(model: Any) -> int | None:
    """How many tokens the model can number. RoBERTa counts from after its padding."""
    for name, layer in model.named_modules():
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            return len(layer.weight) - layer.padding_idx - 1
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None
