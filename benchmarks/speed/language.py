"""A Hugging Face language model that trains on random tokens, with a weight for each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

import metagrad as mg

ADAM = {"b1": 0.95, "b2": 0.975, "eps": 1e-8, "eps_root": 1e-8}
RATE = 1e-5


def llama(layers: int, width: int, words: int) -> Any:
    """An untrained one."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": words}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


class Run:
    """Adam on all weights, or AdamW on adapters of the rank `lora`."""

    def __init__(self, model: Any, steps: int, batch: int, tokens: int, *, lora: int = 0) -> None:
        net = mg.models.split(model)
        self.net = mg.models.lora(net, jax.random.key(0), rank=lora) if lora else net
        self._optimizer = (optax.adamw if lora else optax.adam)(RATE, **ADAM)
        self._words, self.count = min(256, model.config.vocab_size), steps * batch
        self.rows = np.random.default_rng(0).integers(0, self._words, (self.count, tokens + 1))
        self.feed = mg.each(np.arange(self.count).reshape(steps, batch))

    def queries(self, count: int) -> np.ndarray:
        return np.random.default_rng(1).integers(0, self._words, (count, 1, self.rows.shape[1]))

    def losses(self, params: Any, tokens: jax.Array, net: Any = None) -> jax.Array:
        ctx = mg.Context(0, None, self.net.model_state, False)
        logits = (net or self.net).apply(params, ctx, tokens[:, :-1])[0].logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(1)

    def error(self, params: Any, query: jax.Array) -> jax.Array:
        return self.losses(params, query)[0]

    def make(self, weights: jax.Array, net: Any = None) -> tuple[Any, mg.State]:
        def loss(params: Any, rows: jax.Array, ctx: mg.Context) -> jax.Array:
            return (weights[rows] * self.losses(params, jnp.asarray(self.rows)[rows], net)).mean()

        learner = mg.Learner(loss, self._optimizer)
        return learner.step, learner.init((net or self.net).params)

    def train(self, weights: jax.Array, net: Any = None) -> Any:
        """Under a jit, pass `self.net` as an argument, or its weights are baked in."""
        return mg.unroll(*self.make(weights, net), self.feed)[0].params
