import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from metagrad import attribution, data
from metagrad._finetuning import head, objectives
from metagrad._finetuning.encoding import Encoder
from metagrad._finetuning.recipe import Recipe
from tests._finetuning.tiny import chat, saved
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float32")

TEXTS = data.Texts(["the cat runs", "", "a saw", "owl runs runs runs runs"], ["x", "", "y", "x"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ["language", "encoder"])
def test_the_loss_is_pytorchs_and_the_tokens_scores_add_up(kind, tiny_models, tmp_path):
    import peft
    import torch

    job = attribution.Finetuning(
        tiny_models[kind], TEXTS, lora=2, lora_alpha=3, max_length=4, rate=0.03
    )
    rows = job.encode(TEXTS)
    assert (job.shape, job.settings["cut"], job.settings["empty"]) == ((4, 4), 1, 1)
    assert job.tokens(3) == ["owl", " runs", " runs", " runs", " runs"]

    def measure(weights):
        params = job.train(weights)
        return job.loss(params, jax.tree.map(lambda x: x[2], rows)), params

    by_token, params = jax.jit(jax.grad(measure, has_aux=True))(jnp.ones(job.shape))
    by_row = jax.jit(jax.jacfwd(lambda weights: measure(weights)[0]))(jnp.ones(4))
    assert_close(by_token.sum(1), by_row, 1e-3, 1e-6)
    assert_close(by_token != 0, rows["mask"])
    assert by_row[2] < 0  # a row helps itself

    ids = torch.tensor(rows["ids"][2:3, : 3 if kind == "language" else 2]).long()
    labels = ids if kind == "language" else torch.tensor([job.classes.index("y")])
    merged = job.merge(params)
    merged.save_pretrained(tmp_path)  # an output layer that has left the embedding must stay so
    job.save(params, tmp_path / "adapter")
    with pytest.raises(ValueError, match="would load as a mixture"):
        job.save(params, tmp_path)
    after = job.losses(params, rows)
    adapted = (
        peft.AutoPeftModelForCausalLM
        if kind == "language"
        else peft.AutoPeftModelForSequenceClassification
    )
    for model in (
        type(merged).from_pretrained(tmp_path),
        adapted.from_pretrained(tmp_path / "adapter"),
    ):
        assert_close(after[2], model(ids, labels=labels).loss.item(), 1e-4)
    again = attribution.Finetuning(tmp_path / "adapter", TEXTS, max_length=4)
    assert_close(again.losses(again.start, rows), after, 1e-4)
    assert after.sum() < job.losses(job.start, rows).sum()


@pytest.mark.parametrize("rows", [1, 7, 100, 1000, 100_000])
def test_the_default_recipe_takes_enough_steps_and_each_row_once_per_epoch(rows):
    recipe = Recipe.choose(rows, 10**8, None, None)
    order = recipe.order(np.arange(rows), 0)
    assert recipe.steps == len(order) >= (15 if rows >= 100 else 8)
    assert recipe.batch_size <= 256
    assert order.shape[1] % recipe.microbatches == 0
    assert (np.bincount(order[order >= 0]) == recipe.epochs).all()
    assert (order >= 0).any(1).all()


@pytest.mark.slow
def test_a_new_heads_logits_are_centred_across_microbatches(tiny_models, monkeypatch):
    texts = data.Texts(["the cat", "a dog", "a saw", "owl runs", "the fox"], [*"xxyxx"])

    def losses():
        job = attribution.Finetuning(tiny_models["encoder"], texts, lora=2, rate=0.01)
        return job.settings["microbatches"], job.losses(job.train(jnp.ones(5)), job.encode(texts))

    one, whole = losses()
    monkeypatch.setattr("metagrad._finetuning.recipe._CPU_PART_BYTES", 15_000)
    several, in_parts = losses()
    assert (one, several) == (1, 3)
    assert_close(in_parts, whole, 1e-3)
    margins = -np.log(np.expm1(whole)) * [1, 1, -1, 1, 1]
    assert_close(margins.mean(), np.log((4 + 1) / (1 + 1)), 1e-3)


@pytest.mark.parametrize(("classes", "size"), [(2, 1e-3), (5, 30.0)])
def test_a_heads_curvature_is_that_of_its_centred_loss(classes, size):
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    x = size * np.random.default_rng(0).normal(9, [3, 1, 1], (40, 3)).astype(np.float32)

    class Model(torch.nn.Linear):
        def __call__(self, input_ids):
            return super().__call__(torch.tensor(x)[input_ids])

    def loss(weights):
        logits = (x - x.mean(0)) @ weights.reshape(3, classes)
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.zeros(40, int)).mean()

    steepest = np.linalg.eigvalsh(jax.jit(jax.hessian(loss))(jnp.zeros(3 * classes)))[-1]
    found = head.curvature(Model(3, classes), {"input_ids": np.arange(40)})(10**6)
    assert found == pytest.approx(steepest, rel=0.05)  # it keeps two digits


