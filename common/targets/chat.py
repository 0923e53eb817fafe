"""A target's chat format: messages to token ids, and back."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import BrokenRowError, StepError
from ..formats.conversations import shared_length
from ..prompts.content import Message, media_in, plain_text
from ..prompts.media import inlined, with_media
from ..prompts.text import open_text
from ..prompts.tools import Call, for_a_server, settings_of
from .config import text_config
from .processor import Processed, Processor
from .target import Target
from .templating.answers import AnswerFormat, message_of
from .templating.forms import CallForm
from .templating.losses import loss_of_tools, require_turns, unlisted_tool
from .templating.reading import read_answer
from .templating.template import ChatTemplate
from .tool_calls import find_calls

Encoder = Callable[[dict[str, Any]], list[int]]
# More characters than a tokenizer would join into one token.
_CONTEXT = 64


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
        return self.chat.history_ids(self.messages)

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
        self.arguments = dict(arguments or {})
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

    @cached_property
    def _for_text(self) -> ChatTemplate:
        source = self._template or self._target.chat_template
        return ChatTemplate(self._tokenizer, source, self.arguments)

    @cached_property
    def _for_media(self) -> ChatTemplate:
        source = self._template or self._target.processor.chat_template
        return ChatTemplate(self._tokenizer, source or self._target.chat_template, self.arguments)

    @cached_property
    def answers(self) -> AnswerFormat:
        """How the target writes an answer."""
        usual = self._tokenizer.eos_token_id
        ids = sorted(self.stop_ids, key=lambda token: (token != usual, token))
        stops = [self._tokenizer.decode([token]) for token in ids if token < len(self._tokenizer)]
        source = self._for_text.text
        if self._encoder_name:
            # A server's encoder has no source to read, but its markers are tokens.
            source = "".join(self._tokenizer.get_added_vocab())
        return AnswerFormat(self._text_without_media, source, list(filter(None, stops)))

    @property
    def awaits_server(self) -> bool:
        """Whether only a server can render this target's chats, and none has been set."""
        return bool(self._encoder_name) and self.encoder is None

    def text_of(self, messages: Sequence[Message], open_turn: bool) -> str:
        """With one placeholder for each file."""
        if media_in(messages):
            return self._for_media.render(messages, open_turn)
        return self._for_text.render(messages, open_turn)

    def _text_without_media(self, messages: Sequence[Message], open_turn: bool) -> str:
        """An answer is written alike after any media, so it takes no processor to find out how."""
        plain = []
        for message in messages:
            if not isinstance(message["content"], str):
                message = message | {"content": plain_text(message) or "."}
            plain.append(message)
        if self.encoder and self._encoder_name:
            return str(self._tokenizer.decode(self.encoder(self.request(plain, open_turn))))
        return self._for_text.render(plain, open_turn)

    def encode(self, text: str) -> list[int]:
        # As `apply_chat_template` does it. Kimi's `encode` would log a warning for each call.
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids with which `text` follows those of `before`.

        Alone, it might get a leading space. Together, a token might span the two.
        """
        context = self.encode(before[-_CONTEXT:])
        both = self.encode(before[-_CONTEXT:] + text)
        if both[: len(context)] == context:
            return both[len(context) :]
        return self.encode(text)

    def with_call_ids(self, messages: Sequence[Message]) -> list[Message]:
        """Each call and each result with an id that the target's format allows."""
        form = CallForm()
        if self._encoder_name == "mistral":
            form = CallForm(ids="short")
        elif not self._encoder_name and any("tool_calls" in message for message in messages):
            form = CallForm(ids=self._for_text.call_form.ids)
        return form.apply(messages)

    def request(self, messages: Sequence[Message], open_turn: bool) -> dict[str, Any]:
        """The fields with which a server renders the chat."""
        settings, fields = settings_of(messages), {}
        if media_in(messages):
            fields["mm_processor_kwargs"] = self.processor_arguments
        if "tools" in settings:
            fields["tools"] = settings.pop("tools")
        return fields | {
            "messages": list(map(for_a_server, self.with_call_ids(with_media(messages, inlined)))),
            "add_generation_prompt": open_turn,
            "chat_template_kwargs": self.arguments | settings,
        }

    def media(self, messages: Sequence[Message]) -> Media | None:
        if media_in(messages):
            return Media(messages, self)
        return None

    def _refuse_placeholders(self, messages: Sequence[Message]) -> None:
        """The target would look for a file that belongs to it."""
        for token in self._tokenizer.convert_ids_to_tokens(list(self.placeholders)):
            if token and any(token in plain_text(message) for message in messages):
                raise BrokenRowError(f"its text holds {token}, which stands for media")

    def _checked_prompt(self, messages: Sequence[Message]) -> tuple[str, list[int]]:
        self._refuse_placeholders(messages)
        media = media_in(messages)
        if self.encoder and (self._encoder_name or (media and self.is_served)):
            ids = self.encoder(self.request(messages, True))
            text = str(self._tokenizer.decode(ids))
        elif media:
            text = self.text_of(messages, True)
            ids = self.processor(text, media).ids
        else:
            text = self.text_of(messages, True)
            ids = self.encode(text)
        notation = None
        if any(message["role"] == "assistant" for message in messages):
            notation = self.answers.notation
        require_turns(text, messages, notation)
        return text, ids

    def history_ids(self, messages: Sequence[Message]) -> list[int]:
        """The prompt that a server builds. Raises `TemplateLossError` if it lacks a turn."""
        return self._checked_prompt(messages)[1]

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """As `history_ids`, for a prompt that the target will answer: it must show the tools."""
        text, ids = self._checked_prompt(messages)
        if messages[0].get("tools"):
            name = unlisted_tool(text, messages, self.answers.lists_tools)
            if name:
                raise loss_of_tools(name)
        return ids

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

    def without_special_tokens(self, text: str) -> str:
        return self.text(self.encode(text))

    def read(self, history: Sequence[Message], answer: Sequence[int]) -> tuple[str, str]:
        """A generated answer's reasoning, and the rest of its text with the marks of any calls."""
        has_ended = bool(answer) and answer[-1] in self.stop_ids
        if has_ended:
            answer = answer[:-1]
        found = read_answer(self.answers, history, str(self._tokenizer.decode(answer)), has_ended)
        return self.without_special_tokens(found.reasoning), found.rest

    def calls(self, answer: Sequence[int]) -> tuple[str, list[Call]]:
        """The text before an answer's tool calls, and those."""
        kept = [token for token in answer if token not in self.stop_ids]
        return find_calls(str(self._tokenizer.decode(kept)))

    def reply(self, history: Sequence[Message], answer: Sequence[int]) -> Message:
        """A generated answer as the message that a server with a reasoning parser returns."""
        reasoning, rest = self.read(history, answer)
        return message_of(reasoning, self.without_special_tokens(rest))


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
