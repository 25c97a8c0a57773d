"""The tokens of a chat or of a prompt with its completion, and which of them are learned.

Both are as in TRL's `SFTTrainer`, with `assistant_only_loss` for a chat.
"""

import json
import re
from typing import Any, NamedTuple

from metagrad.data import Texts


class Tokens(NamedTuple):
    """One row, whole."""

    text: str
    adds_special_tokens: bool
    ids: list[int]
    is_learned: list[bool]


def tokens_of(tokenizer: Any, texts: Texts, row: int) -> Tokens:
    """For a row of `messages`, or of `prompt` and `completion`."""
    if not texts.text[row]:
        return Tokens("", False, [], [])
    if texts.messages is not None:
        return _of_chat(_Template(tokenizer, texts.rows[row], row), list(texts.messages[row]))
    assert texts.prompt is not None
    assert texts.completion is not None
    prompt, completion = texts.prompt[row], texts.completion[row]
    if is_plain := isinstance(prompt, str) and isinstance(completion, str):
        start, whole, end = f"{prompt}", f"{prompt}{completion}", tokenizer.eos_token or ""
        whole += "" if whole.endswith(end) else end
    else:
        template = _Template(tokenizer, texts.rows[row], row)
        start = template.text(list(prompt), add_generation_prompt=True)
        whole = template.text([*prompt, *completion])
    ids = _ids(tokenizer, whole, is_plain)
    begin = _shared(_ids(tokenizer, start, is_plain), ids) if completion else len(ids)
    return Tokens(whole, is_plain, ids, [position >= begin for position in range(len(ids))])


class _Template:
    """The tokenizer's chat template, with a row's own options for it."""

    def __init__(self, tokenizer: Any, columns: dict[str, Any], row: int) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "The rows are chats, but the model has no chat template. Choose a chat model, "
                "or give each row a `prompt` and a `completion` as plain strings."
            )
        tools = columns.get("tools")
        self._options = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None}
        self._options |= columns.get("chat_template_kwargs") or {}
        self.tokenizer, self._row = tokenizer, row
        self.marks_answers = re.search(r"\{%-?\s*generation", tokenizer.get_chat_template())

    def apply(self, messages: list[Any], **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, **self._options, **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(
                f"The model's chat template refuses row {self._row}, counting from 0: {error}"
            ) from None

    def text(self, messages: list[Any], **options: Any) -> str:
        return self.apply(messages, tokenize=False, **options) if messages else ""


def _of_chat(template: _Template, messages: list[Any]) -> Tokens:
    tokenizer, whole = template.tokenizer, template.text(messages)
    if template.marks_answers:
        found = template.apply(messages, return_assistant_tokens_mask=True, return_dict=True)
        return Tokens(whole, False, found["input_ids"], list(map(bool, found["assistant_masks"])))
    ids = _ids(tokenizer, whole, False)
    is_learned = [False] * len(ids)
    for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        before = _ids(tokenizer, template.text(messages[:turn], add_generation_prompt=True), False)
        through = _ids(tokenizer, template.text(messages[: turn + 1]), False)
        begin, end = _shared(before, ids), len(through)
        if _shared(through, ids) < end:  # a template may spell a chat's last turn in its own way
            content_end, own_end = (
                _end_of_content(template, x, turn) for x in (messages, messages[: turn + 1])
            )
            end = content_end + max(1, _shared(through[own_end:], ids[content_end:]))
        is_learned[begin:end] = [True] * len(ids[begin:end])
    return Tokens(whole, False, ids, is_learned)


def _end_of_content(template: _Template, messages: list[Any], turn: int) -> int:
    """The first token that changes when a turn's content grows."""
    longer = {**messages[turn], "content": f"{messages[turn].get('content') or ''} \u2603"}
    chats = messages, [*messages[:turn], longer, *messages[turn + 1 :]]
    return _shared(*(_ids(template.tokenizer, template.text(chat), False) for chat in chats))


def _ids(tokenizer: Any, text: str, adds_special_tokens: bool) -> list[int]:
    return tokenizer(text, add_special_tokens=adds_special_tokens, verbose=False)["input_ids"]


def _shared(left: list[int], right: list[int]) -> int:
    """How many tokens both begin with."""
    pairs = enumerate(zip(left, right, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(left), len(right)))
