"""Fine-tuning of a pretrained model, as the `train` and `measure` that attribution takes."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad._checks import PyTree, local_path, whole_number
from metagrad._core.state import Context
from metagrad._finetuning import adapters, head, loading, objectives, packing
from metagrad._finetuning.labels import ONE_CLASS
from metagrad._finetuning.objectives import OFFSET
from metagrad._finetuning.recipe import Descent
from metagrad._finetuning.training import Setup, Training
from metagrad._jaxpr.memory import return_freed_memory
from metagrad._jaxpr.program import Program, compiled, trace
from metagrad._phases import tell
from metagrad.config import measuring
from metagrad.data import Texts

# A meta-gradient's bytes per token, for each unit of a layer's width and each word predicted.
_BYTES_PER_UNIT, _BYTES_PER_WORD = 400, 24
_BYTES_PER_UNIT_IN_A_LOOP = 80  # which stores only products
_CURVATURE_ROWS, _TOKENS_AT_ONCE = 128, 256


class Finetuning:
    """A repeatable fine-tuning of a causal language model or a classifier on texts.

    Pass `train`, `loss` and `encode(queries)` to the functions of `attribution`. By default the
    training is made to be smooth. With another `optimizer` it is the usual loop of PyTorch and
    peft, on the mean loss of each batch. Dropout is always off.

    Args:
        model: A name on the Hugging Face hub, or the folder of a model or a peft adapter. No code
            from there is run. A model that is not a causal language model learns `texts.label`.
        texts: From `data.texts`. A row with nothing to learn is not trained on, and scores zero.
        lora: Train adapters in place of all the weights: a rank, or a peft `LoraConfig`. In the
            smooth recipe only their `up` factors learn.
        epochs: By default enough for 15 steps, but at most 8.
        batch_size: By default a third of the rows, from 16 to 256.
        max_length: Longer rows are cut to this many tokens.
        rate: The peak learning rate. Its default goes by `optimizer` and `lora`.
        seed: For the order of the rows, the adapters and a new head.
        optimizer: `"smooth"`, `"adamw"`, `"sgd"`, or any optax optimizer, which then takes the
            place of `rate` and of the five arguments below.
        weight_decay: Of all but biases and norms.
        clip: The largest norm of a gradient.
        warmup: A share of the steps, or from 1 up their number. By default a quarter.
        schedule: How the rate then falls: `"linear"`, `"cosine"` or `"constant"`.
        adam_eps: AdamW's epsilon, by default 1e-8. A larger one makes its training smoother.
        lora_alpha: With a rank, as in peft. By default the rank.
        lora_targets: With a rank, the layers to adapt, by the ends of their names. By default all
            linear ones, and in the smooth recipe the output layer too.

    Attributes:
        texts: As given.
        shape: `(rows, tokens)`, for a weight per token. A row's scores add up to its own.
        start: The parameters before training.
        batches: The row numbers of each step, filled up with -1.
        classes: The labels in the order of the logits, or None for a language model.
        settings: All that was chosen, with the counts of rows that are `cut` and `empty`, and of
            those that are `unanswered`: no token of an answer is left in them.

    >>> job = Finetuning("distilbert/distilgpt2", Texts(["A row."] * 9), lora=8)  # doctest: +SKIP
    >>> job.save(job.train(jnp.ones(9)), "tuned")  # doctest: +SKIP
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        texts: Texts,
        *,
        lora: Any = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        max_length: int = 128,
        rate: float | None = None,
        seed: int = 0,
        optimizer: Literal["smooth", "adamw", "sgd"] | optax.GradientTransformation | None = None,
        weight_decay: float | None = None,
        clip: float | None = None,
        warmup: float | None = None,
        schedule: Literal["linear", "cosine", "constant"] | None = None,
        adam_eps: float | None = None,
        lora_alpha: float | None = None,
        lora_targets: Sequence[str] | None = None,
    ) -> None:
        _require_texts(texts)
        options = rate, weight_decay, clip, warmup, schedule, adam_eps
        descent = Descent("smooth" if optimizer is None else optimizer, *options)
        lora = adapters.Lora.of(lora, lora_alpha, lora_targets)
        loaded = loading.load(model, texts, whole_number(max_length, "max_length", least=3), seed)
        module, labels = loaded.model, loaded.encoder.labels
        self._loaded = loaded._replace(model=None)  # whose weights would be there twice
        self.classes = labels and labels.names
        rows = self.encode(texts)
        if texts.label is not None and not labels:
            tell("A language model learns the texts alone, so their `label` column is not used.")
        is_centred = _can_be_centred(loaded) and descent.is_smooth and batch_size != 1
        if descent.is_smooth and "pre_classifier" in loaded.new_layers:
            head.open_relu(module)
        config = module.config.get_text_config()
        words = 0 if labels else config.vocab_size
        read = module.num_parameters(exclude_embeddings=True) + words * config.hidden_size
        weight_bytes = 4 * module.num_parameters()
        self._token_flops = (6 if lora is None else 4) * read
        units = config.num_hidden_layers * config.hidden_size
        # Attention's two products and their four derivatives, for each pair of a row's tokens.
        self._pair_flops = 12 * units if hasattr(config, "num_attention_heads") else 0

        net, last_layer = adapters.split(loaded, lora, descent.is_smooth, seed)
        pads_left = getattr(config, "summary_type", None) == "last"
        logit_bytes = _BYTES_PER_WORD * words
        self._network = objectives.Network(net, labels, pads_left, logit_bytes)
        self.start = net.params
        is_looped = getattr(net._adapter, "stacks_layers", False)
        per_unit = _BYTES_PER_UNIT_IN_A_LOOP if is_looped else _BYTES_PER_UNIT
        curvature = None
        if is_centred:
            used = np.flatnonzero(rows["mask"].any(1))
            some = np.random.default_rng(seed).permutation(used)[:_CURVATURE_ROWS]
            inputs = self._network.inputs({name: column[some] for name, column in rows.items()})
            curvature = head.curvature(module, inputs)
        self._setup = Setup(
            self._network,
            descent := descent.filled(lora is not None, is_centred),
            epochs,
            batch_size,
            seed,
            token_bytes=per_unit * units + logit_bytes,
            has_own_factors=descent.is_smooth and isinstance(lora, adapters.Lora),
            last_layer=last_layer,
            curvature=curvature,
        )
        self.settings: dict[str, Any] = descent.settings() | {
            "model": os.fspath(model),
            "lora": getattr(lora, "rank", getattr(lora, "r", None)),
            "lora_alpha": getattr(lora, "alpha", getattr(lora, "lora_alpha", None)),
            "max_length": loaded.encoder.max_length,
            "seed": seed,
            "weight_bytes": weight_bytes,
        }
        # Queries may be longer than any training row.
        widest = max(rows["mask"].shape[1], min(loaded.encoder.max_length, _TOKENS_AT_ONCE))
        self._deal(texts, rows, lambda tokens: packing.is_exact(module, np.resize(tokens, widest)))
        if isinstance(self._training.objective, objectives.Packed):
            self._network.packable = widest
        if descent.optimizer == "sgd" and descent.warmup and self.settings["epochs"] == 1:
            tell("A warm-up begins at a rate of 0, so the first batch scores zero. Consider none.")

    def _deal(self, texts: Texts, rows: dict[str, Any], can_pack: Callable[[Any], bool]) -> None:
        self._training = training = Training(self._setup, rows, can_pack)
        self.texts, self.batches = texts, training.batches
        self.shape: tuple[int, int] = rows["mask"].shape
        tokens, recipe = training.objective.feed.shape[1] * self.shape[1], training.recipe
        empty, at_once = sum(not text for text in texts.text), tokens // recipe.microbatches
        self.settings = self.settings | vars(recipe)
        self.settings |= {
            "cut": int(rows["cut"].sum()),
            "empty": empty,
            "unanswered": len(texts) - empty - int(rows["mask"].any(1).sum()),
            "flops": (self._token_flops + self._pair_flops * self.shape[1]) * recipe.steps * tokens,
            "step_bytes": self._setup.token_bytes * at_once - self._network.spared_bytes(at_once),
        }

    def with_texts(self, texts: Texts) -> Self:
        """The same fine-tuning on other rows. The model, its start and its classes are shared."""
        other = copy.copy(self)
        other._deal(texts, self.encode(texts), lambda tokens: len(tokens) <= self._network.packable)
        return other

    def train(self, weights: jax.Array) -> PyTree:
        """The parameters after training with a weight for each row, or for each token."""
        return_freed_memory()  # of loading, or of an earlier compilation
        return self._training.run(self.start, weights)

    def added(self, params: PyTree, rows: dict[str, Any], ctx: Context) -> jax.Array:
        """The `losses` for `candidates`: what each of these encoded rows would add to a step's.

        What that step divides by stays as it is, and so do the classes' shares under a new head.
        """
        return self._training.objective.added(self._setup.trainable(params), rows, ctx.step)

    def by_length(self, texts: Texts) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """The rows that have something to learn, encoded in batches of a few shapes.

        Each batch comes after its rows' numbers. It is filled up with rows that have the number -1.
        """
        rows = self._loaded.encoder(texts, to_max_length=True)
        return packing.by_length(rows, self._setup.token_bytes)

    def encode(self, texts: Texts, *, to_max_length: bool = False) -> dict[str, np.ndarray]:
        """The `queries` for these texts. Its entry `"cut"` tells which rows were too long.

        With `to_max_length` a row is the same in any company, so that a kept run knows it again.
        """
        _require_texts(texts)
        rows = self._loaded.encoder(texts, to_max_length=to_max_length)
        if not rows["mask"].any():
            raise ValueError(
                f"No row has an answer within its first {self._loaded.encoder.max_length} tokens. "
                "Raise the maximum length, and check that chats have turns of the `assistant`."
            )
        return rows

    def loss(self, params: PyTree, row: dict[str, Any]) -> jax.Array:
        """The loss on one row of `encode`: of its label, or the mean over its learned tokens."""
        return self._mean_losses(params, jax.tree.map(lambda x: x[None], row))[0]

    def losses(self, params: PyTree, rows: dict[str, Any]) -> jax.Array:
        """`loss` for each row of `encode`."""
        program = trace(self._each_loss, params, rows)
        return compiled(Program.__call__, program)(program, params, rows)

    def merge(self, params: PyTree) -> Any:
        """The Hugging Face model with these parameters. Where peft made the adapters, its own."""
        net = self._network.net
        model = net.merge(objectives.without_offset(params), net.model_state)
        if OFFSET in params:
            head.shift(model, params[OFFSET])
        return model

    def save(self, params: PyTree, folder: str | os.PathLike[str]) -> None:
        """Write the model with its tokenizer, for `from_pretrained`. After LoRA, a peft adapter."""
        loaded, net = self._loaded, self._network.net
        factors = adapters.factors_of(params, loaded, net) if self._setup.has_own_factors else {}

        def without_factors(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
            return 0 * leaf if ".".join(entry.key for entry in path[:-2]) in factors else leaf

        if factors and not (self.classes or loaded.holds_adapter):  # no weight of it is saved
            model = adapters.blank(net)
        else:
            model = self.merge(jax.tree.map_with_path(without_factors, params))
        model = adapters.with_factors(model, factors, loaded) if factors else model
        adapters.save(model, loaded, local_path(folder, "folder"))

    def tokens(self, row: int) -> list[str]:
        """A training row's text in a piece per token, and last what was cut off."""
        return self._loaded.encoder.pieces(self.texts, row)

    def _each_loss(self, params: PyTree, rows: dict[str, Any]) -> jax.Array:
        count, width = rows["mask"].shape
        parts = -(-count // max(1, _TOKENS_AT_ONCE // width))
        numbers = np.resize(np.arange(count), (parts, -(-count // parts)))  # the first fill it up
        on_part = jax.checkpoint(lambda part: self._mean_losses(params, part))
        return jax.lax.map(on_part, jax.tree.map(lambda x: x[numbers], rows)).ravel()[:count]

    def _mean_losses(self, params: PyTree, rows: dict[str, Any]) -> jax.Array:
        with measuring():
            totals = self._network.losses(params, rows, jnp.ones((1, 1)))
        return totals if self.classes else totals / jnp.maximum(1, rows["mask"].sum(1))


def _can_be_centred(loaded: loading.Loaded) -> bool:
    labels = loaded.encoder.labels
    is_new = labels is not None and not labels.is_own and labels.kind == ONE_CLASS
    return is_new and head.last_layer(loaded.model)[1].bias is not None


def _require_texts(texts: Any) -> None:
    if not isinstance(texts, Texts):
        raise TypeError(
            f"`texts` is a {type(texts).__name__}. Pass `data.texts(path)` or `data.Texts([...])`."
        )
    if not any(texts.text):
        raise ValueError("No row has any text. Check the `text` column.")
