"""A converted module computes what PyTorch does, or is refused with its cause."""

import collections
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import metagrad as mg
from tests.models.torch.references import assert_same_as_torch
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(8, 3))
IDS = np.array([[1, 4, 2, 5], [3, 2, 2, 6]])


class Layer(nn.Module):
    def __init__(self, body, *layers):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.body, self.calls = nn.Linear(3, 3), body, 0
        self.layers = nn.ModuleList(layers)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        return self.body(self, x)


def nested(body, *layers):
    return nn.Sequential(nn.Linear(3, 3), Layer(body, *layers), nn.Tanh()).double()


def applied(module, *inputs, training=True, **named):
    net = mg.models.split(module)
    ctx = mg.Context(0, jax.random.key(0), net.model_state, training)
    return net.apply(net.params, ctx, *inputs, **named)


def assigns_data(self, x):
    y = self.dense(x)
    y.data = y.data.sign()
    return y


def hooks_a_result(self, x):
    (y := self.dense(x)).register_hook(lambda gradient: -gradient)
    return y


def edits_without_grad(self, x):
    y = self.dense(x) + 0
    with torch.no_grad():
        y.clamp_(-0.1, 0.1)
    return y


def counts(self, x):
    self.calls += 1
    return self.dense(x) * (self.calls > 100)


def remembers(self, x):
    y, self.last = self.dense(x) + getattr(self, "last", 0), x.detach()
    return y


def differentiates(self, x):
    return torch.autograd.grad(self.dense(x).square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (assigns_data, r"1 \(a Layer\) would differ .* output .* `\.data`"),
        (hooks_a_result, r"1 \(a Layer\) would differ .* gradient .* hook"),
        (edits_without_grad, r"1 \(a Layer\) would differ .* `no_grad`"),
        (lambda self, x: x * self.dense(x).detach_(), r"1 \(a Layer\) would differ .* `detach_`"),
        (lambda *a: functional.dropout(assigns_data(*a), 0.1), r"1 \(a Layer\) .* `\.data`"),
        (lambda *a: hooks_a_result(*a) + torch.randn(3), r"1 \(a Layer\) .* hook"),
        (counts, r"1 \(a Layer\) .* changes its attribute calls"),
        (remembers, r"1 \(a Layer\) .* on a second call.* state in Python"),
        (lambda self, x: x * random.random(), r"1 \(a Layer\) .* random numbers"),
        (lambda self, x: x * (np.random.rand() > 1e-9), r"1 \(a Layer\) .* random numbers"),
        (differentiates, "`jax.grad` of `apply`"),
        (lambda self, x: x if torch.rand([]) < 0.1 else -x, "in 1: .*\n.*layer drop"),
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.costly
def test_what_an_export_forgets_is_refused_with_its_submodule(body, message):
    with pytest.raises(TypeError, match=message):
        applied(nested(body), X)


def test_each_branch_is_compared():
    def method(module, x, is_hard):
        return assigns_data(module, x) if is_hard else module.dense(x)

    net = mg.models.split(Layer(None).double())
    ctx = mg.Context(0, None, net.model_state, False)
    net.apply(net.params, ctx, X, False, method=method)
    with pytest.raises(TypeError, match="would differ"):
        net.apply(net.params, ctx, X, True, method=method)


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: self.dense(x) * (x // 2),
        lambda self, x: self.dense(x.sigmoid().mul_(2)),
        lambda self, x: torch.cdist(self.dense(x), self.dense(x)),
    ],
)
@pytest.mark.costly
def test_a_module_that_pytorch_cannot_differentiate_fully_is_not_refused(body):
    module, x = Layer(body).double(), np.random.default_rng(0).normal(size=(30, 3))
    assert_close(applied(module, x)[0], module(torch.tensor(x)).numpy(force=True), 1e-9, 1e-6)


