"""Tiny random models of `transformers`, with their default attention, against PyTorch."""

import jax
import numpy as np
import pytest
import torch
import transformers as hf

import metagrad as mg
from tests.models.torch.references import assert_same_as_torch
from tests.support import assert_close

rng = np.random.default_rng(0)
IDS = rng.integers(0, 20, (2, 5))
TEXT = {"input_ids": IDS, "attention_mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
IMAGES = {"pixel_values": rng.normal(size=(3, 3, 12, 12))}
SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2}
WORDS = {"vocab_size": 20, "bos_token_id": 1, "eos_token_id": 1}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def gpt2(dropout=0.0, **options):
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    config = hf.GPT2Config(n_embd=8, n_layer=1, n_head=2, **WORDS, **rates, **options)
    return hf.GPT2LMHeadModel(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **SIZES, **HEADS, **WORDS))


# PyTorch's second derivative leaves out a padding row, on which the run does depend.
NO_PADDING = {"pad_token_id": None}


def bert():
    return hf.BertForSequenceClassification(
        hf.BertConfig(**SIZES, **HEADS, **WORDS, **STILL, **NO_PADDING)
    )


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=20, dropout_rate=0.0, **sizes))


def vit():
    config = hf.ViTConfig(image_size=12, patch_size=4, **SIZES, **HEADS, **STILL)
    return hf.ViTForImageClassification(config)


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 6], "depths": [1, 1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))


# Llama and T5 compute their norms in float32.
MODELS = [
    (gpt2, TEXT, 1e-9),
    (llama, TEXT, 1e-4),
    (bert, TEXT, 1e-9),
    (t5, TEXT | {"decoder_input_ids": IDS[:, :3]}, 1e-4),
    (vit, IMAGES, 1e-9),
    (resnet, IMAGES, 1e-9),
]


@pytest.mark.parametrize(("build", "inputs", "tolerance"), MODELS)
@pytest.mark.costly
def test_logits_statistics_and_a_meta_gradient_are_pytorchs(build, inputs, tolerance):
    torch.manual_seed(0)
    assert_same_as_torch(build(), inputs, lambda output: output.logits, tolerance)


def test_the_output_keeps_its_type_and_a_merged_model_is_saved_tied(float32, tmp_path):
    original = gpt2().eval()
    net = mg.models.split(original)
    assert "lm_head" not in net.params
    params = jax.tree.map(lambda x: x + 0.1, net.params)
    ctx = mg.Context(0, None, net.model_state, False)
    output = jax.jit(lambda: net.apply(params, ctx, IDS, labels=IDS)[0])()
    net.merge(params, net.model_state).save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = loaded(torch.tensor(IDS), labels=torch.tensor(IDS))
    assert type(output) is type(expected)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert loaded.config.use_cache
    for name in ("loss", "logits"):
        assert_close(getattr(output, name), expected[name].numpy(force=True), 1e-4, 1e-5)
    assert_close(
        original.lm_head.weight.numpy(force=True), net.params["transformer"]["wte"]["weight"]
    )


@pytest.mark.costly
def test_default_attention_takes_memory_linear_in_the_length(float32, optimised):
    net = mg.models.split(gpt2(0.1, n_positions=4096))

    def loss(params, ids):
        ctx = mg.Context(0, jax.random.key(0), net.model_state, True)
        return net.apply(params, ctx, ids)[0].logits.std()

    plan = mg.plan(jax.grad(loss), net.params, jax.ShapeDtypeStruct((1, 4096), int))
    assert plan.working_bytes < 2 * 4096**2 * 4  # the scores, once


@pytest.mark.costly
def test_lora_on_gpt2_adapts_each_conv1d_and_folds_in(float32):
    net = mg.models.lora(mg.models.split(gpt2().requires_grad_(False)), jax.random.key(0), rank=2)
    shapes = jax.tree.map(np.shape, net.params["transformer"])
    assert list(shapes) == ["h"]
    assert shapes["h"]["0"]["attn"]["c_attn"] == {"weight": {"down": (8, 2), "up": (2, 24)}}
    params = jax.tree.map(lambda x: x + 0.1, net.params)
    output, _ = net.apply(params, mg.Context(0, None, net.model_state, False), IDS)
    merged = net.merge(params, net.model_state)
    assert_close(output.logits, merged(torch.tensor(IDS)).logits.numpy(), 1e-4, 1e-6)
