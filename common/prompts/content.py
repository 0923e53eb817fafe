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
MEDIA_COLUMNS = frozenset((*KINDS, *(f"{kind}s" for kind in KINDS)))
MAX_MEDIA = 256
_PART_KINDS = {name: k for k in KINDS for name in (k, f"{k}_url", f"input_{k}")}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_MARKER = re.compile(f"<({'|'.join(KINDS)})>")


def as_list(value: object) -> list[Any]:
    """A list as it is, and anything else as a list of one."""
    if isinstance(value, list):
        return value
    return [value]


def text_of(value: object, what: str) -> str:
    """`value` as valid text, with text parts joined by line breaks. `what` names it in errors."""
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
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS:
        return part.get("text")
    kind: object = type(part).__name__
    if isinstance(part, dict):
        kind = part.get("type")
    if str(kind) in _PART_KINDS:
        raise BrokenRowError(f"only a user's or a system turn may hold {kind}")
    raise BrokenRowError(f"a part must be text, an image, video or audio, not {str(kind)[:40]}")


def split_reasoning(fields: Mapping[str, object], content: object) -> tuple[str, object]:
    """An answer's reasoning, from its fields or else its content parts, and its other content."""
    thoughts = [fields[name] for name in _REASONING_FIELDS if name in fields]
    if isinstance(content, list):
        parts = [p for p in content if isinstance(p, dict) and p.get("type") in _REASONING_PARTS]
        content = [part for part in content if part not in parts]
        keys = ("thinking", "reasoning", "text", "content")
        texts = [next((part[key] for key in keys if part.get(key)), "") for part in parts]
        thoughts.append("\n".join(text_of(text, "the reasoning") for text in texts if text))
    # Some sets keep a switch or a setting under these names.
    written = (thought for thought in thoughts if thought and isinstance(thought, str | list))
    return text_of(next(written, ""), "the reasoning"), content


def data_uri(kind: str, data: bytes | str, form: object = None) -> str:
    """A data URI of bytes or of base64. Decoders go by the content, so its type may be vague."""
    if isinstance(data, bytes):
        data = base64.b64encode(data).decode()
    if not (isinstance(form, str) and form.isascii() and form.isalnum()):
        form = "octet-stream"
    return f"data:{kind}/{form};base64,{data}"


def _source(kind: str, value: object) -> str:
    """The path, data URI or URL in one of OpenAI's forms, or in a `datasets` cell of media."""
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
    contents = (m["content"] for m in messages if not isinstance(m["content"], str))
    return [part for content in contents for part in content if part["type"] != "text"]


def kinds_in(messages: Iterable[Message]) -> list[str]:
    return sorted(set(map(kind_of, media_in(messages))))


def plain_text(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


class Attached:
    """The media in a row's own columns, such as `images`, for the parts that name no source."""

    def __init__(self, fields: Mapping[str, object]) -> None:
        self._left: dict[str, deque[object]] = {}
        if MEDIA_COLUMNS.isdisjoint(fields):
            return
        for kind in KINDS:
            value = fields.get(f"{kind}s", fields.get(kind, []))
            listed = as_list(value)
            self._left[kind] = deque(v for v in listed if isinstance(v, str | bytes | dict) and v)

    @property
    def has_media(self) -> bool:
        """Whether any is left."""
        return any(self._left.values())

    def _take(self, kind: str) -> object:
        if self._left.get(kind):
            return self._left[kind].popleft()
        return None

    def _marked(self, text: str) -> Iterator[Part]:
        """Split text at markers such as LLaVA's `<image>`. With no media left, one stays text."""
        start = 0
        for marker in _MARKER.finditer(text):
            value = self._take(marker[1])
            if value:
                yield {"type": "text", "text": text[start : marker.start()]}
                yield media_part(marker[1], _source(marker[1], value))
                start = marker.end()
        yield {"type": "text", "text": text[start:]}

    def _parts(self, part: object, what: str) -> Iterable[Part]:
        if not isinstance(part, dict) or str(part.get("type")) not in _PART_KINDS:
            return self._marked(text_of(_part_text(part), what))
        kind = _PART_KINDS[part["type"]]
        keys = (part["type"], f"{kind}_url", kind, "url", "path", "source")
        value = next((part[key] for key in keys if part.get(key)), None) or self._take(kind)
        media = media_part(kind, _source(kind, value))
        if isinstance(part.get("origin"), str):
            media["origin"] = part["origin"]
        return [media]

    def content(self, value: object, what: str) -> str | list[Part]:
        """A message's content: text, or parts if it holds media."""
        if isinstance(value, str) and not self._left:
            return text_of(value, what)
        listed: list[object] = [{"text": value}]
        if isinstance(value, list):
            listed = value
        parts = [each for part in listed for each in self._parts(part, what)]
        if all(part["type"] == "text" for part in parts):
            return text_of(value, what)
        return [part for part in parts if part.get("text") != ""]

    def rest(self) -> list[Part]:
        """The media that no message has taken."""
        return [media_part(k, _source(k, v)) for k, left in self._left.items() for v in left]
