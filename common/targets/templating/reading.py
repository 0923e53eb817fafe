"""Take a generated answer apart, as a server does: into reasoning, content and calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import BrokenRowError
from ...prompts.content import Message
from ..tool_calls import find_calls
from .answers import AnswerFormat, message_of
from .losses import lost_call
from .probes import attempt
from .reasoning import (
    SplitAnswer,
    split_any,
    without_opening,
)

# Where so many of a call's first characters come twice, there is another call.
_CALL_OPENING = 10


def read_answer(
    form: AnswerFormat, history: Sequence[Message], text: str, has_ended: bool
) -> SplitAnswer:
    """Split a generated answer as a server's reasoning parser does. It has no stop token."""
    opening, closing = form.around_content
    found = None
    if form.notation:
        prompt = attempt(form.render, history, True)
        found = form.notation.split(text, form.notation.is_opened_by(prompt))
    found = found or split_any(text) or SplitAnswer("", without_opening(text, opening))
    if has_ended and not found.is_closed:
        # A call also ends the reasoning.
        reasoning, calls = find_calls(found.reasoning)
        if calls:
            return SplitAnswer(reasoning, found.reasoning[len(reasoning) :])
    return SplitAnswer(found.reasoning, found.rest.removesuffix(closing), found.is_closed)


def before_calls(
    form: AnswerFormat, rest: str, answer: Message, settings: Mapping[str, Any]
) -> str | None:
    """The content of `rest`, if that ends in just the calls of `answer`.

    They must stand as the template writes them, so this needs no parser for their notation.
    """
    opening, closing = form.around_content
    try:
        _, body = form.body(settings, message_of("", "", answer["tool_calls"]))
    except BrokenRowError:
        return None
    calls = form.stop.split(body)[0].removesuffix(closing).strip()
    if lost_call(calls, answer) or not rest.rstrip().endswith(calls):
        return None
    before = rest.rstrip().removesuffix(calls)
    if calls[:_CALL_OPENING] in before or find_calls(before)[1]:
        return None
    if form.notation:
        before = without_opening(before, form.notation.content_opening)
    return without_opening(before, opening)
