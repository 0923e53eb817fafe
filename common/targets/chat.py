"""A target's chat format: messages to token ids, and back."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from ..data.messages import BrokenRowError, Message
from ..data.text import open_text
from ..errors import StepError
from .config import text_config
from .target import Target

Encoder = Callable[[Sequence[Message], bool, dict[str, Any]], list[int]]


class Chat:
    """With an `encoder_name`, the engine renders chats: set `encoder` once it runs."""

    def __init__(
        self,
        target: Target,
        template_file: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        encoder_name: str | None = None,
    ) -> None:
        self.encoder: Encoder | None = None
        self._encoder_name = None if template_file else encoder_name
        self._target = target
        self._tokenizer = target.tokenizer
        self._arguments = dict(arguments or {})
        self._template = _read_template(template_file) if template_file else None
        if not (self._template or self._encoder_name or self._tokenizer.chat_template):
            raise StepError(
                "no-chat-template",
                f"{target.name} has no chat template; give one with --chat-template FILE",
            )

    @cached_property
    def template_digest(self) -> str:
        return _digest(self._template or self._encoder_name or self._tokenizer.chat_template)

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

    def _render(self, messages: Sequence[Message], open_turn: bool) -> list[int]:
        if self._encoder_name and self.encoder:
            return self.encoder(messages, open_turn, self._arguments)
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=self._template,
                add_generation_prompt=open_turn,
                tokenize=False,
                **self._arguments,
            )
        except TemplateSyntaxError as error:
            raise StepError(
                "no-chat-template", f"line {error.lineno} of the chat template: {error.message}"
            ) from None
        except TemplateError as error:
            raise BrokenRowError(f"the chat template refuses it: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return self._render(messages, open_turn=True)

    def question_opening(self, messages: Sequence[Message]) -> tuple[list[int], frozenset[int]]:
        """The ids up to where a user would go on writing, and the tokens that end their turn."""
        one, other = (self.prompt_ids([*messages, {"role": "user", "content": c}]) for c in "A7")
        closing = one[len(one) - _shared_length(one[::-1], other[::-1]) :]
        marker = [token for token in closing if token in self._tokenizer.added_tokens_decoder][:1]
        return one[: _shared_length(one, other)], self.stop_ids.union(marker)

    def text(self, answer: Sequence[int]) -> str:
        kept = [token for token in answer if token not in self.stop_ids]
        return str(self._tokenizer.decode(kept, skip_special_tokens=True))

    def split_last_answer(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """For an answer written elsewhere: the ids before it, and its own up to its stop token."""
        whole = self._render(messages, open_turn=False)
        start = _shared_length(self.prompt_ids(messages[:-1]), whole)
        # The last token of the history may merge with what follows it.
        if start < len(self._render(messages[:-1], open_turn=False)) - 1:
            raise BrokenRowError("the chat template gives no clear start to the answer")
        stops = (
            at + 1 for at in range(len(whole) - 1, start - 1, -1) if whole[at] in self.stop_ids
        )
        return whole[:start], whole[start : next(stops, len(whole))]


def vocabulary_digest(target: Target) -> str:
    """Equal for checkpoints whose token ids mean the same, such as a quantised variant."""
    return _digest(target.tokenizer.get_vocab())


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _read_template(file: str) -> str:
    try:
        with open_text(Path(file)) as stream:
            return stream.read()
    except OSError as error:
        raise StepError("missing-input", f"cannot read the chat template: {error}") from None
