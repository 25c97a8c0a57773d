"""A head that is solved in closed form (Bertinetto, Henriques, Torr and Vedaldi 2019)."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

from metagrad._checks import PyTree, describe, require_positive, whole_number
from metagrad._core.state import Context, State
from metagrad.config import at_full_precision
from metagrad.fewshot._examples import on_real_rows, one_unless_lost, rows_of, unpacked
from metagrad.fewshot._method import Criterion, Method, Model, require_trained


class Ridge(Method):
    """Fit a linear head to the support's embeddings by ridge regression, and learn through that.

    With the embeddings X and the targets Y, both centred, the head is
    `solve(X.T @ X + strength * I, X.T @ Y)` (Bertinetto et al. 2019). The strength is learned, and
    so is a scale for the logits.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(outputs, y)`. By default cross-entropy, or the squared error.
        ways: The number of classes, as for `ProtoNet`, or None for regression.
        strength: Where the penalty starts.
        scale: Where the logits' scale starts.

    >>> import metagrad as mg
    >>> method = Ridge(lambda _, x: x, ways=None, strength=1e-3)
    >>> trained = mg.Learner(method.loss, optax.adam(1e-3)).init(method.init(None)[0])
    >>> x = jnp.array([[0.0], [1.0], [2.0]])
    >>> round(method.predict(method.adapt(trained, (x, 2 * x + 1)), 5 + x[:1]).item(), 1)
    11.0
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion | None = None,
        *,
        ways: int | None,
        strength: float = 1.0,
        scale: float = 10.0,
    ) -> None:
        self.ways = None if ways is None else whole_number(ways, "ways", least=1)
        usual = optax.softmax_cross_entropy_with_integer_labels if ways else optax.squared_error
        super().__init__(model, criterion or usual)
        require_positive(strength, "strength")
        require_positive(scale, "scale")
        self.strength, self.scale = strength, scale

    def init(self, params: PyTree, model_state: PyTree = None) -> tuple[PyTree, PyTree]:
        logs = {"log_strength": jnp.log(self.strength), "log_scale": jnp.log(self.scale)}
        return {"params": params, **logs}, model_state

    def adapt(self, trained: State, support: PyTree, *, steps: int | None = None) -> State:
        meta, (x, y, mask) = require_trained(trained).params, unpacked(support)
        ctx = Context(jnp.int32(0), trained.key, trained.model_state, training=True)
        embeddings, model_state = on_real_rows(
            lambda x: self.apply(meta["params"], ctx, x), x, mask
        )
        # A solve needs more digits than half precision has.
        x = lax.collapse(embeddings, 1).astype(jnp.promote_types(embeddings.dtype, jnp.float32))
        rows, targets = rows_of(mask, len(x))[:, None], self._targets(y, x.dtype)
        flat = targets.reshape(len(x), -1)
        centre, mean = (z.mean(0, keepdims=True, where=rows) for z in (x, flat))
        kernel = at_full_precision(_solved)(
            jnp.where(rows, x - centre, 0),
            jnp.where(rows, flat - mean, 0),
            jnp.exp(meta["log_strength"]).astype(x.dtype),
        )
        if self.ways:
            scale = (jnp.exp(meta["log_scale"]) * one_unless_lost(y, self.ways, mask)).astype(
                x.dtype
            )
            kernel, mean = scale * kernel, jnp.where(mean == 0, -jnp.inf, scale * mean)
        head = {"centre": centre, "kernel": kernel, "bias": mean.reshape(1, *targets.shape[1:])}
        return State(
            {"embedding": meta["params"], **head}, None, model_state, trained.key, ctx.step
        )

    def predict(self, adapted: State, x: PyTree) -> jax.Array:
        head = adapted.params
        embeddings = super().predict(adapted.replace(params=head["embedding"]), x)
        outputs = (lax.collapse(embeddings, 1) - head["centre"]) @ head["kernel"]
        return outputs.reshape(-1, *head["bias"].shape[1:]) + head["bias"]

    def _targets(self, y: jax.Array, dtype: jnp.dtype) -> jax.Array:
        is_label = jnp.issubdtype(y.dtype, jnp.integer)
        if (self.ways is None) == is_label or (is_label and y.ndim != 1):
            raise TypeError(
                f"The support's `y` is {describe(y)}, and `ways` is {self.ways}. Pass one integer "
                "label per example with a number of classes, or floats with `ways=None`."
            )
        if self.ways is None:
            return jnp.asarray(y, dtype)
        return jax.nn.one_hot(y, self.ways, dtype=dtype)


def _solved(x: jax.Array, y: jax.Array, strength: jax.Array) -> jax.Array:
    """In the smaller of the two spaces, of examples and of features."""
    penalty = strength * jnp.eye(min(x.shape), dtype=x.dtype)
    if len(x) <= x.shape[1]:
        return x.T @ jnp.linalg.solve(x @ x.T + penalty, y)
    return jnp.linalg.solve(x.T @ x + penalty, x.T @ y)
