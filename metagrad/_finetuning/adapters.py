"""Choose which of a model's weights train, and save its adapters as peft loads them."""

import copy
import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metagrad import models
from metagrad._checks import PyTree, require_positive, whole_number
from metagrad._finetuning import head
from metagrad._finetuning.loading import BASE_CONFIG, Loaded, folded, untied
from metagrad._phases import tell
from metagrad.models._layout import flattened
from metagrad.models._lora import thawed


@dataclasses.dataclass(frozen=True)
class Lora:
    """Adapters that are given by their rank."""

    rank: int
    alpha: float
    targets: list[str] | None

    @classmethod
    def of(cls, lora: Any, alpha: Any, targets: Any) -> Any:
        """From the arguments of `Finetuning`. None or a peft config stays as it is."""
        if lora is None or hasattr(lora, "target_modules"):
            if alpha is not None or targets is not None:
                raise ValueError(
                    "LoRA's alpha and targets need a rank, such as 8. Give `lora` one."
                )
            return lora
        rank = whole_number(lora, "lora", least=1)
        require_positive(alpha := rank if alpha is None else alpha, "lora_alpha")
        names = [targets] if isinstance(targets, str) else list(targets or ())
        return cls(rank, alpha, None if names in ([], ["all-linear"]) else names)


def split(loaded: Loaded, lora: Any, is_smooth: bool, seed: int) -> tuple[models.SplitModel, str]:
    """The model with what trains as its `params`, and the name of its last layer."""
    model = loaded.model
    unread = _of_other_senses(model)
    if lora is None:
        for name in unread:
            model.get_parameter(name).requires_grad_(False)
    elif not (is_smooth and isinstance(lora, Lora)):
        model = _wrapped(loaded, lora, is_smooth, seed)
    else:
        tables = {k for k, x in model.named_modules() if hasattr(x, "num_embeddings")}

        def is_target(path: str) -> bool:
            layer, _, leaf = (name := path.replace("/", ".")).rpartition(".")
            is_named = any(f".{layer}".endswith(f".{x}") for x in lora.targets or [layer])
            return is_named and "weight" in leaf and layer not in tables and name not in unread

        net, last = models.split(untied(model)), _last_layer(loaded, model)
        options: Any = {"rank": lora.rank, "targets": is_target, "scale": lora.alpha / lora.rank}
        net = models.lora(net, jax.random.key(seed), **options)
        return (thawed(net, last) if loaded.new_layers else net), last
    return models.split(model), _last_layer(loaded, model)


def save(model: Any, loaded: Loaded, folder: str | os.PathLike[str]) -> None:
    """Write a `PeftModel` or a whole model."""
    if hasattr(model, "peft_config") and loaded.holds_adapter:
        tell("The training began from an adapter, so the whole model is saved.")
        model = folded(model)
    other = "config.json" if hasattr(model, "peft_config") else "adapter_config.json"
    if Path(folder, other).exists():
        raise ValueError(f"{folder} has {other}, and would load as a mixture. Choose another.")
    if hasattr(model, "peft_config"):
        model.save_pretrained(folder, save_embedding_layers=False)
        if loaded.encoder.labels:
            model.config.to_json_file(Path(folder, BASE_CONFIG))
    else:
        model.save_pretrained(folder)
    loaded.encoder.tokenizer.save_pretrained(folder)


def blank(net: Any) -> Any:
    """The module beneath `models.lora`, whose weights hold nothing and take no memory."""
    return net._adapter.inner.blank()


def factors_of(params: PyTree, loaded: Loaded, net: Any) -> dict[str, Any]:
    """By layer, the factors from `models.lora` that peft can hold. A head is saved whole."""
    import torch
    import transformers as hf

    model = blank(net)
    leaves, whole = flattened(params), tuple(f"{name}." for name in _saved_whole(loaded, model))
    found = {
        ".".join(path[:-2]): (down, net._adapter.scale * leaves[*path[:-1], "up"])
        for path, down in leaves.items()
        if path[-1] == "down" and not ".".join(path).startswith(whole)
    }
    if all(isinstance(model.get_submodule(name), torch.nn.Linear | hf.Conv1D) for name in found):
        return found
    tell("peft has no adapter for some of this model's layers, so the whole model is saved.")
    return {}


def with_factors(model: Any, factors: dict[str, Any], loaded: Loaded) -> Any:
    """A `PeftModel` that adds these factors to `model`."""
    import peft

    rank = max(down.shape[1] for down, _ in factors.values())
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=sorted(factors))
    wrapped = _by_peft(model, config, loaded, _saved_whole(loaded, model))
    for name, (down, up) in factors.items():
        layer, spare = model.get_submodule(name), [(0, rank - len(up)), (0, 0)]
        for linear, factor in (
            (layer.lora_A, np.pad(down.T, spare)),
            (layer.lora_B, np.pad(up, spare).T),
        ):
            weight = linear["default"].weight
            weight.data = weight.new_tensor(np.ascontiguousarray(factor))
    return wrapped


def _wrapped(loaded: Loaded, lora: Any, is_smooth: bool, seed: int) -> Any:
    import peft
    import torch

    if isinstance(lora, Lora):
        targets = lora.targets or "all-linear"
        lora = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
    if getattr(lora, "lora_dropout", 0):
        tell("Dropout is off in training, `lora_dropout` too: it would make the scores rough.")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = _by_peft(loaded.model, copy.deepcopy(lora), loaded, loaded.new_layers)
    for name, weight in model.named_parameters():
        if is_smooth and ".lora_A." in name:
            weight.requires_grad_(False)
    return model.eval()


def _by_peft(model: Any, config: Any, loaded: Loaded, whole: list[str]) -> Any:
    import peft

    config.task_type = config.task_type or ("SEQ_CLS" if loaded.encoder.labels else "CAUSAL_LM")
    config.modules_to_save = sorted({*(config.modules_to_save or ()), *whole}) or None
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # on GPT-2's layout
        return peft.get_peft_model(model, config)


def _saved_whole(loaded: Loaded, model: Any) -> list[str]:
    if not loaded.encoder.labels:
        return []
    outside = [
        k for k, x in model.named_children() if x is not model.base_model and [*x.parameters()]
    ]
    return outside + [name for name in loaded.new_layers if name.partition(".")[0] not in outside]


def _last_layer(loaded: Loaded, model: Any) -> str:
    return head.last_layer(model)[0] if loaded.encoder.labels else ""


def _of_other_senses(model: Any) -> set[str]:
    """The weights of a multimodal model that no text reaches."""
    if model.config.get_text_config() is model.config or model.get_output_embeddings() is None:
        return set()
    parts = model.get_decoder(), model.get_output_embeddings()
    read = {id(weight) for part in parts for weight in part.parameters()}
    return {name for name, weight in model.named_parameters() if id(weight) not in read}
