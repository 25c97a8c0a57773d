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


def save(folder, kind):
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="[END]").save_pretrained(folder)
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