SPECIAL = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "options"),
    [
        ("ModernBert", "ForMaskedLM", {"classifier_pooling": "mean", **SPECIAL}),
        ("Roberta", "ForMaskedLM", {"max_position_embeddings": 6}),
        ("Mixtral", "ForCausalLM", {"num_local_experts": 2, "num_key_value_heads": 1}),
    ],
)
def test_other_models_learn_from_empty_and_long_rows(name, head, options, tmp_path):
    saved(tmp_path, name, head, **options)
    job = attribution.Finetuning(tmp_path, TEXTS, lora=1, rate=0.01)  # below the classes' count
    ends, rows = (job.start, job.train(jnp.ones(4))), job.encode(TEXTS)
    before, after = (np.asarray(job.losses(params, rows)) for params in ends)
    assert after[[0, 2, 3]].sum() < before[[0, 2, 3]].sum()
    assert np.isfinite(after).all()


def test_a_head_is_kept_only_for_its_own_classes(tmp_path):
    names = {"id2label": {0: "NO", 1: "YES"}}
    model = saved(tmp_path, "Bert", "ForSequenceClassification", **names)
    for labels, numbers, is_kept in [
        (["yes", "No"], [1, 0], True),
        (["1.0", "0"], [1, 0], True),
        (["1", "2.0"], [0, 1], False),
    ]:
        texts = data.Texts(["a cat", "a saw"], labels)
        job = attribution.Finetuning(tmp_path, texts)
        assert job.encode(texts)["label"].tolist() == numbers
        assert job.merge(job.start).classifier.weight.equal(model.classifier.weight) == is_kept
    with pytest.raises(ValueError, match="'0', which is not one of"):
        job.encode(data.Texts(["a cat"], ["0"]))


