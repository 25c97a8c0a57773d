"""The losses of a fine-tuning, with a weight for each row or token of the training rows."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from optax import softmax_cross_entropy_with_integer_labels as _cross_entropy

from metagrad import models
from metagrad._checks import PyTree
from metagrad._core.state import Context
from metagrad._finetuning import head, packing
from metagrad._finetuning.labels import Labels
from metagrad._finetuning.recipe import Recipe
from metagrad._jaxpr.hoisting import in_pieces
from metagrad.config import at_full_precision

Rows: TypeAlias = dict[str, Any]  # as an `Encoder` gives them

OFFSET = "offset of the logits"
_OFFSET_BATCHES = 3


class Network:
    """A split model, on encoded rows. `labels` is None for a language model.

    `logit_bytes` is what one token's logits take in a meta-gradient.
    """

    def __init__(
        self, net: models.SplitModel, labels: Labels | None, pads_left: bool, logit_bytes: int
    ) -> None:
        self.net, self.labels, self._pads_left = net, labels, pads_left
        self._logit_bytes = logit_bytes
        self.packable = 0  # the widest line of tokens that PyTorch has confirmed

    def apply(self, params: PyTree, *args: Any, **kwargs: Any) -> Any:
        """Dropout is off, since it would make training rough."""
        ctx = Context(jnp.int32(0), None, self.net.model_state, False)
        return at_full_precision(self.net.apply)(without_offset(params), ctx, *args, **kwargs)[0]

    def losses(self, params: PyTree, rows: Rows, weights: jax.Array) -> jax.Array:
        """Each row's weighted loss, which for a language model is the sum over its tokens."""
        if not self.labels:
            ids, every = jnp.asarray(rows["ids"]), jnp.arange(rows["mask"].size)
            losses = self._token_losses(params, self.unpacked(ids[:, :-1]), ids[:, 1:], every)
            return (weights * rows["mask"] * losses.reshape(rows["mask"].shape)).sum(1)
        logits = self.logits(params, rows, weights) + params.get(OFFSET, 0)
        return _row_weights(rows, weights) * self.labels.losses(logits, rows["label"])

    def unpacked(self, ids: jax.Array) -> dict[str, Any]:
        """A language model's arguments for a row in each line."""
        if ids.shape[1] > self.packable:
            return {"input_ids": ids}
        # Each further form of call would be compared with PyTorch, which takes seconds.
        positions = jax.lax.broadcasted_iota(ids.dtype, ids.shape, 1)
        return packing.inputs(ids, 0 * positions, positions)

    def scored_sum(
        self, params: PyTree, inputs: Any, most: int, targets: Any, is_scored: Any, weights: Any
    ) -> jax.Array:
        """The weighted loss of at `most` so many tokens. Only they pass the output layer."""
        most = min(most, is_scored.size)
        (places,) = jnp.nonzero(is_scored.ravel(), size=most, fill_value=0)
        own = jnp.broadcast_to(weights, is_scored.shape).ravel()[places]
        own = jnp.where(jnp.arange(most) < is_scored.sum(), own, 0)
        return (own * self._token_losses(params, inputs, targets, places)).sum()

    def _token_losses(self, params: PyTree, inputs: Any, targets: Any, places: Any) -> jax.Array:
        def at(places: jax.Array) -> jax.Array:
            logits = self.apply(params, method=_logits_at, positions=places, **inputs)
            return _cross_entropy(logits, targets.ravel()[places])

        return in_pieces(at, places.astype(jnp.int32), self._pieces(len(places)))

    def _pieces(self, tokens: int) -> int:
        """One long row's logits can exceed the budget of a micro-batch."""
        count = Recipe.parts(tokens, max(1, self._logit_bytes))
        return count if count > 2 else 1  # two spare too little to pay for computing them again

    def spared_bytes(self, tokens: int) -> int:
        """Of the logits of so many tokens, what is not held at one time."""
        return self._logit_bytes * (tokens - tokens // self._pieces(tokens))

    def logits(self, params: PyTree, rows: Rows, weights: jax.Array) -> jax.Array:
        """A classifier's."""
        # A row has one loss, whose weight is its tokens' mean. The rest scales their embeddings.
        gains = 1 + rows["mask"] * (weights - _row_weights(rows, weights)[:, None])
        inputs = self.inputs(rows, gains=gains.astype(jnp.float32))
        return self.apply(params, method=_classify, **inputs)

    def inputs(self, rows: Rows, **more: jax.Array) -> dict[str, Any]:
        """A classifier's arguments."""
        seen = jnp.asarray(rows["mask"], jnp.int32).at[:, 0].set(1)  # or an empty row gives NaN
        found = {"input_ids": rows["ids"], "attention_mask": seen, **more}
        found |= {"token_type_ids": rows["types"]} if "types" in rows else {}
        if not self._pads_left:
            return found
        return {name: jax.vmap(jnp.roll)(x, -seen.sum(1)) for name, x in found.items()}


class Padded:
    """Steps on batches of padded rows.

    `feed` has the row numbers of each step, with -1 for none. The loss is the weighted sum over the
    rows, divided by the count of all that a step learns: with `per_step` of its own tokens or rows,
    and otherwise of an average step's.
    """

    def __init__(
        self, parts: int, network: Network, rows: Rows, order: np.ndarray, per_step: bool
    ) -> None:
        self.feed, self._order, self._parts = order, order, parts
        self._network, self._rows = network, jax.tree.map(jnp.asarray, rows)
        counts = rows["mask"].any(1) if network.labels else rows["mask"].sum(1)
        self._scored = np.append(counts, 0)  # by a row's number, also -1
        self._counts = jnp.asarray(counts, jnp.int32) if per_step else None
        self._scale = 1.0 if per_step else float(order.size / counts[order[order >= 0]].sum())

    def steps(self, weights: jax.Array) -> tuple[Callable[..., PyTree], Callable[..., jax.Array]]:
        """`load(numbers)` and `loss(params, batch)`."""
        # The weights are looked up before the loss, so that a step back touches only those.
        return lambda numbers: self._batch(numbers, weights), self._loss

    def finished(self, params: PyTree, weights: jax.Array) -> PyTree:
        """The result of training, from its last parameters."""
        return params

    def added(self, params: PyTree, rows: Rows, step: jax.Array) -> jax.Array:
        """The slope of a step's loss by the weight of each further row, at zero."""
        weights = self._shared(jnp.asarray(self._order)[step], jnp.ones((1, 1)))
        return self._scale / self._order.shape[1] * self._network.losses(params, rows, weights)

    def _loss(self, params: PyTree, batch: PyTree) -> jax.Array:
        (rows, weights), network = batch, self._network
        if network.labels:
            return self._scale * network.losses(params, rows, weights).mean()
        inputs, targets = network.unpacked(rows["ids"][:, :-1]), rows["ids"][:, 1:]
        total = network.scored_sum(params, inputs, self._most(), targets, rows["mask"], weights)
        return self._scale * total / len(targets)

    def _most(self) -> int:
        """The most scored tokens in any micro-batch."""
        counts = self._scored[self.feed].reshape(*self.feed.shape[:2], -1).sum(2)
        return max(
            int(part.sum(1).max(initial=1)) for part in np.array_split(counts, self._parts, 1)
        )

    def _batch(self, numbers: Any, weights: jax.Array) -> tuple[Rows, jax.Array]:
        own = jnp.where(numbers[:, None] < 0, 0, weights[numbers].reshape(len(numbers), -1))
        rows = jax.tree.map(lambda column: column[numbers], self._rows)
        if not self._network.labels:
            rows["mask"] &= numbers[:, None] >= 0
        return rows, self._shared(numbers, own)

    def _shared(self, numbers: jax.Array, weights: jax.Array) -> jax.Array:
        if self._counts is None:
            return weights
        count = jnp.where(numbers < 0, 0, self._counts[numbers]).sum()
        return weights * (self._order.shape[1] / count)


class Packed(Padded):
    """The same, on lines of tokens. `feed` has the row numbers of each step and line."""

    def __init__(self, lines: np.ndarray, lengths: np.ndarray, *args: Any) -> None:
        super().__init__(*args)
        self.feed, self._lengths = lines, jnp.asarray(lengths)

    def _batch(self, numbers: Any, weights: jax.Array) -> Any:
        rows, positions = packing.places(numbers, self._lengths, self._rows["mask"].shape[1])
        own = weights[rows, positions % weights.shape[1]] if weights.ndim > 1 else weights[rows]
        is_scored = (rows >= 0) & self._rows["mask"][rows, positions]
        ids, targets = (self._rows["ids"][rows, positions + shift] for shift in (0, 1))
        return ids, rows, positions, targets, is_scored, self._shared(numbers, own)

    def _loss(self, params: PyTree, batch: PyTree) -> jax.Array:
        total = self._network.scored_sum(
            params, packing.inputs(*batch[:3]), self._most(), *batch[3:]
        )
        return self._scale * self.feed.shape[1] / self._order.shape[1] * total / len(batch[0])


class Centred(Padded):
    """For a new head, whose logits are centred on each batch. That spans its `parts`."""

    def steps(self, weights: jax.Array) -> tuple[Callable[..., PyTree], Callable[..., jax.Array]]:
        counts = self._class_counts(weights)

        def loss(params: PyTree, numbers: jax.Array) -> jax.Array:
            rows, own = self._batch(numbers, weights)
            logits, offset = self._logits(params, numbers, weights, counts)
            losses = _cross_entropy(logits + offset, rows["label"])
            return self._scale * (_row_weights(rows, own) * losses).mean()

        return lambda numbers: numbers, loss

    def finished(self, params: PyTree, weights: jax.Array) -> PyTree:
        last, counts = self._order[-_OFFSET_BATCHES:].ravel(), self._class_counts(weights)
        return params | {OFFSET: self._logits(params, last, weights, counts)[1]}

    def added(self, params: PyTree, rows: Rows, step: jax.Array) -> jax.Array:
        numbers, ones = jnp.asarray(self._order)[step], jnp.ones(len(self._rows["mask"]))
        logits, offset = self._logits(params, numbers, ones, self._class_counts(ones))
        weights, labels = (numbers >= 0).astype(logits.dtype), self._rows["label"][numbers]
        pull = jax.grad(lambda offset: weights @ _cross_entropy(logits + offset, labels))(offset)
        own = self._network.logits(params, rows, jnp.ones((1, 1)))
        # A row also moves the mean that all are centred on.
        moved = (own - head.mean(logits, weights)) / head.total(weights)
        slopes = _cross_entropy(own + offset, rows["label"]) - (pull * moved).sum(1)
        return self._scale / self._order.shape[1] * rows["mask"].any(1) * slopes

    def _class_counts(self, weights: jax.Array) -> jax.Array:
        assert self._network.labels is not None
        every = _row_weights(self._rows, weights.reshape(len(self._rows["mask"]), -1))
        return jnp.bincount(self._rows["label"], every, length=len(self._network.labels.names))

    def _logits(
        self, params: PyTree, numbers: Any, weights: jax.Array, counts: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Some rows' logits, and their offset."""

        def of_part(part: jax.Array) -> jax.Array:
            return self._network.logits(params, *self._batch(part, weights))

        parts = numbers.reshape(-1, self._order.shape[1] // self._parts)
        found = jax.lax.map(jax.checkpoint(of_part), parts) if len(parts) > 1 else of_part(numbers)
        logits = found.reshape(len(numbers), -1)
        return logits, head.offset(logits, _row_weights(*self._batch(numbers, weights)), counts)


def without_offset(params: PyTree) -> PyTree:
    """The model's own parameters."""
    return {name: value for name, value in params.items() if name != OFFSET}


def _row_weights(rows: Rows, weights: jax.Array) -> jax.Array:
    return (weights * rows["mask"]).sum(1) / jnp.maximum(1, rows["mask"].sum(1))


def _classify(model: Any, *, gains: Any, **inputs: Any) -> Any:
    def scale(_: Any, ids: Any, embedded: Any) -> Any:
        is_time_first = model.config.model_type == "xlnet"
        return embedded * (gains.T if is_time_first else gains)[..., None]

    with model.get_input_embeddings().register_forward_hook(scale):
        return model(**inputs).logits


def _logits_at(model: Any, *, positions: Any, **inputs: Any) -> Any:
    """For these tokens, counted through all lines."""
    shape, layer, picks = inputs["input_ids"].shape, model.get_output_embeddings(), []

    def picked(x: Any) -> Any:
        picks.append(True)
        return x.flatten(0, 1)[positions % shape.numel()][None]  # made-up ones may be too large

    def before(_: Any, given: Any) -> Any:
        is_by_token = len(given) == 1 and given[0].shape[:-1] == shape
        return picked(given[0]) if is_by_token else None

    with contextlib.nullcontext() if layer is None else layer.register_forward_pre_hook(before):
        logits = model(**inputs).logits
    return (logits if picks else picked(logits))[0]
