import numpy as np
import pytest

from metagrad import attribution, data
from metagrad._finetuning.encoding import Encoder
from tests._finetuning import tiny
from tests._finetuning.tiny import chat

pytestmark = pytest.mark.usefixtures("float32")

CHATS = [
    chat("cat runs", "dog", "owl", "fox runs"),
    chat("saw", "axe cuts"),
    chat("pen " * 9, "mop"),
]
FORMS = {
    "chats": {"messages": CHATS},
    "strings": {"prompt": ["cat runs ", "owl " * 13], "completion": ["dog runs", "fox [END]"]},
    "turns": {"prompt": [x[:-1] for x in CHATS], "completion": [x[-1:] for x in CHATS]},
}


def labelled(tokenizer, texts, length):
    """Each row's tokens up to the last that is learned, and its labels as a collator has them."""
    rows = Encoder(tokenizer, None, length, 10**6, 0)(texts)
    ends = [np.flatnonzero([True, *mask])[-1] + 1 for mask in rows["mask"]]
    labels = np.where(np.pad(rows["mask"], [(0, 0), (1, 0)]), rows["ids"], -100)
    return [
        (a[:n].tolist(), b[:n].tolist()) for a, b, n in zip(rows["ids"], labels, ends, strict=True)
    ]


def by_trl(model, tokenizer, columns, length, folder):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = {"assistant_only_loss": "messages" in columns, "use_cpu": True, "bf16": False}
    config = trl.SFTConfig(folder, max_length=length, report_to="none", **options)
    rows = datasets.Dataset.from_dict(columns)
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    found = []
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        end = np.flatnonzero([True, *(batch["labels"][0, 1:] != -100)])[-1] + 1
        found.append((batch["input_ids"][0, :end].tolist(), batch["labels"][0, :end].tolist()))
    return found


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_tokens_and_masks_are_those_of_trl(form, tmp_path):
    model, marked = (
        tiny.saved(tmp_path, "Llama", "ForCausalLM"),
        tiny.tokenizer(chat_template=tiny.MARKED),
    )
    for length in 12, 99:
        expected = by_trl(model, marked, FORMS[form], length, tmp_path)
        for tokenizer in marked, tiny.tokenizer():  # TRL needs the marks, and we do not
            found = labelled(tokenizer, data.Texts(**FORMS[form]), length)
            answered = [[row for row in x if max(row[1]) >= 0] for x in (found, expected)]
            assert answered[0] == answered[1] != []


def test_only_the_assistants_turns_are_learned():
    tokenizer, texts = tiny.tokenizer(), data.Texts(messages=CHATS)
    learned = [[x for x in labels if x >= 0] for _, labels in labelled(tokenizer, texts, 12)]
    assert list(map(tokenizer.decode, learned)) == ["dog [END] fox", "axe cuts [END]", ""]
    pieces = Encoder(tokenizer, None, 12, 14, 0).pieces(texts, 1)
    assert pieces == ["the saw", " [END]", " a", " axe", " cuts", " [END]", " "]


def test_a_row_whose_answer_is_cut_away_is_counted_and_not_trained_on(tiny_models):
    texts = data.Texts(messages=[*CHATS, []])
    job = attribution.Finetuning(tiny_models["language"], texts, max_length=12)
    assert [job.settings[x] for x in ("cut", "unanswered", "empty")] == [2, 1, 1]
    assert set(job.batches.ravel()) == {0, 1}
    with pytest.raises(ValueError, match="No row has an answer within its first 12"):
        job.encode(texts[2:])


def test_a_passage_gets_one_start_token():
    encoder, texts = Encoder(tiny.tokenizer(), None, 9, 14, 0), data.Texts(["a cat", "[END] a cat"])
    assert encoder(texts)["ids"].tolist() == [[0, 3, 6]] * 2
    assert [encoder.pieces(texts, row) for row in (0, 1)] == [
        ["a", " cat", ""],
        ["[END] a", " cat", ""],
    ]


@pytest.mark.parametrize(
    ("tokenizer", "texts", "message"),
    [
        ({"chat_template": None}, {"messages": CHATS}, "has no chat template"),
        (
            {"chat_template": "{{ raise_exception('No') }}"},
            {"messages": CHATS},
            "refuses row 0.*No",
        ),
        ({}, {"text": ["a"], "text_pair": ["a"]}, "only a classifier reads"),
        ({"sep_token": "[NEW]"}, {"text": ["a", "[NEW]"]}, r"Row 1.*'\[NEW\]', which is not among"),
    ],
)
def test_rows_that_the_model_cannot_read_are_refused(tokenizer, texts, message):
    with pytest.raises(ValueError, match=message):
        Encoder(tiny.tokenizer(**tokenizer), None, 9, 14, 0)(data.Texts(**texts))


@pytest.mark.parametrize(
    ("template", "last"),
    [
        (
            tiny.PLAIN.replace("[END]", "mop")
            + "{% if not add_generation_prompt %}[END]{% endif %}",
            "fox runs mop [END]",
        ),
        (
            tiny.PLAIN.replace("[END]", "mop").replace("%}a {{", "%}a {{ 'pen ' * loop.last }}{{"),
            "pen fox runs mop",
        ),
    ],
)
def test_a_template_that_spells_the_last_turn_otherwise_learns_no_question(template, last):
    tokenizer = tiny.tokenizer(chat_template=template)
    ((_, labels),) = labelled(tokenizer, data.Texts(messages=CHATS[:1]), 99)
    assert tokenizer.decode([x for x in labels if x >= 0]) == f"dog mop {last}"
