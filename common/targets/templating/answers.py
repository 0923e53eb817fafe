"""How a target writes an answer, as probes of its template show: reasoning, calls and the end."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...formats.conversations import shared_length
from ...prompts.content import Message
from ...prompts.tools import Call
from . import probes
from .probes import Render, after, attempt
from .reasoning import (
    Notation,
    SplitAnswer,
    notation_in,
    notation_named_in,
    split_any,
)

# The arguments with which templates turn reasoning on. The values of the last mean other things to
# other templates, so those are tried only where the generation prompt rules reasoning out.
SWITCHES = ("enable_thinking", "thinking")
_SWITCHED_ON = tuple({name: True} for name in SWITCHES)
_MODES = ({"thinking_mode": "thinking"}, {"thinking_mode": "enabled"}, {"reasoning_effort": "high"})
_THOUGHT = {"reasoning_content": probes.REASONING}


class AnswerFormat:
    """`source` is the template's text. `stops` are the stop tokens, the usual one first."""

    def __init__(self, render: Render, source: str, stops: Sequence[str]) -> None:
        self.render, self._source, self.stops = render, source, stops
        self.stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")

    def _probe(self, *later: Message, settings: Mapping[str, Any], open_turn: bool = False) -> str:
        """A first question and `later` messages, rendered. Empty if the template refuses them."""
        asked = probes.ASKED | {"template_arguments": settings}
        return attempt(self.render, [asked, *later], open_turn)

    def _after_question(self, *later: Message, settings: Mapping[str, Any]) -> str:
        """Without `later` messages, that is the generation prompt."""
        return after(probes.QUESTION, self._probe(*later, settings=settings, open_turn=not later))

    @cached_property
    def notation(self) -> Notation | None:
        """How the target marks its reasoning. None if its template shows no sign of any."""
        for settings in ({}, *_SWITCHED_ON):
            prompt = self._after_question(settings=settings)
            answered = self._after_question(probes.ANSWERED | _THOUGHT, settings=settings)
            found = notation_in(prompt, answered)
            if found:
                return found
        named = notation_named_in(self._source)
        if not named:
            return None
        if self._reads_reasoning:
            return replace(named, is_from_template=True)
        prompts = [self._after_question(settings=settings) for settings in ({}, *_SWITCHED_ON)]
        if any(prompt.endswith(named.opening) for prompt in prompts):
            return named
        # Some targets write no line breaks around their reasoning.
        is_tight = any(prompt.endswith(named.start) for prompt in prompts)
        if is_tight or named.start + named.end in self._source:
            return Notation(named.start, named.closing.strip())
        return named

    @cached_property
    def switch(self) -> Mapping[str, Any]:
        """The template's argument that turns reasoning on. Empty if it is on already."""
        usual = self._probe(settings={}, open_turn=True)
        for settings in _SWITCHED_ON:
            if self._probe(settings=settings, open_turn=True) not in ("", usual):
                return settings
        if self.notation and self.notation.is_closed_by(usual):
            for mode in _MODES:
                prompt = self._probe(settings=mode, open_turn=True)
                if prompt and not self.notation.is_closed_by(prompt):
                    return mode
        return {}

    @cached_property
    def _reads_reasoning(self) -> bool:
        """Whether the template renders a message's field of reasoning anywhere."""
        settings = {"tools": [probes.TOOL], "enable_thinking": True}
        answers = (probes.ANSWERED | _THOUGHT, probes.CALLED | _THOUGHT)
        return any(probes.REASONING in self._probe(each, settings=settings) for each in answers)

    @cached_property
    def lists_tools(self) -> bool:
        return probes.FUNCTION in self._probe(settings={"tools": [probes.TOOL]}, open_turn=True)

    @cached_property
    def writes_calls(self) -> bool:
        return probes.ARGUMENT in self._probe(probes.CALLED, settings={"tools": [probes.TOOL]})

    @cached_property
    def around_content(self) -> tuple[str, str]:
        """What the target writes before and after plain content, short of its stop token."""
        prompt = self._after_question(settings={})
        answered = self._after_question(probes.ANSWERED, settings={})
        before, _, behind = answered.partition(probes.CONTENT)
        opening = before.removeprefix(_shared_tags(before, prompt))
        # Where history differs from the prompt, the end of a turn or of reasoning is its own.
        is_reasoning = self.notation is not None and self.notation.end in before
        if not before.startswith(prompt) and (is_reasoning or self.stop.search(opening)):
            opening = ""
        return opening, self.stop.split(behind)[0]

    def parts(self, answer: Message) -> SplitAnswer:
        """The reasoning and content of a row's answer, which may have the two in one text."""
        content = answer["content"]
        found = None
        if self.notation and not answer.get("reasoning_content"):
            found = self.notation.split(content) or split_any(content)
        return found or SplitAnswer(answer.get("reasoning_content", ""), content)

    def as_history(self, answer: Message) -> Message:
        """A row's answer, with its reasoning where the template looks for it."""
        found = self.parts(answer)
        if found.rest == answer["content"] or not self.notation:
            return answer
        if self.notation.split(answer["content"]) and not self._reads_reasoning:
            return answer
        return message_of(found.reasoning, found.rest, answer.get("tool_calls", ()))

    def body(self, settings: Mapping[str, Any], answer: Message) -> tuple[str, str]:
        """What begins plain content but not this answer, and the answer from where they part."""
        asked = probes.ASKED | {"template_arguments": settings}
        plain = after(probes.QUESTION, self.render([asked, probes.ANSWERED], False))
        header = plain.partition(probes.CONTENT)[0]
        rendered = after(probes.QUESTION, self.render([asked, answer], False))
        shared = _shared_tags(header, rendered)
        return header[len(shared) :], rendered[len(shared) :]

    def _ending(self, answer: Message, last: str, following: Message) -> str:
        """What the template adds, up to a stop token, once another turn follows an answer."""
        settings = {"tools": [probes.TOOL]}
        alone = after(last, self._probe(answer, settings=settings))
        followed = after(last, self._probe(answer, following, settings=settings, open_turn=True))
        between = followed.partition(following["content"])[0]
        stop = self.stop.search(between)
        if not stop:
            return ""
        if between.startswith(alone):
            return between[len(alone) : stop.end()]
        return stop[0]

    @cached_property
    def ending_of_content(self) -> str:
        return self._ending(probes.ANSWERED, probes.CONTENT, probes.ASKED_AGAIN)

    @cached_property
    def ending_of_call(self) -> str:
        return self._ending(probes.CALLED, probes.ARGUMENT, probes.RETURNED)


def _shared_tags(one: str, other: str) -> str:
    """The start that the two have in common, short of a tag in which they differ."""
    return re.sub(r"<[^<>]*$", "", one[: shared_length(one, other)])


def message_of(reasoning: str, content: str, calls: Sequence[Call] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return message