def test_a_hook_on_a_parameter_is_refused():
    module = nested(lambda self, x: self.dense(x))
    module[1].dense.weight.register_hook(lambda gradient: 0 * gradient)
    with pytest.raises(TypeError, match=r"1\.dense\.weight has a hook"):
        mg.models.split(module)


def test_the_comparison_leaves_the_users_random_numbers_alone():
    module = nested(lambda self, x: self.dense(x) + torch.randn(3))
    before = torch.get_rng_state(), random.getstate()
    applied(module, X)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("factor", [100_003, 2**40])
def test_integers_that_overflow_are_refused(factor):
    module = Layer(lambda self, x: self.layers[0](x * factor * factor % 97), nn.Embedding(97, 2))
    with pytest.raises(TypeError, match="jax_enable_x64"):
        applied(module, IDS)


def test_a_dicts_order_is_kept_or_asked_for():
    module = Layer(lambda self, named: self.dense(torch.cat(list(named.values()), -1))).double()
    named = {"weight": X[:, :1], "age": X[:, 1:2], "size": X[:, 2:]}
    expected = module.dense(torch.tensor(X)).numpy(force=True)
    assert_close(applied(module, named)[0], expected)
    run = jax.jit(lambda named: applied(module, named)[0])
    assert_close(run(collections.OrderedDict(named)), expected)
    with pytest.raises(TypeError, match=r"order of a dict .* `OrderedDict`"):
        run(named)


def assigns_a_buffer(self, x):
    self.mean = 0.5 * self.mean + 0.5 * x.mean(0).detach()
    return self.dense(x - self.mean)


def copies(self, x):
    return x * torch.tensor(self.dense(x)) + x * x.new_tensor(x.sin())


def flat(*parts):
    return torch.cat([part.flatten() for part in parts])


def singular_points(self, x):
    saturated = functional.binary_cross_entropy((900 * x.sign() + x).sigmoid(), (x > 0).double())
    usual = functional.binary_cross_entropy(x.sigmoid(), x.cos() ** 2, reduction="none")
    return flat(saturated, usual, (0 * x).std(1), x.std(), x.std(0, False, True), x.sinc())


def pools(self, x):
    image = self.dense(x).view(1, 1, 4, 6)
    pooled = [functional.adaptive_max_pool2d(image, (3, 4)), functional.adaptive_max_pool1d(x.T, 3)]
    return flat(*pooled, x.masked_scatter(x > 0, image))


def transforms(self, x):
    waves = torch.fft.irfft(torch.fft.rfft(x, dim=0) * self.dense(x)[:5], dim=0, norm="ortho")
    both = torch.fft.ifft(torch.fft.fft2(x) ** 2)
    square = x.T @ x + torch.eye(3)
    solved = torch.linalg.solve(square, x.T), torch.linalg.solve(square, x[0]), square.inverse()
    return flat(waves, both.real / 9, both.imag / 9, *solved, torch.linalg.cholesky(square))


@pytest.mark.parametrize("body", [assigns_a_buffer, copies, singular_points, pools, transforms])
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.costly
def test_these_are_pytorchs_to_second_order(body):
    assert_same_as_torch(nested(body), {"input": X}, tolerance=1e-7)


def bags(self, x):
    ids = torch.tensor(IDS)
    by_offsets = self.layers[0](ids.flatten(), torch.tensor([0, 3, 3]))
    image, grid = x.view(1, 2, 3, 4), 2 * x.sin().view(1, 3, 4, 2)
    kinds = itertools.product(
        ("bilinear", "nearest"), ("zeros", "border", "reflection"), (False, True)
    )
    sampled = [functional.grid_sample(image, grid, *kind) for kind in kinds]
    return flat(
        *sampled, by_offsets, *(layer(ids) for layer in self.layers), torch.cdist(x, x[:2] + 1, 3)
    )


@pytest.mark.costly
def test_bags_grids_and_distances_have_pytorchs_values():
    """PyTorch has no second derivative of these. The first is compared on conversion."""
    layers = [nn.EmbeddingBag(7, 2, mode=mode, padding_idx=2) for mode in ("mean", "sum", "max")]
    module = nested(bags, *layers)
    assert_close(applied(module, X)[0], module(torch.tensor(X)).numpy(force=True))


