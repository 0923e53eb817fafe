"""A Jinja chat template, rendered as vLLM renders it."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from ...errors import BrokenRowError, StepError
from ...prompts.content import Message, kind_of, media_in, parts_of
from ...prompts.media import with_media
from ...prompts.tools import bare, settings_of
from . import probes
from .forms import CallForm, as_vllm_lists, call_form_of, without_developer
from .probes import attempt
from .reasoning import HARMONY

_LOOP_OVER_CONTENT = re.compile(r"\{%[-+]?\s*for \w+ in [^%]*content")
_EMPTY_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}
# transformers drops a key whose value is null, so the template has to put it back.
_WITH_NULL_CONTENT = (
    "{% set given = namespace(messages=[]) %}{% for each in messages %}"
    "{% set given.messages = given.messages + [dict(each, content=each.get('content'))] %}"
    "{% endfor %}{% set messages = given.messages %}"
)


class ChatTemplate:
    """`source` is Jinja, or a tokenizer's templates by name. `arguments` are the recipe's."""

    def __init__(self, tokenizer: Any, source: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._source, self._arguments = tokenizer, source, arguments
        self.text: str = source or ""
        if isinstance(source, dict):
            self.text = "\n".join(source.values())

    def _apply(self, messages: Sequence[Message], open_turn: bool) -> str:
        """Render `messages` as they are."""
        own = None
        if isinstance(self._source, str):
            own = self._source
            if any(message["content"] is None for message in messages):
                own = _WITH_NULL_CONTENT + own
        try:
            text = self._tokenizer.apply_chat_template(
                [bare(message) for message in messages],
                chat_template=own,
                add_generation_prompt=open_turn,
                tokenize=False,
                **{**self._arguments, **settings_of(messages)},
            )
        except TemplateSyntaxError as error:
            raise StepError(
                "no-chat-template", f"line {error.lineno} of the chat template: {error.message}"
            ) from None
        except (TemplateError, TypeError) as error:
            raise BrokenRowError(f"the chat template refuses it: {error}") from None
        return str(text)

    @cached_property
    def _takes_parts(self) -> bool:
        """vLLM gives content as a list to a template that loops over it.

        Some templates garble a list in a few places all the same, and some take nothing else.
        """
        if not _LOOP_OVER_CONTENT.search(self.text):
            return False
        if probes.QUESTION not in attempt(self._apply, [probes.ASKED], True):
            return True
        system = {"role": "system", "content": probes.FOLLOW_UP}
        called = probes.CALLED | {"content": probes.CONTENT}
        for messages in (
            [system, probes.ASKED, probes.ANSWERED],
            [probes.ASKED_WITH_TOOLS, called],
        ):
            as_text = attempt(self._apply, messages, False)
            as_parts = attempt(self._apply, list(map(_in_parts, messages)), False)
            if as_text and "".join(as_text.split()) != "".join(as_parts.split()):
                return False
        return probes.QUESTION in attempt(self._apply, [_in_parts(probes.ASKED)], True)

    @cached_property
    def _demands_reasoning(self) -> bool:
        """Whether it refuses an answer that lacks the field."""
        exchange = [probes.ASKED, probes.ANSWERED]
        with_field = [probes.ASKED, probes.ANSWERED | {"reasoning_content": ""}]
        return not attempt(self._apply, exchange, False) and bool(
            attempt(self._apply, with_field, False)
        )

    @cached_property
    def _tool_defaults(self) -> dict[str, Any]:
        """Empty values for the keys of a tool where the template refuses null."""
        defaults = {}
        for key, empty in _EMPTY_TOOL.items():
            tool = probes.TOOL | {"function": probes.TOOL["function"] | {key: None}}
            if not attempt(self._apply, [probes.ASKED | {"tools": [tool]}], True):
                defaults[key] = empty
        return defaults

    @cached_property
    def call_form(self) -> CallForm:
        return call_form_of(self._render_formed)

    def _with_reasoning(self, answer: Message, is_last: bool) -> Message:
        """vLLM hands over reasoning under two names. Some templates know only a third."""
        reasoning = answer.get("reasoning_content")
        if reasoning is None and not self._demands_reasoning:
            return answer
        answer = answer | dict.fromkeys(("reasoning", "reasoning_content"), reasoning or "")
        is_harmony = HARMONY.start in self.text
        if is_harmony or is_last:
            answer["thinking"] = answer["reasoning"]
        if is_harmony and answer.get("tool_calls") and answer["content"]:
            # This template has one place for both, and refuses a call that has the two.
            answer |= {"thinking": f"{reasoning}\n\n{answer['content']}", "content": ""}
        return answer

    def _render_formed(self, messages: Sequence[Message], open_turn: bool) -> str:
        """Render messages whose calls have the template's form already."""
        formed = list(messages)
        for at, message in enumerate(formed):
            if message["role"] == "assistant":
                formed[at] = self._with_reasoning(message, at == len(formed) - 1)
        if self._takes_parts or media_in(m for m in formed if m["content"]):
            formed = [_in_parts(message) for message in formed]
        return self._apply(formed, open_turn)

    def render(self, messages: Sequence[Message], open_turn: bool) -> str:
        """The text of a conversation, with one placeholder for each file."""
        settings, formed = settings_of(messages), list(messages)
        knows_developer = '"developer"' in self.text or "'developer'" in self.text
        if not knows_developer and any(message["role"] == "developer" for message in formed):
            formed = without_developer(formed)
        if any(message.get("tool_calls") for message in formed):
            formed = self.call_form.apply(formed)
        tools = settings.pop("tools", None)
        formed[0] = formed[0] | {"template_arguments": settings}
        if tools:
            formed[0]["tools"] = [as_vllm_lists(tool, self._tool_defaults) for tool in tools]
        return self._render_formed(formed, open_turn)


def _in_parts(message: Message) -> Message:
    """Its content as a list. A tool's result stays text, as it does in vLLM."""
    if message["content"] is None:
        return message
    if message["role"] == "tool" and not media_in([message]):
        return message
    if message.get("tool_calls") and not message["content"]:
        return message | {"content": []}
    listed = message | {"content": parts_of(message)}
    return with_media([listed], lambda part: {"type": kind_of(part), kind_of(part): ""})[0]
