"""Find the files behind a row's media, within the limits that the recipe sets."""

import base64
import binascii
import http.client
import os
import re
import stat
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from ..errors import BrokenRowError
from .content import MAX_MEDIA, Message, Part, data_uri, kind_of, media_in, media_part, source_of

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.I)
_URL = re.compile(r"(\w+)://")
_SILENT_SECONDS, _FETCH_SECONDS = 30, 300


def label(part: Part) -> str:
    """How a message to the user names a media part."""
    source = source_of(part)
    if source.startswith("data:"):
        source = "in a data URI"
    name = part.get("origin") or source
    return f"the {kind_of(part)} {name[:200]}"


def read_media(part: Part) -> bytes:
    """The bytes of a media part that was located and fetched."""
    source = source_of(part)
    try:
        start = _DATA_URI.match(source)
        if start:
            return base64.b64decode("".join(source[start.end() :].split()), validate=True)
        with open(source, "rb") as stream:
            return stream.read()
    except OSError as error:
        raise BrokenRowError(f"cannot read {label(part)}: {error.strerror}") from None
    except (binascii.Error, ValueError):
        raise BrokenRowError(f"cannot read {label(part)}: it is not valid base64") from None


def with_media(messages: Sequence[Message], change: Callable[[Part], Part]) -> list[Message]:
    """A copy of `messages`, with `change` applied to each media part."""

    def changed(part: Part) -> Part:
        if "text" in part:
            return part
        return change(part)

    copies = []
    for message in messages:
        if isinstance(message["content"], str):
            copies.append(message)
        else:
            copies.append(message | {"content": [changed(part) for part in message["content"]]})
    return copies


def inlined(part: Part) -> Part:
    """The part with its bytes in a data URI, for a server, which may not see our files."""
    source, kind = source_of(part), kind_of(part)
    if not source.startswith("data:"):
        source = data_uri(kind, read_media(part))
    return media_part(kind, source)


@dataclass(frozen=True)
class MediaAccess:
    """Which media a step may read, and where it finds them."""

    root: str | None = None
    """Where relative paths start, in place of their data file's folder."""
    may_fetch: bool = False
    max_mb: float = 64

    def _check_size(self, part: Part, size: int) -> None:
        if size > self.max_mb * 2**20:
            raise BrokenRowError(f"{label(part)} is larger than --max-media-mb, {self.max_mb:g}")

    def _path(self, part: Part, folder: str | None) -> str:
        path = source_of(part)
        if path.startswith("file://"):
            path = unquote(urlsplit(path).path)
        start = self.root or folder
        if start is None:
            raise BrokenRowError(f"{label(part)} is a path, which needs --media-root")
        found = os.path.abspath(os.path.join(start, path))
        # Rows from the Hub are a stranger's, and must not name any file that we can read.
        if folder is None and not found.startswith(os.path.join(os.path.abspath(start), "")):
            raise BrokenRowError(f"{label(part)} lies outside --media-root")
        return found

    def _locate(self, part: Part, folder: str | None) -> Part:
        source = source_of(part)
        if source.startswith("data:"):
            start = _DATA_URI.match(source)
            if not start:
                raise BrokenRowError(f"{label(part)} is not in base64")
            self._check_size(part, (len(source) - start.end()) * 3 // 4)
            return part
        url = _URL.match(source)
        if url and url[1] != "file":
            if url[1].lower() not in ("http", "https"):
                raise BrokenRowError(f"{label(part)} is no http or https URL")
            if not self.may_fetch:
                raise BrokenRowError(f"{label(part)} is a URL, which needs --fetch-media")
            return part
        try:
            part = media_part(kind_of(part), self._path(part, folder))
            found = os.stat(source_of(part))
        except OSError as error:
            raise BrokenRowError(f"cannot read {label(part)}: {error.strerror}") from None
        except ValueError as error:
            raise BrokenRowError(f"cannot read {label(part)}: {error}") from None
        if not stat.S_ISREG(found.st_mode):
            raise BrokenRowError(f"{label(part)} is not a file")
        self._check_size(part, found.st_size)
        return part

    def located(self, messages: list[Message], folder: str | None) -> list[Message]:
        """Check the media, and make their paths absolute. `folder` is None for the Hub's rows."""
        if len(media_in(messages)) > MAX_MEDIA:
            raise BrokenRowError(f"it has more than {MAX_MEDIA} images, videos and sounds")
        return with_media(messages, lambda part: self._locate(part, folder))

    def _fetch(self, part: Part) -> Part:
        url = source_of(part)
        if not _URL.match(url):
            return part
        data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
        try:
            with urllib.request.urlopen(url, timeout=_SILENT_SECONDS) as response:
                for chunk in iter(lambda: response.read1(2**20), b""):
                    data += chunk
                    self._check_size(part, len(data))
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it takes more than {_FETCH_SECONDS} s")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BrokenRowError(f"cannot fetch {label(part)}: {error}") from None
        return media_part(kind_of(part), data_uri(kind_of(part), bytes(data))) | {"origin": url}

    def fetched(self, messages: list[Message]) -> list[Message]:
        """Replace each URL by its bytes, so that later steps see the same and need no network."""
        return with_media(messages, self._fetch)
