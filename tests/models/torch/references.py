"""A meta-gradient by PyTorch's own double backward, and the same through the adapter."""

import jax
import jax.numpy as jnp
import optax
import torch

import metagrad as mg
from metagrad.models._layout import flattened
from tests.support import assert_close

RATE = 0.3


def by_name(tree):
    return {".".join(path): leaf for path, leaf in flattened(tree).items()}


def in_torch(module, inputs, pick):
    """In training mode: the first output, and the gradient of the loss after one step."""
    params = {name: x for name, x in module.named_parameters() if x.requires_grad}
    inputs = {name: torch.tensor(x) for name, x in inputs.items()}

    def output(params):
        return pick(torch.func.functional_call(module.train(), params, kwargs=inputs))

    def gradient(value, **options):
        options |= {"allow_unused": True, "materialize_grads": True}
        return torch.autograd.grad(value, list(params.values()), **options)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        first = output(params)
        buffers = {name: x.numpy(force=True).copy() for name, x in module.named_buffers()}
        steps = gradient(first.sin().mean(), create_graph=True)
        adapted = {name: x - RATE * g for (name, x), g in zip(params.items(), steps, strict=True)}
        grads = gradient(output(adapted).sin().mean())
    return first.numpy(force=True), buffers, dict(zip(params, map(torch.Tensor.numpy, grads)))  # noqa: B905


def in_jax(net, inputs, pick):
    def loss(params, inputs, ctx):
        output, state = net.apply(params, ctx, **inputs)
        return mg.Loss(jnp.sin(pick(output)).mean(), model_state=state, aux=pick(output))

    def after_a_step(params):
        learner = mg.Learner(loss, optax.sgd(RATE))
        state, first = learner.step(learner.init(params, model_state=net.model_state), inputs)
        return learner.step(state, inputs)[1].loss, (first.aux, by_name(state.model_state))

    grads, (first, buffers) = jax.jit(jax.grad(after_a_step, has_aux=True))(net.params)
    return first, buffers, by_name(grads)


def assert_same_as_torch(module, inputs, pick=lambda output: output, tolerance=1e-9):
    found = in_jax(net := mg.models.split(module.double()), inputs, pick)
    expected = in_torch(module, inputs, pick)
    assert max(abs(grad).max() for grad in expected[2].values()) > 1e-4
    assert_close(found, expected, tolerance, tolerance / 100)
    return net
