import numpy as np
import pytest

from metagrad.attribution import pick

rng = np.random.default_rng(0)
WORDS = ["".join(rng.choice(list("abcdefghijklmnop"), 5)) for _ in range(500)]


def sentence(words=15):
    return " ".join(rng.choice(WORDS, words))


def test_near_copies_of_the_best_row_count_as_one():
    good = sentence()
    copies = [f"{good.upper() if n % 2 else good}  {word}" for n, word in enumerate(WORDS[:300])]
    texts, scores = copies + [sentence() for _ in range(700)], np.arange(1000.0)
    assert pick(scores, 0.1, temperature=0).tolist() == list(range(100))
    assert pick(scores, 0.1, texts=iter(texts), temperature=0).tolist() == [0, *range(300, 399)]
    assert (pick(scores, 0.1, texts=texts) < 300).sum() <= 1
    assert len(pick(scores, 0.9, texts=texts)) == 900


def test_an_instruction_that_the_examples_share_makes_no_copy():
    instruction = sentence(60)
    templated = [f"{instruction} {sentence(3)}" for _ in range(60)]
    texts, scores = templated[:50] + [sentence() for _ in range(50)], np.arange(100.0)
    assert pick(scores, 0.5, texts=texts, temperature=0).max() > 90
    assert pick(scores, 0.5, texts=texts, examples=templated[50:], temperature=0).max() == 49


def test_the_odds_are_those_of_the_rank():
    from scipy import stats

    odds = np.exp(-stats.norm.ppf(np.array([2, 1, 3]) / 4) / 2)
    drawn = [pick([0, -9e9, 1, np.nan], 0.25, temperature=2, seed=n)[0] for n in range(1000)]
    assert np.bincount(drawn, minlength=4) / 1000 == pytest.approx(
        [*odds / odds.sum(), 0], abs=0.04
    )
    assert pick([np.nan, 1.0, np.nan], 1, texts=["", "", "é"]).tolist() == [1]


@pytest.mark.parametrize("given", [{"keep": 2}, {"temperature": -1}, {"texts": ["a"]}])
def test_a_bad_argument_is_named(given):
    with pytest.raises(ValueError, match=f"`{min(given)}"):
        pick([1.0, 2.0], **{"keep": 0.5} | given)


def test_rows_that_are_low_by_chance_go_with_their_kind():
    is_wrong = np.arange(1000) % 2 == 1
    scores = np.where(is_wrong, 1 + 2 * rng.normal(size=1000), -1 + rng.normal(size=1000) / 9)
    assert is_wrong[pick(scores, 0.05, temperature=0)].all()
    assert not is_wrong[pick(scores, 0.05, alike=is_wrong, temperature=0)].any()


def test_a_template_in_the_pool_makes_no_copy():
    prompt = sentence(60)
    texts = [f"{prompt} {sentence(6)}" for _ in range(50)] + [sentence() for _ in range(50)]
    assert pick(np.arange(100.0), 0.5, texts=texts, temperature=0).max() == 49


def test_classes_take_turns_at_the_targets_pace():
    scores, classes = np.arange(90.0), np.repeat(["a", "b", "c"], 30)
    assert pick(scores, 6 / 90, classes=classes, temperature=0).tolist() == [0, 1, 30, 31, 60, 61]
    kept = pick(scores, 1 / 3, classes=classes, wanted=["b"] * 30 + ["c"] * 10)
    assert np.bincount(kept // 30).tolist() == [0, 19, 11]
