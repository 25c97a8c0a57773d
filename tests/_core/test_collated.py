import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close

hf = pytest.importorskip("transformers", reason="needs the `torch` extra")
torch = pytest.importorskip("torch", reason="needs the `torch` extra")

LENGTHS = [3, 9, 14, 17, 5, 22, 16, 11, 2, 30]


@pytest.fixture
def batches():
    from tests._finetuning import tiny

    collate = hf.DataCollatorForLanguageModeling(tiny.tokenizer(pad_token="mop"), mlm=False)
    draw = np.random.default_rng(0).integers
    return [collate([{"input_ids": draw(13, size=x).tolist()} for x in (n, 2)]) for n in LENGTHS]


def learner_that_notes(shapes, rate=0.5):
    def loss(table, batch, ctx):
        shapes.add(batch["input_ids"].shape[1])
        logits, labels = table[batch["input_ids"][:, :-1]], batch["labels"][:, 1:]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
        return losses.mean(where=labels >= 0) + 1e-3 * batch["attention_mask"].sum()

    return mg.Learner(loss, optax.sgd(rate))


def test_a_collators_batches_train_as_they_are_in_few_shapes(batches):
    learner = learner_that_notes(shapes := set())
    start = expected = state = learner.init(np.zeros((14, 14)))
    for batch in batches:
        state, info = learner.step(state, batch)
    assert shapes == {16, 24, 32}
    for batch in batches:
        expected, last = learner.step(expected, {k: x.numpy() for k, x in batch.items()})
    assert_close((state, info), (expected, last))
    for source in batches, map(dict, batches):
        shapes.clear()
        assert_close(
            mg.fit(learner.step, start, mg.stream(source, 10), progress=False)[0], expected
        )
        assert shapes == {30}

    def make(rate):
        return learner_that_notes(shapes, rate).step, start

    found, _ = mg.replay(make, 0.5, mg.stream(batches, 10), lambda x: x.params[0], progress=False)
    assert_close(found, expected.params[0])


def test_padding_is_added_only_where_it_changes_nothing():
    def batch(*mask):
        ids = np.where(mask, 1, 7)[None]
        return hf.BatchEncoding(
            {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor([mask])}
        )

    learner = mg.Learner(lambda w, x, ctx: mg.Loss(w, aux=x["input_ids"][0]), optax.sgd(1))
    state = learner.init(0.0)
    assert learner.evaluate(state, batch(1, 0)).aux.tolist() == [1] + [7] * 15
    assert learner.evaluate(state, batch(0, 1)).aux.tolist() == [7, 1]
    by_row = mg.Learner(lambda w, x, ctx: w + x["labels"].sum(), optax.sgd(1))
    labelled = hf.BatchEncoding(dict(batch(1, 0), labels=torch.tensor([[3, 5]])))
    assert by_row.evaluate(state, labelled).loss == 8
    with pytest.raises(ValueError, match="none is padded on the right"):
        mg.fit(learner.step, state, mg.stream([batch(0, 1), batch(1, 1, 1)], 2), progress=False)
