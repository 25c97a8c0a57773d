"""What Hugging Face's models need for an export. None of it changes what they compute."""

from typing import Any

from torch import nn


def unwrapped(module: Any) -> nn.Module:
    """The model within peft's wrapper, which is born in training mode whatever that model's is."""
    return module.get_base_model() if hasattr(module, "peft_config") and _wraps(module) else module


def _wraps(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def make_exportable(module: Any) -> None:
    """Switch off caches, and use plain operations in place of those with their own backward."""
    for layer in list(module.modules()):
        if getattr(getattr(layer, "config", None), "use_cache", False):
            layer.config.use_cache = False
        if getattr(layer, "gradient_checkpointing", False) is True:
            layer.gradient_checkpointing = False
        if hasattr(type(layer), "set_experts_implementation") and _has_experts(layer):
            layer.set_experts_implementation("batched_mm")
        for name, child in layer.named_children():
            if type(child).__name__ == "BloomGelu":
                setattr(layer, name, nn.GELU("tanh"))


def _has_experts(model: nn.Module) -> bool:
    return any(type(layer).__name__.endswith("Experts") for layer in model.modules())
