"""Fine-tuning of a pretrained model, as the `train` and `measure` that attribution takes."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import softmax_cross_entropy_with_integer_labels as _cross_entropy

from metagrad import models
from metagrad._checks import PyTree, whole_number
from metagrad._core.learner.learner import Learner
from metagrad._core.loop.feeds import each
from metagrad._core.loop.unroll import unroll
from metagrad._core.state import Context
from metagrad._finetuning import head, packing, pretrained
from metagrad._finetuning.recipe import Recipe
from metagrad._jaxpr.program import Program, compiled, trace
from metagrad.config import at_full_precision
from metagrad.data import Texts
from metagrad.models._lora import thawed

# A meta-gradient's bytes per token, for each unit of a layer's width and each word predicted.
_BYTES_PER_UNIT, _BYTES_PER_WORD = 400, 24
_BYTES_PER_UNIT_IN_A_LOOP = 80  # which stores only products
# By whether it is LoRA, and whether a new head does most of the learning.
_RATES = {(True, False): 8e-4, (True, True): 3e-5, (False, False): 1e-5, (False, True): 1e-6}
_OFFSET, _OFFSET_BATCHES = "offset of the logits", 3
_CURVATURE_ROWS = 128


class Finetuning:
    """A smooth, repeatable fine-tuning of a causal language model or a classifier on texts.

    Pass `train`, `loss` and `encode(queries)` to `influence`, `check` or `select`.

    Args:
        model: A name on the Hugging Face hub, or a folder. No code from there is run. A model that
            is not a causal language model is trained as a classifier, on `texts.label`.
        texts: From `data.texts`. A row without text is not trained on, and so scores zero.
        lora: Train adapters of this rank in place of all the weights. Only their `up` factors
            learn, and the output layer gets one too.
        epochs: By default enough for 15 steps, but at most 8.
        batch_size: By default a third of the rows, from 16 to 256.
        max_length: Longer rows are cut to this many tokens.
        rate: How far a step moves a typical weight at most. By default 8e-4 with LoRA and 1e-5
            without, or 3e-5 and 1e-6 under a new head, whose last layer chooses its own.
        seed: For the order of the rows, the adapters and a new head.

    Attributes:
        texts: As given.
        shape: `(rows, tokens)`, for a weight per token. A row's scores add up to its own.
        start: The parameters before training.
        classes: The labels in the order of the logits, or None for a language model.
        settings: All that was chosen, with the counts of rows that are `cut` and `empty`.

    >>> job = Finetuning("distilbert/distilgpt2", Texts(["A row."] * 9), lora=8)  # doctest: +SKIP
    >>> job.merge(job.train(jnp.ones(9))).save_pretrained("tuned")  # doctest: +SKIP
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        texts: Texts,
        *,
        lora: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        max_length: int = 128,
        rate: float | None = None,
        seed: int = 0,
    ) -> None:
        _require_texts(texts)
        max_length = whole_number(max_length, "max_length", least=3)
        module, self._encoder = pretrained.load(model, texts, max_length, seed)
        has_new_head = not self._encoder.has_own_classes
        self.texts, self.classes = texts, self._encoder.classes
        net = models.split(module if lora is None else pretrained.untied(module))
        self._net = net if lora is None else models.lora(net, jax.random.key(seed), rank=lora)
        self._new_layer = head.last_layer(module)[0] if has_new_head else None
        if lora and self._new_layer:
            self._net = thawed(self._net, self._new_layer)
        self.start, self._is_lora = self._net.params, lora is not None
        rows = self._encoder(texts)
        self.shape: tuple[int, int] = rows["mask"].shape
        used = np.flatnonzero(rows["mask"].any(1))
        config, words = module.config, 0 if self.classes else module.config.vocab_size
        units = config.num_hidden_layers * config.hidden_size
        is_looped = getattr(net._adapter, "stacks_layers", False)
        per_unit = _BYTES_PER_UNIT_IN_A_LOOP if is_looped else _BYTES_PER_UNIT
        row_bytes = self.shape[1] * (per_unit * units + _BYTES_PER_WORD * words)
        can_centre = has_new_head and head.last_layer(module)[1].bias is not None
        self._is_centred = can_centre and batch_size != 1
        rate = _RATES[self._is_lora, self._is_centred] if rate is None else rate
        self._recipe = Recipe.choose(len(used), row_bytes, epochs, batch_size, rate)
        self._order = self._recipe.order(used, seed)
        self._lines: Any = None if self.classes else self._packed(module, rows, row_bytes)
        self._optimizer = self._recipe.optimizer()
        if self._is_centred:
            some = np.random.default_rng(seed).permutation(used)[:_CURVATURE_ROWS]
            inputs = rows["ids"][some], rows["mask"][some], self._recipe.batch_size
            of_head = self._recipe.head_optimizer(head.curvature(module, *inputs))
            is_head = jax.tree.map_with_path(self._is_in_new_layer, self.start)
            self._optimizer = optax.partition({False: self._optimizer, True: of_head}, is_head)
        # Each token of a language model counts alike, and each row of a classifier.
        counted = len(used) if self.classes else rows["mask"].sum()
        self._scale = float(self._order.size / self._recipe.epochs / counted)
        self._rows = jax.tree.map(jnp.asarray, rows)
        lines = (self._order if self._lines is None else self._lines).shape[1]
        read = module.num_parameters(exclude_embeddings=True) + words * config.hidden_size
        self.settings: dict[str, Any] = vars(self._recipe) | {
            "lora": lora,
            "max_length": self._encoder.max_length,
            "seed": seed,
            "cut": int(rows["cut"].sum()),
            "empty": len(texts) - len(used),
            "flops": (4 if lora else 6) * read * self._recipe.steps * lines * self.shape[1],
            "weight_bytes": 4 * module.num_parameters(),
            "step_bytes": row_bytes * lines // self._recipe.microbatches,
        }

    def train(self, weights: jax.Array) -> PyTree:
        """The parameters after training with a weight for each row, or for each token."""
        counts = self._class_counts(weights) if self._is_centred else None

        # The weights are looked up before the loss, so that a step back touches only those.
        def load(numbers: jax.Array) -> PyTree:
            if self._lines is not None:
                return self._packed_batch(numbers, weights)
            return numbers if self._is_centred else self._batch(numbers, weights)

        def loss(params: PyTree, batch: PyTree, ctx: Context) -> jax.Array:
            if self._is_lora:
                params = jax.tree.map_with_path(_frozen_if_down, params)
            if self._lines is not None:
                return self._scale * self._packed_loss(params, *batch)
            if not self._is_centred:
                return self._scale * self._losses(params, *batch).mean()
            rows, own = self._batch(batch, weights)
            logits, offset = self._centred_logits(params, batch, weights, counts)
            losses = _cross_entropy(logits + offset, rows["label"])
            return self._scale * (_row_weights(rows, own) * losses).mean()

        feed = each(self._order if self._lines is None else self._lines, load)
        parts = 1 if self._is_centred else self._recipe.microbatches
        learner = Learner(loss, self._optimizer, microbatches=parts)
        params = unroll(learner.step, learner.init(self.start), feed)[0].params
        if not self._is_centred:
            return params
        last = self._order[-_OFFSET_BATCHES:].ravel()
        return params | {_OFFSET: self._centred_logits(params, last, weights, counts)[1]}

    def encode(self, texts: Texts) -> dict[str, np.ndarray]:
        """The `queries` for these texts. Its entry `"cut"` tells which rows were too long."""
        _require_texts(texts)
        return self._encoder(texts)

    def loss(self, params: PyTree, row: dict[str, Any]) -> jax.Array:
        """The cross-entropy on one row of `encode`: of its label, or per token."""
        total = self._losses(params, jax.tree.map(lambda x: x[None], row), jnp.ones((1, 1)))[0]
        return total if self.classes else total / jnp.maximum(1, row["mask"].sum())

    def losses(self, params: PyTree, rows: dict[str, Any]) -> jax.Array:
        """`loss` for each row of `encode`."""
        program = trace(self._each_loss, params, rows)
        return compiled(Program.__call__, program)(program, params, rows)

    def merge(self, params: PyTree) -> Any:
        """The Hugging Face model with these parameters."""
        model = self._net.merge(_without_offset(params), self._net.model_state)
        if _OFFSET in params:
            head.shift(model, params[_OFFSET])
        return model

    def tokens(self, row: int) -> list[str]:
        """A training row's text in a piece per token, and last what was cut off."""
        return self._encoder.pieces(self.texts.text[row])

    def _is_in_new_layer(self, path: tuple[Any, ...], _: jax.Array) -> bool:
        return ".".join(entry.key for entry in path).startswith(f"{self._new_layer}.")

    def _packed(self, module: Any, rows: dict[str, np.ndarray], row_bytes: int) -> Any:
        """The lines of each step, filled up to parts of equal size. None if rows stay padded."""
        lengths = rows["mask"].sum(1)
        lines = packing.lines_for(self._order, lengths, self.shape[1])
        if lines is None or not packing.is_exact(module, rows["ids"][lengths.argmax(), :-1]):
            return None
        parts = Recipe.parts(lines.shape[1], row_bytes)
        self._recipe = dataclasses.replace(self._recipe, microbatches=parts)
        self._lengths = jnp.asarray(lengths)
        return np.pad(lines, [(0, 0), (0, -lines.shape[1] % parts), (0, 0)], constant_values=-1)

    def _packed_batch(self, lines: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
        rows, positions = packing.places(lines, self._lengths, self.shape[1])
        own = weights[rows, positions % weights.shape[1]] if weights.ndim > 1 else weights[rows]
        ids, targets = (self._rows["ids"][rows, positions + shift] for shift in (0, 1))
        return ids, rows, positions, targets, jnp.where(rows < 0, 0, own)

    def _packed_loss(self, params: PyTree, *batch: jax.Array) -> jax.Array:
        """As the mean over a padded batch."""
        *tokens, targets, weights = batch
        logits = self._apply(params, **packing.inputs(*tokens)).logits
        share = self._lines.shape[1] / self._order.shape[1]
        return share * (weights * _cross_entropy(logits, targets)).sum(1).mean()

    def _apply(self, params: PyTree, *args: Any, **kwargs: Any) -> Any:
        """Dropout is off, since it would make training rough."""
        ctx = Context(jnp.int32(0), None, self._net.model_state, False)
        return at_full_precision(self._net.apply)(params, ctx, *args, **kwargs)[0]

    def _each_loss(self, params: PyTree, rows: dict[str, Any]) -> jax.Array:
        return jax.lax.map(jax.checkpoint(lambda row: self.loss(params, row)), rows)

    def _batch(self, numbers: Any, weights: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        own = jnp.where(numbers[:, None] < 0, 0, weights[numbers].reshape(len(numbers), -1))
        return jax.tree.map(lambda column: column[numbers], self._rows), own

    def _losses(self, params: PyTree, rows: dict[str, Any], weights: jax.Array) -> jax.Array:
        """Each row's weighted loss."""
        logits = self._logits(_without_offset(params), rows, weights)
        if not self.classes:
            return (weights * rows["mask"] * _cross_entropy(logits, rows["ids"][:, 1:])).sum(1)
        losses = _cross_entropy(logits + params.get(_OFFSET, 0), rows["label"])
        return _row_weights(rows, weights) * losses

    def _logits(self, params: PyTree, rows: dict[str, Any], weights: jax.Array) -> jax.Array:
        mask = rows["mask"]
        if not self.classes:
            return self._apply(params, rows["ids"][:, :-1]).logits
        # A row has one loss, whose weight is its tokens' mean. The rest scales their embeddings.
        gains = 1 + mask * (weights - _row_weights(rows, weights)[:, None])
        seen = jnp.asarray(mask, jnp.int32).at[:, 0].set(1)  # or pooling an empty row gives NaN
        inputs = rows["ids"], seen, gains.astype(jnp.float32)
        return self._apply(params, *inputs, method=_classify)

    def _class_counts(self, weights: jax.Array) -> jax.Array:
        every = _row_weights(self._rows, weights.reshape(self.shape[0], -1))
        return jnp.bincount(self._rows["label"], every, length=len(self.classes or ()))

    def _centred_logits(
        self, params: PyTree, numbers: Any, weights: jax.Array, counts: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Some rows' logits and their offset, which spans the micro-batches."""

        def of_part(part: jax.Array) -> jax.Array:
            return self._logits(params, *self._batch(part, weights))

        parts = numbers.reshape(-1, self._order.shape[1] // self._recipe.microbatches)
        found = jax.lax.map(jax.checkpoint(of_part), parts) if len(parts) > 1 else of_part(numbers)
        logits = found.reshape(len(numbers), -1)
        return logits, head.offset(logits, _row_weights(*self._batch(numbers, weights)), counts)


def _row_weights(rows: dict[str, Any], weights: jax.Array) -> jax.Array:
    return (weights * rows["mask"]).sum(1) / jnp.maximum(1, rows["mask"].sum(1))


def _without_offset(params: PyTree) -> PyTree:
    return {name: value for name, value in params.items() if name != _OFFSET}


def _frozen_if_down(path: tuple[Any, ...], factor: jax.Array) -> jax.Array:
    """Two factors that learn amplify each other, and so a small change of the data."""
    return jax.lax.stop_gradient(factor) if path[-1].key == "down" else factor


def _classify(model: Any, ids: Any, mask: Any, gains: Any) -> Any:
    with model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, embedded: embedded * gains[..., None]
    ):
        return model(input_ids=ids, attention_mask=mask).logits


def _require_texts(texts: Any) -> None:
    if not isinstance(texts, Texts):
        raise TypeError(
            f"`texts` is a {type(texts).__name__}. Pass `data.texts(path)` or `data.Texts([...])`."
        )
    if not any(texts.text):
        raise ValueError("No row has any text. Check the `text` column.")
