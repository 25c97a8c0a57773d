"""Prototypical networks (Snell, Swersky and Zemel 2017)."""

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree, describe, whole_number
from metagrad._core.state import Context, State
from metagrad.fewshot._method import Criterion, Method, Model, require_trained


class ProtoNet(Method):
    """Classify by the distance to each class's mean embedding. Nothing is adapted by gradient.

    The model's outputs are the embeddings, and `logits[c] = -|model(x) - prototypes[c]|**2`
    (Snell, Swersky and Zemel 2017).
    The adapted `params` are `{"embedding": ..., "prototypes": ...}`.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(logits, y)`. Its mean is the loss.
        ways: The number of classes. Each label from 0 to `ways - 1` needs a support example: one
            without any has a NaN logit.

    >>> import optax
    >>> cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    >>> method = ProtoNet(lambda w, x: x @ w, cross_entropy, ways=5)
    """

    def __init__(self, model: Model, criterion: Criterion, *, ways: int) -> None:
        super().__init__(model, criterion)
        self.ways = whole_number(ways, "ways", least=1)

    def adapt(self, trained: State, support: PyTree, *, steps: int | None = None) -> State:
        params, (x, y) = require_trained(trained).params["params"], support
        if not jnp.issubdtype(y.dtype, jnp.integer) or y.ndim != 1:
            raise TypeError(
                f"The support's `y` is {describe(y)}, but prototypes need one integer label per "
                "example. For regression, choose another method."
            )
        ctx = Context(jnp.int32(0), trained.key, trained.model_state, training=True)
        embeddings, model_state = self.apply(params, ctx, x)
        members = jax.nn.one_hot(y, self.ways, axis=0, dtype=embeddings.dtype)
        prototypes = members / members.sum(1, keepdims=True) @ lax.collapse(embeddings, 1)
        params = {"embedding": params, "prototypes": prototypes}
        return State(params, None, model_state, trained.key, ctx.step)

    def predict(self, adapted: State, x: PyTree) -> jax.Array:
        embeddings = super().predict(adapted.replace(params=adapted.params["embedding"]), x)
        offsets = lax.collapse(embeddings, 1)[:, None] - adapted.params["prototypes"][None]
        return -jnp.square(offsets).sum(-1)
