"""A target's chat format: messages to token ids, and back."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from ..errors import BrokenRowError, StepError
from ..prompts.content import Message, kind_of, media_in, parts_of, plain_text
from ..prompts.media import inlined, with_media
from ..prompts.text import open_text
from ..prompts.tools import Call, for_a_server
from .config import text_config
from .processor import Processed, Processor
from .target import Target
from .tool_calls import find_calls

Encoder = Callable[[dict[str, Any]], list[int]]
_PROBE = "Any words"


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(frozen=True)
class Media:
    """`messages` end where an answer begins. Pixels are large, so it holds none."""

    messages: Sequence[Message]
    chat: "Chat"

    def processed(self) -> Processed:
        return self.chat.processor(self.chat.text_of(self.messages, True), media_in(self.messages))

    def chat_request(self) -> dict[str, Any]:
        return self.chat.request(self.messages, open_turn=True)

    def sources(self) -> list[dict[str, Any]]:
        parts = media_in(with_media(self.messages, inlined))
        return [{"type": part["type"], **part[part["type"]]} for part in parts]

    @cached_property
    def rendered(self) -> list[int]:
        """As the engine at hand would number it."""
        return self.chat.prompt_ids(self.messages)

    def collapsed(self, ids: list[int]) -> list[int]:
        """With one placeholder for each file: what a server must get, to arrive at `ids`."""
        short = self.chat.encode(self.chat.text_of(self.messages, True))
        shared = shared_length(self.rendered, ids)
        tail = self.rendered[shared:]
        kept = len(short) - len(tail)
        if short[kept:] != tail or self.chat.placeholders.intersection(tail):
            raise BrokenRowError("a server cannot be given other ids than its own before the media")
        return short[:kept] + ids[shared:]


class Chat:
    """Set `encoder` once the engine runs. It renders every chat if there is an `encoder_name`,
    and those with media if the engine `is_served`."""

    def __init__(
        self,
        target: Target,
        template_file: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        encoder_name: str | None = None,
        *,
        processor_arguments: Mapping[str, Any] | None = None,
        is_served: bool = False,
    ) -> None:
        self.encoder: Encoder | None = None
        self._encoder_name = None if template_file else encoder_name
        self._target, self.is_served = target, is_served
        self._tokenizer = target.tokenizer
        self._arguments = dict(arguments or {})
        self.processor_arguments = dict(processor_arguments or {})
        self._template = _read_template(template_file) if template_file else None
        self.placeholders = frozenset(target.shape.placeholders.values())
        if not (self._template or self._encoder_name or target.chat_template):
            raise StepError(
                "no-chat-template",
                f"{target.name} has no chat template; give one with --chat-template FILE",
            )

    @cached_property
    def template_digest(self) -> str:
        return _digest(self._template or self._encoder_name or self._target.chat_template)

    @cached_property
    def processor(self) -> Processor:
        return Processor(self._target, self.processor_arguments)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends an answer. Checkpoints spread them over three files."""
        generation = self._target.file("generation_config.json")
        found = [
            self._tokenizer.eos_token_id,
            text_config(self._target.config.to_dict()).get("eos_token_id"),
            json.loads(generation.read_bytes()).get("eos_token_id") if generation else None,
        ]
        listed = (ids if isinstance(ids, list) else [ids] for ids in found)
        return frozenset(token for ids in listed for token in ids if token is not None)

    def _apply(self, messages: Sequence[Message], open_turn: bool, template: Any) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    [{k: v for k, v in each.items() if k != "tools"} for each in messages],
                    chat_template=template if isinstance(template, str) else None,
                    add_generation_prompt=open_turn,
                    tokenize=False,
                    **self._arguments | _tools(messages),
                )
            )
        except TemplateSyntaxError as error:
            raise StepError(
                "no-chat-template", f"line {error.lineno} of the chat template: {error.message}"
            ) from None
        except (TemplateError, TypeError) as error:
            raise BrokenRowError(f"the chat template refuses it: {error}") from None

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Such a template drops plain text without a word."""
        probe, template = [{"role": "user", "content": _PROBE}], self._target.chat_template
        return _PROBE not in self._apply(probe, True, self._template or template)

    def text_of(self, messages: Sequence[Message], open_turn: bool) -> str:
        """With one placeholder for each file."""
        template = self._template or self._target.chat_template
        has_media = bool(media_in(messages))
        if has_media:
            template = self._template or self._target.processor.chat_template or template
        if has_media or (self.placeholders and self._takes_only_parts):
            listed = [message | {"content": parts_of(message)} for message in messages]
            messages = with_media(listed, lambda part: {"type": kind_of(part), kind_of(part): ""})
        return self._apply(messages, open_turn, template)

    def encode(self, text: str) -> list[int]:
        # As `apply_chat_template` does it. Kimi's `encode` would log a warning for each call.
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def request(self, messages: Sequence[Message], open_turn: bool) -> dict[str, Any]:
        """The fields with which a server renders the chat."""
        own = {}
        if media_in(messages):
            own = {"mm_processor_kwargs": self.processor_arguments}
        return (
            own
            | _tools(messages)
            | {
                "messages": list(map(for_a_server, with_media(messages, inlined))),
                "add_generation_prompt": open_turn,
                "chat_template_kwargs": self._arguments,
            }
        )

    def media(self, messages: Sequence[Message]) -> Media | None:
        if media_in(messages):
            return Media(messages, self)
        return None

    def _refuse_placeholders(self, messages: Sequence[Message]) -> None:
        """The target would look for a file that belongs to it."""
        for token in self._tokenizer.convert_ids_to_tokens(list(self.placeholders)):
            if token and any(token in plain_text(message) for message in messages):
                raise BrokenRowError(f"its text holds {token}, which stands for media")

    def _render(self, messages: Sequence[Message], open_turn: bool) -> list[int]:
        self._refuse_placeholders(messages)
        media = media_in(messages)
        if self.encoder and (self._encoder_name or (media and self.is_served)):
            return self.encoder(self.request(messages, open_turn))
        text = self.text_of(messages, open_turn)
        if media:
            return self.processor(text, media).ids
        return self.encode(text)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return self._render(messages, open_turn=True)

    def question_opening(self, messages: Sequence[Message]) -> tuple[list[int], frozenset[int]]:
        """The ids up to where a user would go on writing, and the tokens that end their turn."""
        one, other = (self.prompt_ids([*messages, {"role": "user", "content": c}]) for c in "A7")
        closing = one[len(one) - shared_length(one[::-1], other[::-1]) :]
        marker = [token for token in closing if token in self._tokenizer.added_tokens_decoder][:1]
        return one[: shared_length(one, other)], self.stop_ids.union(marker)

    def text(self, answer: Sequence[int]) -> str:
        kept = [token for token in answer if token not in self.stop_ids]
        return str(self._tokenizer.decode(kept, skip_special_tokens=True))

    def is_empty(self, answer: Sequence[int]) -> bool:
        """Whether it ended with nothing but white space before its stop token."""
        return answer[-1] in self.stop_ids and not self._tokenizer.decode(answer[:-1]).strip()

    def calls(self, answer: Sequence[int]) -> tuple[str, list[Call]]:
        """The text before an answer's tool calls, and those."""
        kept = answer
        if answer and answer[-1] in self.stop_ids:
            kept = answer[:-1]
        before, calls = find_calls(str(self._tokenizer.decode(kept)))
        return self.text(self.encode(before)), calls

    def ignores_tools(self, messages: Sequence[Message]) -> bool:
        without = [{k: v for k, v in each.items() if k != "tools"} for each in messages]
        return self.prompt_ids(messages) == self.prompt_ids(without)

    def split_last_answer(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """For an answer written elsewhere: the ids before it, and its own up to its stop token."""
        whole = self._render(messages, open_turn=False)
        start = shared_length(self.prompt_ids(messages[:-1]), whole)
        # The last token of the history may merge with what follows it.
        if start < len(self._render(messages[:-1], open_turn=False)) - 1:
            raise BrokenRowError("the chat template gives no clear start to the answer")
        stops = (
            at + 1 for at in range(len(whole) - 1, start - 1, -1) if whole[at] in self.stop_ids
        )
        return whole[:start], whole[start : next(stops, len(whole))]


def _tools(messages: Sequence[Message]) -> dict[str, Any]:
    if messages and "tools" in messages[0]:
        return {"tools": messages[0]["tools"]}
    return {}


def vocabulary_digest(target: Target) -> str:
    """Equal for checkpoints whose token ids mean the same, such as a quantised variant."""
    return _digest(target.tokenizer.get_vocab())


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _read_template(file: str) -> str:
    try:
        with open_text(Path(file)) as stream:
            return stream.read()
    except (OSError, UnicodeError) as error:
        raise StepError("missing-input", f"cannot read the chat template: {error}") from None
