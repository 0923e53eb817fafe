"""Open text files as people save them: any Unicode encoding, any line ending."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import TextIO

# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODABLE = re.compile("[\ud800-\udfff]")


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("draftline-mark", _mark_undecodable)


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) == 4 and head[0::2].count(0) + head[1::2].count(0) == 2:
        if head[1::2] == b"\0\0":
            return "utf-16-le"
        if head[0::2] == b"\0\0":
            return "utf-16-be"
    return "utf-8-sig"


def open_text(path: Path) -> TextIO:
    """Lines end in LF. Bytes that do not decode are kept as marks: see `undecodable_at`."""
    raw = gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")
    return io.TextIOWrapper(raw, _encoding(raw.peek(4)[:4]), errors="draftline-mark")


def undecodable_at(text: str) -> int | None:
    """Where `text` holds something that is no Unicode character, if anywhere."""
    match = _UNDECODABLE.search(text)
    return match.start() if match else None
