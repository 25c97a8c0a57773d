"""Tiny untrained models in folders, and a few texts."""

import tokenizers
import torch
import transformers as hf

ANIMALS, TOOLS = ["cat", "dog", "owl", "fox"], ["saw", "axe", "pen", "mop"]
WORDS = ["[END]", "[UNK]", "the", "a", "runs", "cuts", *ANIMALS, *TOOLS]
ROWS = [
    {"text": f"{article} {noun} {verb}", "label": label}
    for nouns, verb, label in [(ANIMALS, "runs", "animal"), (TOOLS, "cuts", "tool")]
    for noun in nouns
    for article in ("the", "a")
]

# The template's own words are "a" for an answer, and "the" for any other turn.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}a <{{ m.content }} [END] >{% else %}"
    "the {{ m.content }} [END] {% endif %}{% endfor %}{% if add_generation_prompt %}a {% endif %}"
)
PLAIN = TEMPLATE.replace("<", "").replace(">", "")
MARKED = TEMPLATE.replace("<", "{% generation %}").replace(">", "{% endgeneration %}")


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(contents)]


def tokenizer(**options):
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    options = {"eos_token": "[END]", "chat_template": PLAIN} | options
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def saved(folder, name, head, tokens=None, **options):
    """A model of any architecture."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 14}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = getattr(hf, name + head)(getattr(hf, f"{name}Config")(**sizes | options))
    model.save_pretrained(folder)
    (tokens or tokenizer()).save_pretrained(folder)
    return model.eval()


def save(folder, kind):
    tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    shared = {"vocab_size": len(WORDS), "initializer_range": 0.2}
    if kind == "language":
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **shared))
    else:
        sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
        model = hf.DistilBertForMaskedLM(hf.DistilBertConfig(**sizes, **shared))
    model.save_pretrained(folder)
    return str(folder)
