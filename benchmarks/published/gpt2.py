"""GPT-2 in plain JAX, with weights from the Hugging Face hub or from a folder like its own."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Params = dict[str, jax.Array]


def load(name: str) -> tuple[Params, int, Any]:
    """The parameters, the number of attention heads and the tokenizer."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer
    except ImportError as error:
        raise SystemExit(f'{error}. Run `pip install -e ".[language]"`.') from error

    def path(file: str) -> Path:
        return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))

    config = json.loads(path("config.json").read_text(encoding="utf-8"))
    if config.get("model_type") != "gpt2":
        raise SystemExit(f"{name} is a {config.get('model_type')}. Name a GPT-2 model.")
    params = {
        key.removeprefix("transformer."): jnp.asarray(value, jnp.float32)
        for key, value in load_file(path("model.safetensors")).items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # masks, not parameters
    }
    tokenizer = Tokenizer.from_file(str(path("tokenizer.json")))
    # From tokenizers 1.0, only a compiled one encodes.
    return params, config["n_head"], getattr(tokenizer, "compile", lambda: tokenizer)()


def write_tiny(folder: str) -> str:
    """Save an untrained model of one narrow layer, whose tokens are bytes, into `folder`."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models

    rng, width = np.random.default_rng(0), 16
    shapes = {"wte.weight": (256, width), "wpe.weight": (1024, width)}
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for layer, (rows, columns) in layers.items():
        shapes[f"h.0.{layer}.weight"] = rows * width, columns * width
        shapes[f"h.0.{layer}.bias"] = (columns * width,)
    arrays = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        arrays |= {f"{norm}.weight": np.ones(width), f"{norm}.bias": np.zeros(width)}
    save_file(arrays, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps({"model_type": "gpt2", "n_head": 2}))
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    return folder


def logits(params: Params, heads: int, tokens: jax.Array) -> jax.Array:
    """For `[passages, length]` tokens, the scores of each next one. There is no dropout."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for layer in range(sum(key.endswith(".ln_1.bias") for key in params)):
        block = f"h.{layer}"
        mixed = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        parts = [part.reshape(*tokens.shape, heads, -1) for part in jnp.split(mixed, 3, -1)]
        attended = jax.nn.dot_product_attention(*parts, is_causal=True)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", hidden)
    return jnp.einsum("plw,vw->plv", norm("ln_f", x), params["wte.weight"])


def compare_with_reference(name: str) -> None:
    """Print how far our logits are from those of `transformers`, which must be installed."""
    import torch
    from transformers import AutoModelForCausalLM

    params, heads, tokenizer = load(name)
    text = "A generator function returns an iterator, whose __next__() method resumes its body."
    tokens = np.array([tokenizer.encode(text).ids])
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(name)(torch.tensor(tokens)).logits.numpy()
    gap, size = np.abs(logits(params, heads, tokens) - theirs).max(), np.abs(theirs).max()
    print(f"The logits differ by at most {gap:.1e}; the largest is {size:.0f} in size.")
    if not gap < 1e-4 * size:
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    compare_with_reference("distilbert/distilgpt2")
