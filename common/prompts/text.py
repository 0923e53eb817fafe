"""Open text files as people save them: compressed or not, in any Unicode encoding."""

import importlib
import io
import json
import re
from pathlib import Path
from typing import Any, TextIO

from ..errors import StepError

# By ending: the module that unpacks it. Python has Zstandard only from 3.14 on.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "pyarrow", ".zstd": "pyarrow"}
_UNDECODABLE = re.compile("[\ud800-\udfff]")


def import_for(path: Path, module: str) -> Any:
    """Import what reads `path`. An engine's image may lack pyarrow, and a Python may lack lzma."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise StepError("missing-package", f"reading {path} needs the package {module}") from None


def _open_bytes(path: Path) -> Any:
    module = COMPRESSIONS.get(path.suffix.lower())
    if module is None:
        return io.FileIO(path)
    if module == "pyarrow":
        return import_for(path, module).input_stream(str(path), compression="zstd")
    return import_for(path, module).open(path)


class ReadLimitError(Exception):
    """A reader wanted more of a file than it was allowed."""


class _Content(io.RawIOBase):
    """The bytes of a file after decompression, of which only `most_bytes` may be read."""

    def __init__(self, stream: Any, most_bytes: int | None) -> None:
        self._stream, self._left = stream, most_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except OSError:
            raise
        # The decompressors' errors have no common base.
        except Exception as error:
            raise OSError(str(error)) from None
        if self._left is not None:
            self._left -= count
            if self._left < 0:
                raise ReadLimitError
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


def open_text(path: Path, most_bytes: int | None = None) -> TextIO:
    """Open a file, or the content of a compressed one, with lines that end in LF.

    Bytes that are not UTF-8 are kept as surrogates, so that `undecodable_at` can name their place.
    """
    raw = io.BufferedReader(_Content(_open_bytes(path), most_bytes))
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")


def undecodable_at(text: str) -> int | None:
    """Where `text` holds something that is no Unicode character, if anywhere."""
    if text.isascii():
        return None
    match = _UNDECODABLE.search(text)
    if match:
        return match.start()
    return None
