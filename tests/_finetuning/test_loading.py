import jax.numpy as jnp
import peft
import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from metagrad import attribution, data
from tests._finetuning import tiny
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float32")

ROWS, FIRST = ["the cat runs", "a dog runs a saw cuts"], torch.tensor([[2, 6, 4]])
STARTED = torch.tensor([[0, 2, 6, 4]])


def first_loss(folder, texts, **options):
    job = attribution.Finetuning(folder, texts, **options)
    return job.losses(job.start, job.encode(texts))[0]


@pytest.mark.parametrize(
    ("head", "edit", "message"),
    [
        ("ForCausalLM", lambda k, x: (f"_orig_mod.{k}", x), "begin with '_orig_mod.'"),
        ("ForCausalLM", lambda k, x: (k.replace("lm_head", "other"), x), "lacks 1 .* lm_head"),
        ("Model", lambda k, x: (k, x[:9] if "embed" in k else x), "another shape: model.embed"),
        ("ForSequenceClassification", lambda k, x: (k.replace("score", "x"), x), "score.weight"),
    ],
)
def test_a_checkpoint_that_lacks_a_weight_is_refused(head, edit, message, tmp_path):
    tiny.saved(tmp_path, "Llama", head)
    path = tmp_path / "model.safetensors"
    save_file(dict(edit(*pair) for pair in load_file(path).items()), path, {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        attribution.Finetuning(tmp_path, data.Texts(ROWS, [0, 1]))


@pytest.mark.parametrize(
    ("name", "options", "labels", "expected"),
    [
        ("Bert", {"num_labels": 1}, ["0.25", "3"], [0.25]),
        ("Bert", {"num_labels": 2, "problem_type": "regression"}, [[1, 2], [3, 4]], [[1.0, 2.0]]),
        ("Bert", {"num_labels": 3, "problem_type": "multi"}, [[0, 1, 1], [1, 0, 0]], [[0.0, 1, 1]]),
        ("Bert", {"num_labels": 3, "problem_type": "multi"}, [["label_2"], []], [[0.0, 0, 1]]),
        ("Llama", {"pad_token_id": 13}, [1, 0], [1]),
        ("XLNet", {"d_inner": 8, "d_head": 4}, [1, 0], [1]),
    ],
)
@pytest.mark.costly
def test_a_head_trains_by_its_own_loss(name, options, labels, expected, tmp_path):
    if options.get("problem_type") == "multi":
        options = options | {"problem_type": "multi_label_classification"}
    tokens = tiny.tokenizer(pad_token="pen")
    model = tiny.saved(tmp_path, name, "ForSequenceClassification", tokens, **options)
    loss = model(FIRST, labels=torch.tensor(expected)).loss.item()
    assert_close(first_loss(tmp_path, data.Texts(ROWS, labels)), loss, 1e-4)


@pytest.mark.parametrize(
    ("labels", "classes", "targets"),
    [
        ([[0.5, 1], [0, 2]], ["0", "1"], [[0.5, 1], [0, 2]]),
        ([[0], [0, 1]], ["0", "1"], [[1, 0], [1, 1]]),
        ([0.5, 2], ["value"], [[0.5], [2]]),
        ([["b", "a"], "b"], ["a", "b"], [[1, 1], [0, 1]]),
    ],
)
def test_a_new_head_follows_the_labels(labels, classes, targets, tiny_models):
    job = attribution.Finetuning(tiny_models["encoder"], texts := data.Texts(ROWS, labels))
    assert (job.classes, job.encode(texts)["label"].tolist()) == (classes, targets)


@pytest.mark.costly
def test_a_pair_is_read_with_its_token_types(tmp_path):
    tokens = tiny.tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    tokens.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A", "$A [END] $B:1", [("[END]", 0)]
    )
    model = tiny.saved(tmp_path, "Bert", "ForSequenceClassification", tokens)
    texts = data.Texts(ROWS, [1, 0], text_pair=["a owl", "a fox"])
    inputs = tokens(ROWS[0], "a owl", return_tensors="pt")
    assert inputs["token_type_ids"].any()
    assert_close(
        first_loss(tmp_path, texts), model(**inputs, labels=torch.tensor([1])).loss.item(), 1e-4
    )
    pieces = attribution.Finetuning(tmp_path, texts).tokens(0)
    assert pieces == ["the", " cat", " runs", "", "\na", " owl", ""]


@pytest.mark.costly
def test_a_pad_token_beyond_the_embedding_is_not_used(tmp_path):
    model = tiny.saved(tmp_path, "Llama", "ForCausalLM", tiny.tokenizer(pad_token="[PAD]"))
    expected = model(STARTED, labels=STARTED).loss.item()
    assert_close(first_loss(tmp_path, data.Texts(ROWS)), expected, 1e-4)


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
@pytest.mark.costly
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_folder_loads_with_its_base(task, tmp_path):
    options = {"pad_token_id": 13, "tie_word_embeddings": True}
    tiny.saved(base := tmp_path / "base", "Llama", "ForCausalLM", **options)
    kind = hf.AutoModelForCausalLM if task == "CAUSAL_LM" else hf.AutoModelForSequenceClassification
    config = peft.LoraConfig(
        task_type=task, init_lora_weights=False, target_modules=["embed_tokens", "q_proj"]
    )
    model = peft.get_peft_model(kind.from_pretrained(base, num_labels=3), config)
    model.save_pretrained(tmp_path / "adapter")
    ids, labels = (STARTED, STARTED) if task == "CAUSAL_LM" else (FIRST, torch.tensor([2]))
    expected = model(ids, labels=labels).loss.item()
    assert_close(first_loss(tmp_path / "adapter", data.Texts(ROWS, [2, 0])), expected, 1e-4)


@pytest.mark.slow
def test_a_multimodal_model_learns_text(tmp_path):
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    text = sizes | {"vocab_size": 14, "head_dim": 4, "num_key_value_heads": 1}
    vision = sizes | {"image_size": 4, "patch_size": 2}
    model = hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    )
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    job = attribution.Finetuning(tmp_path, texts := data.Texts(ROWS), lora=2, rate=0.01)
    before, after = (job.losses(x, job.encode(texts)) for x in (job.start, job.train(jnp.ones(2))))
    assert_close(before[0], model.eval()(STARTED, labels=STARTED).loss.item(), 1e-4)
    assert (after < before).all()
    assert list(job.start["model"]) == ["language_model"]
