"""Like layers run as one loop, and only where that computes what PyTorch does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import metagrad as mg
from metagrad._jaxpr.equations import walk
from tests.models.torch.references import assert_same_as_torch
from tests.models.torch.test_architectures import HEADS, IDS, SIZES, STILL, TEXT, WORDS
from tests.support import assert_close, finite_difference, random_like

pytestmark = pytest.mark.costly

DEEP = SIZES | HEADS | WORDS | {"num_hidden_layers": 4, "initializer_range": 0.2}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 5, "num_heads": 2, "dropout_rate": 0.0}
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
MODELS = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DEEP)), [4]),
    "two kinds": (
        lambda: hf.Gemma2ForCausalLM(
            hf.Gemma2Config(
                **DEEP, head_dim=4, num_key_value_heads=1, sliding_window=3, pad_token_id=None
            )
        ),
        [2],
    ),
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**DEEP, **STILL, pad_token_id=None)),
        [4],
    ),
    "t5": (lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=20, **T5)), [4]),
    "a scale per layer": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(**DEEP, **NO_DROPOUT, scale_attn_by_inverse_layer_idx=True)
        ),
        [],
    ),
}


def loops(net, *args, **kwargs):
    ctx = mg.Context(0, jax.random.key(0), net.model_state, True)
    jaxpr = jax.make_jaxpr(lambda: net.apply(net.params, ctx, *args, **kwargs))().jaxpr
    return [x.params["length"] for x, _ in walk(jaxpr) if x.primitive.name == "scan"]


@pytest.mark.parametrize("name", MODELS)
def test_a_deep_model_is_pytorchs(name):
    torch.manual_seed(0)
    build, lengths = MODELS[name]
    net = assert_same_as_torch(build(), TEXT, lambda output: output[0], 1e-4)
    assert loops(net, **TEXT) == lengths


LOSSES = []


class Block(nn.Module):
    def __init__(self, trick, number):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.trick, self.number = trick, number
        self.norm = nn.BatchNorm1d(3) if trick == "statistics" else nn.Identity()

    def forward(self, x):
        y = self.second(self.norm(self.first(x.clone()).tanh()))
        if self.trick == "leaves a value":
            self.last = y
        if self.trick == "fills a list":
            LOSSES.append(y)
        if self.trick == "in place":
            x += y
        return x + y * (getattr(self, "number", 1) if self.trick == "reads its number" else 1)


class Deep(nn.Module):
    def __init__(self, trick):
        super().__init__()
        self.trick, self.blocks = trick, nn.ModuleList(Block(trick, n) for n in range(6))
        if trick == "tied":
            self.blocks[4].first = self.blocks[1].first

    def forward(self, x):
        LOSSES.clear()
        seen = []
        if self.trick == "a hook":
            hook = self.blocks[0].first.register_forward_hook(lambda _, x, y: seen.append(y))
        for number, block in enumerate(self.blocks):
            with torch.set_grad_enabled(self.trick != "no_grad" or number != 1):
                before, x = x, block(x.clone() if number == 0 else x)
            seen += [before] * (self.trick in ("collects", "in place"))
            seen += [block.last] if self.trick == "leaves a value" else []
        if self.trick == "a hook":
            hook.remove()
        if self.trick == "a weight is read outside":
            seen.append(sum(weight.square().sum() for weight in self.blocks[2].parameters()))
        return x + sum([*seen, *LOSSES])


@pytest.mark.parametrize(
    ("trick", "lengths"),
    [
        ("collects", [6]),
        ("tied", [6]),
        ("a weight is read outside", [6]),
        ("no_grad", [4]),
        ("a hook", [5]),
        *(
            (x, [])
            for x in (
                "statistics",
                "leaves a value",
                "fills a list",
                "in place",
                "reads its number",
            )
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_layer_that_does_more_than_return_is_pytorchs(trick, lengths):
    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=(4, 3))
    assert loops(assert_same_as_torch(Deep(trick), {"x": x}), x=x) == lengths


def test_each_layer_draws_its_own_dropout():
    layers = [nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.Dropout()) for _ in range(4)]
    net = mg.models.split(nn.Sequential(*layers))
    params = jax.tree.map(lambda x: jnp.full_like(x, x.ndim - 1), net.params)
    y, _ = net.apply(params, mg.Context(0, jax.random.key(0), None, True), np.ones((4000, 1), "f"))
    assert (y != 0).mean() == pytest.approx(1 / 16, abs=0.02)
    assert loops(net, np.ones((4000, 1), "f")) == [4]


@pytest.mark.parametrize("targets", [None, lambda path: "v_proj" in path and "/0/" not in path])
def test_lora_folds_in_and_has_the_right_slope_with_one_base(targets):
    torch.manual_seed(0)
    model = (
        hf.GPT2LMHeadModel(hf.GPT2Config(**DEEP))
        if targets is None
        else hf.OPTForCausalLM(hf.OPTConfig(**DEEP, ffn_dim=8))
    )
    net = mg.models.lora(
        mg.models.split(model.double()), jax.random.key(0), rank=2, targets=targets
    )
    params, ctx = random_like(net.params, 0, 0.3), mg.Context(0, None, net.model_state, False)

    def logits(params, net):
        return net.apply(params, ctx, IDS)[0].logits

    merged = net.merge(params, net.model_state).eval()
    assert_close(
        logits(params, net), merged(torch.tensor(IDS)).logits.numpy(force=True), 1e-7, 1e-9
    )
    direction = random_like(params, 1)
    slope = jax.jit(lambda net: jax.jvp(lambda p: logits(p, net), (params,), (direction,))[1])(net)
    assert_close(slope, finite_difference(lambda p: logits(p, net), params, direction), 1e-5, 1e-8)
    stacks = [
        x.outvars[0].aval.shape
        for x, _ in walk(jax.make_jaxpr(logits)(params, net).jaxpr)
        if x.primitive.name == "stack"
    ]
    assert targets is not None or all(2 in shape[1:] for shape in stacks)
