import json
import re

import numpy as np
import pytest

from metagrad import data
from metagrad.attribution import _report, report
from metagrad.attribution._page.rows import Turn, as_html

MARKUP = "</script><img src=x onerror=alert(1)>"


def embedded(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def test_any_training_gets_a_page_in_which_text_stays_text():
    chats = [
        [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": x}] for x in "ab"
    ]
    rows = data.Texts(messages=chats, rows=[{"id": MARKUP}, {"id": "second"}])
    extras = {"groups": [MARKUP, "web"], "settings": {MARKUP: MARKUP}, "note": MARKUP}
    page = report(rows, [MARKUP], [[-2.0, 0.5]], losses=([3.0], [1.5]), **extras)
    assert ("<img" in page, page.count("</script>"), "http:" in page) == (False, 2, False)
    assert "3.000 before training, and 1.500 after" in page
    assert re.search(r"Taught this.*>-2<.*Worked against this.*1 \(second\)", page)
    assert embedded(page)["rows"][1][1] == [
        ["user", MARKUP, "turn"],
        ["assistant", "b", "turn answer"],
    ]
    with pytest.raises(ValueError, match=r"must be \(1, 2\)"):
        report(rows, ["a"], [[1.0]])


def test_of_very_many_rows_the_strongest_are_searched(monkeypatch):
    monkeypatch.setattr(_report, "_MOST_ROWS", 2)
    page = report([*"abcd"], [*"xy"], [[0, 9, 1, 0], [0, 0, 0, -1e-3]])
    assert [name for name, _ in embedded(page)["rows"]] == ["1", "3"]
    assert "The 2 strongest rows" in page


def test_a_turn_is_coloured_where_the_model_read_it():
    pieces = ["<system>a bot<user>", "a", "<assistant>", "a", " b", "<end>"]
    turns = [Turn("user", "a", ""), Turn("assistant", "a b", "")]
    found = as_html(turns, pieces, np.array([0, 0, 0, -1.0, 2.0]))
    assert re.findall(r'title="(.*?)".*?>(.*?)<', found) == [("-1", "a"), ("+2", " b")]
