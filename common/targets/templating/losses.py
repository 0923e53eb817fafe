"""Find text that a template has left out. Trimming, escaping and consumed switches are no loss."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence

from ...errors import StepError
from ...prompts.content import Message, parts_of, plain_text
from .reasoning import KNOWN, Notation

# Templates remove or replace tags such as <think> and <image>, and switches such as /no_think.
_CONSUMED = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|/\w+")
_WORD = re.compile(r"[^\W_]+")
_SHOWN_CHARACTERS = 60
_ANOTHER_TEMPLATE = "give a template that renders it with --chat-template FILE"
_TURNS = {
    "system": "the system turn",
    "developer": "the developer's turn",
    "user": "a user's turn",
    "assistant": "an answer",
    "tool": "a tool's result",
}


class TemplateLossError(StepError):
    """The chat template leaves out a part of a row. A caller that knows the row adds its place."""

    def __init__(self, message: str) -> None:
        super().__init__("template-loses-text", message)

    def at(self, place: str) -> "TemplateLossError":
        return TemplateLossError(f"{place}: {self}")


def loss_of(what: str, text: str, advice: str = "") -> TemplateLossError:
    shown = text.strip()
    if len(shown) > _SHOWN_CHARACTERS:
        shown = shown[:_SHOWN_CHARACTERS] + "..."
    advice = advice or f"Take that out of the rows, or {_ANOTHER_TEMPLATE}."
    return TemplateLossError(f"the chat template leaves out {what}, {shown!r}. {advice}")


def _has_words(rendered: str, words: Sequence[str]) -> bool:
    at = 0
    for word in words:
        at = rendered.find(word, at)
        if at < 0:
            return False
        at += len(word)
    return True


def holds(rendered: str, text: str) -> bool:
    """Whether `rendered` has `text`, or at least all its words in their order."""
    if text.strip() in rendered:
        return True
    text = _CONSUMED.sub(" ", text)
    if _has_words(rendered, [json.dumps(word)[1:-1] for word in _WORD.findall(text)]):
        return True
    # Text that a server rendered has been through its tokenizer, which may normalise it.
    rendered, text = (unicodedata.normalize("NFKC", each) for each in (rendered, text))
    return _has_words(rendered, _WORD.findall(text))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield value


def lost_call(rendered: str, answer: Message) -> str:
    """The name of the answer's first call that `rendered` lacks in whole or in part, if any."""
    for call in answer.get("tool_calls", ()):
        if not all(holds(rendered, text) for text in _texts_in(call["function"])):
            return str(call["function"]["name"])
    return ""


def _outside_reasoning(content: str, own: Notation | None) -> str:
    """What no template would take for reasoning."""
    for notation in filter(None, (own, *KNOWN)):
        content = content.rpartition(notation.end)[2].partition(_first_tag(notation))[0]
    return content


def _first_tag(notation: Notation) -> str:
    tag, bracket, _ = notation.start.partition(">")
    return tag + bracket


def require_turns(prompt: str, messages: Sequence[Message], notation: Notation | None) -> None:
    """Fail unless the prompt holds each turn.

    A template may drop the reasoning of earlier answers, and what was said beside a call.
    """
    at = 0
    for message in messages:
        call = lost_call(prompt, message)
        if call:
            raise loss_of("a tool call", call)
        if message.get("tool_calls"):
            continue
        for text in (part["text"] for part in parts_of(message) if part["type"] == "text"):
            if message["role"] == "assistant":
                text = _outside_reasoning(text, notation)
            # Most turns follow the one before, so that the prompt is read only once.
            found = prompt.find(text.strip(), at)
            at = max(at, found)
            if found < 0 and not holds(prompt, text):
                raise loss_of(_TURNS[message["role"]], text)


def unlisted_tool(prompt: str, messages: Sequence[Message], lists_tools: bool) -> str:
    """The name of the first of the row's tools that the target is not shown, if any.

    Where the template lists no tools, the row's own instructions may.
    """
    if not lists_tools:
        instructions = (m for m in messages if m["role"] in ("system", "developer"))
        prompt = "\n".join(map(plain_text, instructions))
    names = (tool["function"]["name"] for tool in messages[0].get("tools", ()))
    return next((name for name in names if not holds(prompt, name)), "")


def loss_of_tools(name: str) -> TemplateLossError:
    return TemplateLossError(
        f"the chat template ignores `tools`, so the target is never shown {name!r}. Take `tools` "
        f"out of the rows, or {_ANOTHER_TEMPLATE}."
    )
