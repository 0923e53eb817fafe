"""A message's content: plain text, or where it holds media, OpenAI's content parts.

Every spelling of a media part becomes `{"type": "image_url", "image_url": {"url": SOURCE}}`, or the
same for video and audio. A source is a path, a data URI or a URL. What was fetched from a URL
keeps that as its `origin`.
"""

import base64
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import BrokenRowError
from .text import undecodable_at

Message = dict[str, Any]
Part = dict[str, Any]

KINDS = ("image", "video", "audio")
MAX_MEDIA = 256
_PART_KINDS = {name: k for k in KINDS for name in (k, f"{k}_url", f"input_{k}")}
_MARKER = re.compile(f"<({'|'.join(KINDS)})>")


def text_of(value: object, what: str) -> str:
    if isinstance(value, list):
        return "\n".join(text_of(_part_text(part), what) for part in value)
    if not isinstance(value, str):
        raise BrokenRowError(f"{what} must be text, not {type(value).__name__}")
    at = undecodable_at(value)
    if at is not None:
        before = value[max(0, at - 20) : at]
        raise BrokenRowError(f"{what} is not valid Unicode after {before!r}; save it as UTF-8")
    return value


def _part_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text"):
        return part.get("text")
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if str(kind) in _PART_KINDS:
        raise BrokenRowError(f"only a user's or a system turn may hold {kind}")
    raise BrokenRowError(f"a part must be text, an image, video or audio, not {str(kind)[:40]}")


def data_uri(kind: str, data: bytes | str, form: object = None) -> str:
    """Readers go by the content, so the type need not be exact."""
    encoded = data if isinstance(data, str) else base64.b64encode(data).decode()
    known = isinstance(form, str) and form.isascii() and form.isalnum()
    return f"data:{kind}/{form if known else 'octet-stream'};base64,{encoded}"


def _source(kind: str, value: object) -> str:
    """Beside OpenAI's forms, `datasets` stores a file as its bytes or its path."""
    if isinstance(value, dict):
        data = value.get("data") or value.get("bytes")
        if isinstance(data, str | bytes):
            return data_uri(kind, data, value.get("format"))
        value = value.get("url") or value.get("path")
    if isinstance(value, bytes):
        return data_uri(kind, value)
    if not isinstance(value, str) or not value.strip():
        raise BrokenRowError(f"one {kind} has no path, data URI or URL")
    return text_of(value, f"the source of one {kind}").strip()


def media_part(kind: str, source: str) -> Part:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": source}}


def kind_of(part: Part) -> str:
    return str(part["type"]).removesuffix("_url")


def source_of(part: Part) -> str:
    return str(part[part["type"]]["url"])


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content)


def media_in(messages: Iterable[Message]) -> list[Part]:
    return [part for message in messages for part in parts_of(message) if part["type"] != "text"]


def kinds_in(messages: Iterable[Message]) -> list[str]:
    return sorted(set(map(kind_of, media_in(messages))))


def plain_text(message: Message) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if part["type"] == "text")


class Attached:
    """The media in a row's own columns, such as `images`, for the parts that name no source."""

    def __init__(self, fields: Mapping[str, object]) -> None:
        self._left: dict[str, deque[object]] = {}
        for kind in KINDS:
            value = fields.get(f"{kind}s", fields.get(kind, []))
            listed = value if isinstance(value, list) else [value]
            self._left[kind] = deque(v for v in listed if isinstance(v, str | bytes | dict) and v)

    def _take(self, kind: str) -> object:
        return self._left[kind].popleft() if self._left[kind] else None

    def _marked(self, text: str) -> Iterator[Part]:
        """LLaVA's sets write `<image>` where one belongs. With none left, that is only text."""
        start = 0
        for marker in _MARKER.finditer(text):
            value = self._take(marker[1])
            if value:
                yield {"type": "text", "text": text[start : marker.start()]}
                yield media_part(marker[1], _source(marker[1], value))
                start = marker.end()
        yield {"type": "text", "text": text[start:]}

    def _parts(self, part: object, what: str) -> Iterable[Part]:
        if not (isinstance(part, dict) and (kind := _PART_KINDS.get(str(part.get("type"))))):
            return self._marked(text_of(_part_text(part), what))
        keys = (part["type"], f"{kind}_url", kind, "url", "path")
        value = next((part[key] for key in keys if part.get(key)), None) or self._take(kind)
        origin = {"origin": part["origin"]} if isinstance(part.get("origin"), str) else {}
        return [media_part(kind, _source(kind, value)) | origin]

    def content(self, value: object, what: str) -> str | list[Part]:
        listed = value if isinstance(value, list) else [{"text": value}]
        parts = [each for part in listed for each in self._parts(part, what)]
        if all(part["type"] == "text" for part in parts):
            return text_of(value, what)
        return [part for part in parts if part.get("text") != ""]

    def rest(self) -> list[Part]:
        return [media_part(k, _source(k, v)) for k, left in self._left.items() for v in left]
