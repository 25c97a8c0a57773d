"""Prototypical networks (Snell, Swersky and Zemel 2017)."""

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree, describe, whole_number
from metagrad._core.state import Context, State
from metagrad.fewshot._examples import on_real_rows, one_unless_lost, unpacked
from metagrad.fewshot._method import Criterion, Method, Model, require_trained


class ProtoNet(Method):
    """Classify by the distance to each class's mean embedding. Nothing is adapted by gradient.

    The model's outputs are the embeddings, and `logits[c] = -|model(x) - prototypes[c]|**2`
    (Snell, Swersky and Zemel 2017).
    The adapted `params` are `{"embedding": ..., "prototypes": ..., "counts": ...}`.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(logits, y)`. Its mean is the loss.
        ways: The number of classes. One without a support example has the logit -inf. A label
            outside 0 to `ways - 1` makes all logits NaN.

    >>> import optax
    >>> cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    >>> method = ProtoNet(lambda w, x: x @ w, cross_entropy, ways=5)
    """

    def __init__(self, model: Model, criterion: Criterion, *, ways: int) -> None:
        super().__init__(model, criterion)
        self.ways = whole_number(ways, "ways", least=1)

    def adapt(self, trained: State, support: PyTree, *, steps: int | None = None) -> State:
        params, (x, y, mask) = require_trained(trained).params["params"], unpacked(support)
        if not jnp.issubdtype(y.dtype, jnp.integer) or y.ndim != 1:
            raise TypeError(
                f"The support's `y` is {describe(y)}, but prototypes need one integer label per "
                "example. For regression, choose another method."
            )
        ctx = Context(jnp.int32(0), trained.key, trained.model_state, training=True)
        embeddings, model_state = on_real_rows(lambda x: self.apply(params, ctx, x), x, mask)
        members = jax.nn.one_hot(y, self.ways, axis=0, dtype=embeddings.dtype)
        if mask is not None:
            members = jnp.where(mask.rows[None], members, 0)
        counts = members.sum(1)
        prototypes = members / counts.clip(min=1)[:, None] @ lax.collapse(embeddings, 1)
        prototypes *= one_unless_lost(y, self.ways, mask).astype(prototypes.dtype)
        params = {"embedding": params, "prototypes": prototypes, "counts": counts}
        return State(params, None, model_state, trained.key, ctx.step)

    def predict(self, adapted: State, x: PyTree) -> jax.Array:
        embeddings = super().predict(adapted.replace(params=adapted.params["embedding"]), x)
        offsets = lax.collapse(embeddings, 1)[:, None] - adapted.params["prototypes"][None]
        absent = jnp.where(adapted.params["counts"] > 0, 0, jnp.inf).astype(offsets.dtype)
        return -jnp.square(offsets).sum(-1) - absent[None]
