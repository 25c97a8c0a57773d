"""Layers and operations of PyTorch itself, and what the adapter does about gradients and state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import metagrad as mg
from tests.models.torch.references import assert_same_as_torch
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(2, 4, 5, 6))


class Through(nn.Module):
    """The flat results of `fn(scale * x, *layers)`."""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)
        self.scale = nn.Parameter(torch.linspace(0.5, 1.5, 6))

    def forward(self, x):
        return torch.cat([y.flatten() for y in self.fn(x * self.scale, *self.layers)])


def each_layer(x, *layers):
    return [layer(x) for layer in layers]


def activations(x):
    x = x * (x > -0.5)  # many exact zeros
    names = "elu gelu hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu softplus"
    found = [getattr(functional, name)(x) for name in names.split()]
    return [*found, x.abs(), x.clamp(0, 1), x**2.0, x.erf(), functional.softplus(x + 800) - 800]


def along_axes(x):
    found = [x.var(1), x.std((0, 2), correction=0), x.cumsum(-1), x.logsumexp(2), x.prod(0)]
    found += [x.max(1).values, x.min(), x.amax((1, 2)), x.topk(2, 1).values, x.sort(2, True).values]
    found += [*torch.var_mean(x, 2), x[0, 0, :, 0].addmv(x[0, 0], x[1, 1, 1], alpha=2)]
    return [*found, x.log_softmax(1), functional.normalize(x), x.argmax(-1) * x.mean(-1)]


def moving(x):
    index = (x.abs() * 3).long() % 4
    y = x.clone()
    y[:, 1:4:2] = x[:, :2] * 2
    y[0, :, 1] += 1
    y[x > 1] = 0.5
    found = [y, x.gather(1, index[:, :2, :3]), x.scatter_add(1, index, x.sin()), x[:, index[0, 0]]]
    found += [x.flip(1).roll(2, -1), x.tril(), x.diagonal(1, 2, 3), x.repeat(1, 2, 1, 1)[:, 3:]]
    found += [functional.pad(x, (1, -1, 2, 0)), functional.pad(x, (2, 1, 0, 1), "reflect")]
    found += [x.unfold(-1, 3, 2), torch.einsum("abcd,ebcd->ae", x, x) / 99, *x.chunk(2, 1)]
    return [*found, x * torch.div(index - 2, 2, rounding_mode="trunc"), x * (index / 3)]


def attending(x):
    attend, mask = functional.scaled_dot_product_attention, torch.arange(25).view(5, 5) % 7 > 4
    long = x.view(1, 1, -1, 1)
    grouped = attend(x, x[:, :2], x[:, 2:], enable_gqa=True, scale=0.3)
    return [grouped, attend(x, x, x, mask), attend(long, long, long, is_causal=True)]


def stopping(x):
    with torch.no_grad():
        fixed = x.tanh() + x.mT.sum()
    return [x * x.detach(), x * x.data.cos(), x * fixed, x + (x.round() - x).detach()]


CASES = {
    "activations": lambda: Through(activations),
    "along axes": lambda: Through(along_axes),
    "moving": lambda: Through(moving),
    "attending": lambda: Through(attending),
    "stopping": lambda: Through(stopping),
    "windows": lambda: Through(
        each_layer,
        nn.Conv2d(4, 2, (2, 3), 2, 1, (2, 1), groups=2),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 4)),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample((7, 4), mode="bicubic", align_corners=True),
        nn.Upsample(scale_factor=1.5),
    ),
    "norms": lambda: Through(
        each_layer,
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
        nn.LayerNorm((5, 6)),
        nn.RMSNorm(6),
    ),
    "sequences": lambda: Through(
        lambda x, lstm, gru, block: [lstm(x[0, :2])[0], gru(x[0, :2])[0], block(x[1])],
        nn.LSTM(6, 2),
        nn.GRU(6, 2),
        nn.TransformerEncoderLayer(6, 2, 4, dropout=0.0),
    ),
}


@pytest.mark.parametrize("build", CASES.values(), ids=CASES)
@pytest.mark.costly
def test_the_output_the_buffers_and_a_meta_gradient_are_pytorchs(build):
    torch.manual_seed(0)
    assert_same_as_torch(build(), {"x": X})


def applied(module, x=X, key=None, training=True, **options):
    net = mg.models.split(module.double(), **options)
    return net.apply(net.params, mg.Context(0, key, net.model_state, training), x)


def test_a_frozen_parameter_is_left_out_and_merged_back():
    module = Through(each_layer, nn.Linear(6, 2).requires_grad_(False))
    assert_same_as_torch(module, {"x": X})
    net = mg.models.split(module)
    merged = net.merge({"scale": jnp.ones(6)})
    assert list(net.params) == ["scale"]
    assert [x.requires_grad for x in merged.parameters()] == [True, False, False]
    assert torch.equal(merged.layers[0].weight, module.layers[0].weight)
    assert (merged.scale.sum(), module.scale[0]) == (6, 0.5)


def test_a_buffer_may_be_updated_through_a_detached_view():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.ones(6))

        def forward(self, x):
            self.mean.data.mul_(0.5)
            with torch.no_grad():
                self.mean[:3] += x[0, 0, 0, :3]
            return x * self.mean.clone()

    assert_same_as_torch(Through(each_layer, Averaging()), {"x": X})


def test_dropout_follows_the_key_and_the_mode():
    module = Through(each_layer, nn.Dropout(0.25), nn.Dropout(0.25), nn.Dropout2d(0.5))
    plain = applied(module, training=False)[0].reshape(3, -1)
    keys = jax.random.split(jax.random.key(0), 2)
    first, second = jax.vmap(lambda key: applied(module, key=key)[0].reshape(3, -1))(keys)
    assert_close(plain[0], (X * module.scale.numpy(force=True)).ravel())
    assert_close(first[:2], jnp.where(first[:2] == 0, 0, plain[:2] / 0.75))
    assert 0.15 < (first[:2] == 0).mean() < 0.35
    assert (first[0] != first[1]).any()
    assert (first != second).any()
    assert set((first[2] == 0).reshape(8, -1).mean(1).tolist()) == {0, 1}
    with pytest.raises(ValueError, match=r"`ctx\.key` is None"):
        applied(module)


def test_evaluation_uses_the_running_statistics_unless_it_is_transductive():
    norm = nn.BatchNorm2d(4).double()
    by_batch = applied(norm, training=False, transductive=True)[0]
    assert_close(applied(norm, training=False)[0], norm.eval()(torch.tensor(X)).numpy(force=True))
    assert_close(by_batch, norm.train()(torch.tensor(X)).numpy(force=True))


def test_parameters_may_be_given_in_another_precision():
    net = mg.models.split(nn.Linear(6, 2))
    params = jax.tree.map(jnp.bfloat16, net.params)
    assert (
        net.apply(params, mg.Context(0, None, None, True), jnp.bfloat16(X))[0].dtype == "bfloat16"
    )
    assert net.merge(params).weight.dtype == torch.bfloat16


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: [x.cummax(0).values], r"aten\.cummax.*in layers\.0 \(a Through\)"),
        (lambda x: [x[x > 0]], "a mask for an index"),
        (lambda x: [x if x.sum() > 0 else -x], "must not branch on the values"),
        (lambda x: [Rounding.apply(x)], "RoundingBackward, of a custom"),
    ],
)
def test_what_cannot_be_followed_is_named(fn, message):
    with pytest.raises(TypeError, match=message):
        applied(Through(each_layer, Through(fn)))


def test_a_norms_slope_at_zero_is_pytorchs():
    module = Through(lambda x: [x.norm(dim=-1), functional.normalize(x + 0 * x.norm()) * x])
    x = np.array([[0.0] * 6, [*range(6)]])
    module.double()(torch.tensor(x)).sum().backward()
    net = mg.models.split(module)
    ctx = mg.Context(0, None, net.model_state, False)
    slope = jax.grad(lambda params: net.apply(params, ctx, x)[0].sum())(net.params)
    assert_close(slope["scale"], module.scale.grad.numpy())


def test_a_layer_held_in_eval_stays_so():
    module = nn.Sequential(nn.BatchNorm2d(4).eval(), nn.BatchNorm2d(4)).double()
    net = mg.models.split(module)
    _, state = net.apply(net.params, mg.Context(0, None, net.model_state, True), X)
    assert [int(state[layer]["num_batches_tracked"]) for layer in "01"] == [0, 1]


def test_a_method_sees_the_numbers_that_it_reads_now():
    net, ctx = mg.models.split(nn.Identity()), mg.Context(0, None, None, False)

    def scaled(module, x):
        return scale * module(x)

    for scale in (2.0, 3.0):
        assert_close(net.apply(net.params, ctx, X, method=scaled)[0], scale * X)