def test_a_tokenizer_without_offsets_still_gives_pieces():
    hf = pytest.importorskip("transformers", reason="needs the `torch` extra")
    assert Encoder(hf.ByT5Tokenizer(), None, 8, 384, 0).pieces(data.Texts(["a cat"]), 0) == [
        *"a cat",
        "",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "is_packed"),
    [
        ("Llama", {"num_hidden_layers": 4}, True),
        ("Mistral", {"sliding_window": 2, "num_key_value_heads": 1}, False),
        ("Mamba", {"state_size": 2}, False),
    ],
)
def test_rows_are_packed_only_where_that_changes_nothing(
    name, options, is_packed, tmp_path, monkeypatch
):
    saved(tmp_path, name, "ForCausalLM", **options)
    texts = data.Texts(["the cat runs a saw cuts the owl", "a dog", "", "fox", "a pen cuts", "mop"])
    if name == "Llama":
        texts = data.Texts(messages=[chat("owl", text) if text else [] for text in texts.text])

    def scores():
        job = attribution.Finetuning(tmp_path, texts, lora=2, rate=0.01, epochs=3)
        assert isinstance(job._training.objective, objectives.Packed) == is_packed
        row = jax.tree.map(lambda x: x[0], job.encode(texts))
        return lambda: attribution.influence(job.train, lambda p: job.loss(p, row), job.shape)

    packed = scores()
    if is_packed:
        monkeypatch.setattr("metagrad._finetuning.packing._LEAST_SAVING", 1)
        is_packed = False
        assert_close(packed(), scores()(), 1e-3, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("least_saving", [1, 0.1], ids=["padded", "packed"])
def test_micro_batches_of_few_scored_tokens_train_as_pytorch_does(
    least_saving, tmp_path, monkeypatch
):
    import torch
    import transformers

    saved(tmp_path, "Llama", "ForCausalLM")
    monkeypatch.setattr("metagrad._finetuning.packing._LEAST_SAVING", least_saving)
    monkeypatch.setattr("metagrad._finetuning.recipe._CPU_PART_BYTES", 1)
    answers = ["the cat runs a saw cuts the owl " * 3, "a dog", "fox", "a pen cuts", "mop"]
    texts = data.Texts(messages=[chat("owl", text) for text in answers])
    options = {"optimizer": "sgd", "rate": 1.0, "warmup": 0, "epochs": 1}
    job = attribution.Finetuning(tmp_path, texts, **options)
    assert isinstance(job._training.objective, objectives.Packed) == (least_saving < 1)
    assert (job.settings["steps"], job.settings["microbatches"] > 1) == (1, True)

    model, rows = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), job.encode(texts)
    ids, mask = torch.tensor(rows["ids"]).long(), torch.tensor(rows["mask"])
    torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[mask], ids[:, 1:][mask]).backward()
    trained = dict(job.merge(job.train(jnp.ones(5))).named_parameters())
    for name, x in model.named_parameters():
        assert_close(trained[name].numpy(force=True), (x - x.grad).numpy(force=True), 1e-4, 1e-6)


@pytest.mark.slow
def test_a_long_rows_logits_come_in_pieces_with_the_same_scores(tmp_path, monkeypatch):
    # Gemma caps its logits after the output layer, which each piece must do too.
    options = {"vocab_size": 4096, "num_key_value_heads": 1, "head_dim": 4}
    saved(tmp_path, "Gemma2", "ForCausalLM", final_logit_softcapping=1.0, **options)
    texts = data.Texts(["the cat runs a saw cuts " * 10 + "owl", "a dog runs " * 9])

    def scores():
        job = attribution.Finetuning(tmp_path, texts, lora=2, rate=0.01, epochs=1, batch_size=1)
        row = jax.tree.map(lambda x: x[0], job.encode(texts))
        by_token = jax.grad(lambda weights: job.loss(job.train(weights), row))
        program = jax.jit(by_token).lower(jnp.ones(job.shape)).compile()
        taken = program.memory_analysis().temp_size_in_bytes
        return program(jnp.ones(job.shape)), taken, job.settings["step_bytes"]

    whole, *before = scores()
    monkeypatch.setattr("metagrad._finetuning.recipe._CPU_PART_BYTES", 800_000)
    pieces, *after = scores()
    assert_close(pieces, whole, 1e-3, 1e-7)
    assert np.abs(whole).max() > 1e-4
    assert np.all(np.multiply(after, 2) < before)


@pytest.mark.costly
@pytest.mark.parametrize("tokens", [8, 512])
def test_the_work_that_a_command_expects_is_what_pytorch_counts(tokens, tmp_path):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model = saved(tmp_path, "Llama", "ForCausalLM", hidden_size=32, tie_word_embeddings=True)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones((1, tokens), dtype=torch.long)).logits.sum().backward()
    texts = data.Texts(["cat " * tokens])
    job = attribution.Finetuning(tmp_path, texts, max_length=tokens, epochs=1, batch_size=1)
    assert job.settings["flops"] == pytest.approx(counter.get_total_flops(), rel=0.05)
