"""Write a row's answer as the target would generate it.

A template renders history, which is not what the target generates. It may leave out the reasoning,
lack a part of the generation prompt, or write the stop token only when another turn follows.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...prompts.content import Message
from ...prompts.tools import settings_of
from . import probes
from .answers import AnswerFormat, message_of
from .losses import holds, loss_of, lost_call
from .probes import after, attempt
from .reasoning import (
    SplitAnswer,
)

_NO_REASONING = (
    "Nothing in it lets the target reason here. Have the query answer these prompts, take the "
    "reasoning out of the rows, or write it into their content as the target would."
)


def write_answer(
    form: AnswerFormat, history: Sequence[Message], answer: Message
) -> tuple[str, str]:
    """The prompt, and the text with which the target would give `answer` after it."""
    prompt, parts = form.render(history, True), form.parts(answer)
    whole = attempt(form.render, [*history, form.as_history(answer)], False)
    if whole.startswith(prompt) and whole != prompt and parts.is_closed:
        text = _up_to_stop(form, whole[len(prompt) :], answer)
        if _is_whole(form, text, prompt, answer, parts):
            return prompt, text
    text = _reasoning_text(form, prompt, answer, parts)
    if not parts.is_closed:
        return prompt, text
    rest = message_of("", parts.rest, answer.get("tool_calls", ()))
    text = _up_to_stop(form, _joined(form, text, settings_of(history), rest), answer)
    call = lost_call(text, answer)
    if call:
        raise loss_of("a tool call", call)
    if not holds(text, parts.rest):
        raise loss_of("an answer", parts.rest)
    return prompt, text


def _is_whole(
    form: AnswerFormat, text: str, prompt: str, answer: Message, parts: SplitAnswer
) -> bool:
    """Whether the template's own `text` is all that the target would generate."""
    if lost_call(text, answer):
        return False
    has_reasoning = bool(parts.reasoning.strip())
    if not form.notation:
        return holds(text, parts.reasoning) and holds(text, parts.rest)
    if has_reasoning and form.notation.is_closed_by(prompt):
        return False
    if (has_reasoning or form.notation.is_opened_by(prompt)) and form.notation.end not in text:
        return False
    return holds(text, parts.reasoning) and holds(text, parts.rest)


def _reasoning_text(form: AnswerFormat, prompt: str, answer: Message, parts: SplitAnswer) -> str:
    """What the target writes before its content, if it reasons or its prompt has begun to."""
    notation, has_reasoning = form.notation, bool(parts.reasoning.strip())
    if has_reasoning and (not notation or notation.is_closed_by(prompt)):
        raise loss_of("an answer's reasoning", parts.reasoning, _NO_REASONING)
    if not notation or not (has_reasoning or notation.is_opened_by(prompt)):
        return ""
    written: str = answer["content"]
    if has_reasoning and notation.split(written) and written.endswith(parts.rest):
        text = written.removesuffix(parts.rest)
        if not text.lstrip().startswith(notation.start):
            text = notation.opening + text
    else:
        text = notation.opening + parts.reasoning
        if parts.is_closed:
            text += notation.closing
    if notation.is_opened_by(prompt):
        spacing = prompt[len(prompt.rstrip()) :]
        return after(notation.start, text).removeprefix(spacing)
    return text


def _lacks_opening(form: AnswerFormat, lead: str, opening: str) -> bool:
    """Whether a marker of content must follow the reasoning, and is no part of its notation."""
    if not form.notation or form.notation.end in opening:
        return False
    return bool(opening.strip()) and not lead.endswith(opening)


def _joined(form: AnswerFormat, lead: str, settings: Mapping[str, Any], answer: Message) -> str:
    """The reasoning `lead`, and then what the template makes of an answer without any."""
    content: str = answer["content"]
    opening, calls = form.around_content[0], answer.get("tool_calls")
    if not lead or _lacks_opening(form, lead, opening):
        lead += opening
    # A stand-in keeps the content from a template that would take some of it for reasoning.
    if content.strip() or not calls:
        unused, body = form.body(settings, answer | {"content": probes.CONTENT})
        body = _up_to_stop(form, body, answer | {"content": ""})
        if not calls or (probes.CONTENT in body and not lost_call(body, answer)):
            return lead.removesuffix(unused) + body.replace(probes.CONTENT, content)
    unused, body = form.body(settings, answer | {"content": ""})
    # The template has no place for words beside a call, where a target writes them first.
    if content.strip():
        return lead + content + body
    return lead.removesuffix(unused) + body


def _up_to_stop(form: AnswerFormat, text: str, answer: Message) -> str:
    own = [answer["content"], answer.get("reasoning_content", "")]
    own.append(json.dumps(answer.get("tool_calls", ""), ensure_ascii=False))
    quoted = sum(len(form.stop.findall(each)) for each in own)
    stops = list(form.stop.finditer(text))
    if len(stops) > quoted:
        return text[: stops[quoted].end()]
    if stops and not text[stops[-1].end() :].strip():
        return text[: stops[-1].end()]
    if answer.get("tool_calls"):
        ending = form.ending_of_call
    else:
        ending = form.ending_of_content
    if ending:
        return text + ending
    return text.rstrip() + "".join(form.stops[:1])
