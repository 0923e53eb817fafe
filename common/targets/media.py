"""A prompt that holds media, in each form in which an engine may want it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..data.content import Message, media_in
from ..data.media import inlined, with_media
from ..errors import BrokenRowError

if TYPE_CHECKING:
    from .chat import Chat
    from .processor import Processed


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(frozen=True)
class Media:
    """`messages` end where an answer begins. Pixels are large, so it holds none."""

    messages: Sequence[Message]
    chat: "Chat"

    def processed(self) -> "Processed":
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
