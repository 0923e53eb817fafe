"""Open text files as people save them: in any Unicode encoding, with any line ending."""

import gzip
import io
import json
import re
from pathlib import Path
from typing import TextIO

_UNDECODABLE = re.compile("[\ud800-\udfff]")


def open_text(path: Path) -> TextIO:
    """Open a file, or the content of a `.gz` file, with lines that end in LF.

    Bytes that are not UTF-8 are kept as surrogates, so that `undecodable_at` can name their place.
    """
    raw: gzip.GzipFile | io.BufferedReader
    if path.suffix.lower() == ".gz":
        raw = gzip.GzipFile(path)
    else:
        raw = path.open("rb")
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")


def undecodable_at(text: str) -> int | None:
    """Where `text` holds something that is no Unicode character, if anywhere."""
    match = _UNDECODABLE.search(text)
    if match:
        return match.start()
    return None
