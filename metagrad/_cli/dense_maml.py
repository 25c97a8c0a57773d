"""One-step MAML on the fully connected network, with no copy of the kernels per task."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import metagrad as mg
from metagrad import data, fewshot
from metagrad._checks import PyTree
from metagrad._cli import networks


class DenseMAML(fewshot.MAML):
    """`MAML(networks.fully_connected, criterion, optax.sgd(rate), steps=1)` with less copying.

    A step of SGD adds `inputs.T @ shift` to a kernel, where `shift` is the step that SGD would take
    on a term added to the layer's output. So a task freezes the kernels and adapts those terms,
    which have only a row per support image. The result and its gradient are the same.
    """

    def loss(
        self, meta: PyTree, tasks: data.Task, ctx: mg.Context, *, mesh: Mesh | None = None
    ) -> mg.Loss:
        def support_loss(both: PyTree, support: PyTree, ctx: mg.Context) -> mg.Loss:
            (params, shifts), (x, y) = both, support
            logits, inputs = networks.shifted_fully_connected(params, x, lambda i, _: shifts[i])
            return mg.Loss(self.criterion(logits, y).mean(), aux=inputs)

        inner = mg.Learner(support_loss, self.optimizer, trainable=lambda p: "kernel" not in p)
        layers = [*meta["params"]["body"], meta["params"]["head"]]

        def query_logits(task: data.Task) -> jax.Array:
            zeros = [jnp.zeros((len(task.support[1]), len(layer["bias"]))) for layer in layers]
            state, info = inner.step(inner.init((meta["params"], zeros)), task.support)
            (adapted, shifts), inputs = state.params, info.aux
            return networks.shifted_fully_connected(
                adapted, task.query[0], lambda i, x: (x @ inputs[i].T) @ shifts[i]
            )[0]

        # Under vmap, all tasks share each product with a kernel.
        logits, labels = mg.map_tasks(query_logits, tasks, mesh=mesh), tasks.query[1]
        accuracy = jnp.mean(logits.argmax(-1) == labels)
        return mg.Loss(self.criterion(logits, labels).mean(), aux=accuracy)
