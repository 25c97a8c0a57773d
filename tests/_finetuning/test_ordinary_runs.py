"""With another optimizer than the smooth one, training is the usual loop of PyTorch and peft."""

import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers as hf

from metagrad import attribution, data
from tests._finetuning import tiny
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float32")

CHATS = [
    tiny.chat(row["text"], "runs " * (1 + 2 * (n % 3) ** 2)) for n, row in enumerate(tiny.ROWS[:7])
]
LORA = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"])
ADAMW = {"optimizer": "adamw", "weight_decay": 0.3, "clip": 0.5, "warmup": 2, "schedule": "cosine"}


def in_torch(job, model, optimizer, schedule, clip):
    rows = job.encode(job.texts)
    for numbers in job.batches:
        ids, mask, labels = (
            torch.tensor(rows[x][numbers[numbers >= 0]]) for x in ("ids", "mask", "label")
        )
        inputs = {"attention_mask": mask, "labels": labels.long()}
        if not job.classes:
            inputs = {"labels": ids.long().where(torch.nn.functional.pad(mask, (1, 0)), -100)}
        optimizer.zero_grad()
        model(ids, **inputs).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or np.inf)
        optimizer.step()
        schedule.step()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("ForCausalLM", ADAMW | {"lora": LORA}),
        ("ForCausalLM", {"optimizer": "sgd", "weight_decay": 0.3, "warmup": 0.3}),
        ("ForCausalLM", {"optimizer": optax.sgd(0.02), "lora": 2}),
        ("ForSequenceClassification", ADAMW | {"lora": LORA}),
    ],
)
def test_it_ends_with_the_weights_of_pytorch_and_peft(head, options, tmp_path, monkeypatch):
    monkeypatch.setattr("metagrad._finetuning.recipe._CPU_PART_BYTES", 30_000)
    tied = {"tie_word_embeddings": True, "pad_token_id": 0, "num_hidden_layers": 4}
    model = tiny.saved(tmp_path, "Llama", head, **tied)
    texts = data.Texts(messages=CHATS)
    if head != "ForCausalLM":
        texts = data.Texts([row["text"] for row in tiny.ROWS[:7]], [0, 1, 1, 0, 1, 0, 0])
    is_own = not isinstance(options["optimizer"], str)
    options = options | ({} if is_own else {"rate": 0.02})
    job = attribution.Finetuning(tmp_path, texts, epochs=3, batch_size=4, **options)
    assert job.settings["microbatches"] > 1
    job.save(job.train(jnp.ones(7)), tmp_path / "trained")

    torch.manual_seed(0)
    if lora := options.get("lora"):
        config = (
            vars(LORA)
            if lora is LORA
            else {"r": 2, "lora_alpha": 2, "target_modules": "all-linear"}
        )
        chosen = {name: config[name] for name in ("r", "lora_alpha", "target_modules")}
        task = "SEQ_CLS" if job.classes else "CAUSAL_LM"
        model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **chosen))
    before = {name: x.detach().clone() for name, x in model.named_parameters()}
    groups = [
        {
            "params": [x for x in model.parameters() if (x.ndim > 1) == decays],
            "weight_decay": decays * options.get("weight_decay", 0),
        }
        for decays in (True, False)
    ]
    optimizer = (torch.optim.AdamW if options["optimizer"] == "adamw" else torch.optim.SGD)(
        groups, 0.02
    )
    shape = "constant" if is_own else options.get("schedule", "linear")
    in_torch(job, model, optimizer, hf.get_scheduler(shape, optimizer, 2, 6), options.get("clip"))

    loaded = type(model.get_base_model() if lora else model).from_pretrained(
        tmp_path if lora else tmp_path / "trained"
    )
    loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / "trained") if lora else loaded
    found, expected = (
        {name: (x - before[name]).numpy(force=True) for name, x in side.named_parameters()}
        for side in (loaded, model)
    )
    assert max(np.abs(x).max() for x in expected.values()) > 0.005
    assert_close(found, expected, 1e-3, 2e-5)


@pytest.mark.slow
def test_the_scores_are_the_slopes_of_such_a_run(tmp_path):
    tiny.saved(tmp_path, "Llama", "ForCausalLM", tie_word_embeddings=True, pad_token_id=0)
    options = ADAMW | {"adam_eps": 0.01, "rate": 0.02, "epochs": 4}
    job = attribution.Finetuning(tmp_path, data.Texts(messages=CHATS[:3]), **options)
    query = job.encode(data.Texts(messages=CHATS[3:4]))

    def measure(params):
        return job.losses(params, query)[0]

    steps = 0.03 * jnp.eye(3)
    expected = (
        jnp.array([measure(job.train(1 + x)) - measure(job.train(1 - x)) for x in steps]) / 0.06
    )
    assert_close(
        attribution.influence(job.train, measure, 3), expected, 0.01, 0.01 * abs(expected).max()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "lion"}, "Pass one of"),
        ({"optimizer": optax.sgd(0.1), "rate": 0.1}, "put `rate` into it"),
        ({"adam_eps": 0.1}, "is for AdamW"),
        ({"weight_decay": -1}, "zero or positive"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        attribution.Finetuning("unread", data.Texts(["a"]), **options)