def test_random_integers_follow_the_key():
    found = applied(Layer(lambda self, x: torch.randint(2, 5, (99,))).double(), X)[0]
    assert set(found.tolist()) == {2, 3, 4}


TINY = {"vocab_size": 7, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "Mixtral": {"intermediate_size": 4, "num_local_experts": 3, "num_key_value_heads": 1},
    "Bloom": {},
    "OPT": {"ffn_dim": 4, "dropout": 0.0},
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.costly
def test_models_with_their_own_backward_or_layer_drop_train(name):
    model = getattr(hf, f"{name}ForCausalLM")(getattr(hf, f"{name}Config")(**TINY, **MODELS[name]))
    expected = model.train()(torch.tensor(IDS)).logits.numpy(force=True)
    assert_close(applied(model, IDS)[0].logits, expected, 1e-4, 1e-6)


@pytest.mark.costly
def test_each_remedy_works():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TINY, intermediate_size=4, rope_parameters=rope))
    with pytest.raises(TypeError, match='`rope_type` "default"'):
        applied(model, IDS)
    model.config.rope_parameters["rope_type"] = "default"
    (plain := type(model)(model.config)).load_state_dict(model.state_dict())
    expected = model(torch.tensor(IDS)).logits.numpy(force=True)
    assert_close(applied(plain, IDS)[0].logits, expected, 1e-4, 1e-6)

    model = nn.Transformer(4, 2, 1, 1, 4, 0.0, batch_first=True).double()
    x, mask = X.reshape(2, 3, 4), nn.Transformer.generate_square_subsequent_mask(3).double()
    with pytest.raises(TypeError, match="`tgt_is_causal`"):
        applied(model, x, x, tgt_mask=mask)
    expected = model(*map(torch.tensor, (x, x)), tgt_mask=mask).numpy(force=True)
    assert_close(applied(model, x, x, tgt_mask=mask, tgt_is_causal=True)[0], expected)

    def packs(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.view(4, 2, 3), torch.tensor([4, 2]))
        return self.layers[0](packed)[1][0]

    with pytest.raises(TypeError, match="padded rows"):
        applied(nested(packs, nn.LSTM(3, 2)), X)


@pytest.mark.costly
def test_a_peft_wrapper_of_a_loaded_model_drops_out():
    peft = pytest.importorskip("peft")
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**TINY)).eval()
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
    found = [applied(model, IDS, training=mode)[0].logits for mode in (True, False)]
    assert jnp.abs(found[0] - found[1]).max() > 1e-3


def test_a_tied_padding_row_is_hidden_from_training_alone():
    def logits(self, ids):
        return self.layers[0](ids).cumsum(1).tanh() @ self.layers[0].weight.T

    module = Layer(logits, nn.Embedding(7, 3, padding_idx=2)).double()
    net = mg.models.split(module)

    def loss(params, ids, ctx):
        found = net.apply(params, ctx, ids[:, :-1])[0]
        return optax.softmax_cross_entropy_with_integer_labels(found, ids[:, 1:]).mean()

    @jax.jit
    def after(rate):
        learner = mg.Learner(loss, optax.sgd(rate))
        start = learner.init(net.params, model_state=net.model_state)
        state, _ = mg.unroll(learner.step, start, mg.repeat(IDS, 3))
        return learner.evaluate(state, IDS).loss

    optimizer, ids = torch.optim.SGD(module.parameters(), 0.5), torch.tensor(IDS)
    for _ in range(4):
        optimizer.zero_grad()
        (value := functional.cross_entropy(module(ids[:, :-1]).mT, ids[:, 1:])).backward()
        optimizer.step()
    assert_close(after(0.5), value.item())
    assert_close(jax.grad(after)(0.5), (after(0.5 + 1e-6) - after(0.5 - 1e-6)) / 2e-6, 1e-6)
