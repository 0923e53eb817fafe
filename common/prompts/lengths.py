"""Estimate the length of a conversation in tokens, without a tokenizer."""

import json
import string
import zlib
from typing import NamedTuple

from .content import Message, plain_text

# Tokens for each character, by the first byte of its UTF-8. Spaces go with the word after them.
# docs/checks.md compares the result with real tokenizers.
_TOKENS_BY_BYTES = {
    string.ascii_letters.encode(): 0.25,
    string.digits.encode(): 0.8,
    string.punctuation.encode() + b"\n": 0.5,
    bytes(range(0xC0, 0xE0)): 0.35,  # Accents, Greek, Cyrillic, Hebrew and Arabic.
    bytes(range(0xE0, 0x100)): 0.8,  # Chinese, Japanese, Korean and all others.
}
_TEMPLATE_TOKENS = 5
"""What a chat template puts around each message."""


class Lengths(NamedTuple):
    """The estimated tokens of one conversation."""

    prefix: int
    """Its system prompt and its tools."""
    prefix_key: int
    """The same number for conversations that have the same prefix."""
    prompt: int
    """All that stands before the first answer, with the prefix."""
    asked: int
    """All but the answers."""
    answered: int
    """The answers that the row has."""
    answers: int
    """How many answers the query would generate."""


def estimate_tokens(text: str) -> int:
    data = text.encode(errors="replace")
    counts = {kind: len(data) - len(data.translate(None, kind)) for kind in _TOKENS_BY_BYTES}
    return round(sum(count * _TOKENS_BY_BYTES[kind] for kind, count in counts.items()))


def _text(message: Message) -> str:
    structures = [message[key] for key in ("tools", "tool_calls") if key in message]
    texts = [plain_text(message), message.get("reasoning_content", "")]
    return "".join(texts + [json.dumps(each, ensure_ascii=False) for each in structures])


def lengths_of(messages: list[Message]) -> Lengths:
    """The lengths of a row as `parse_row` gives it. Images, video and sound are not counted."""
    roles = [message["role"] for message in messages]
    first_user = roles.index("user")
    prefix = "".join(map(_text, messages[:first_user]))
    if first_user == 0 and "tools" in messages[0]:
        prefix = json.dumps(messages[0]["tools"], ensure_ascii=False)
    sizes = [estimate_tokens(_text(message)) + _TEMPLATE_TOKENS for message in messages]
    answers = [at for at in range(first_user, len(roles)) if roles[at] == "assistant"]
    answered = sum(sizes[at] - _TEMPLATE_TOKENS for at in answers)
    return Lengths(
        prefix=estimate_tokens(prefix),
        prefix_key=zlib.crc32(prefix.encode(errors="replace")),
        prompt=sum(sizes[: min(answers, default=len(sizes))]) + _TEMPLATE_TOKENS,
        asked=sum(sizes) - answered,
        answered=answered,
        answers=sum(roles[at - 1] != "assistant" for at in answers),
    )
