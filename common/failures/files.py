"""A log's bytes, however it was saved."""

import codecs
import gzip
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain

_CHUNK_BYTES = 2**20


def chunks_of(file: BufferedReader) -> Iterator[bytes]:
    """Unpacked if it is gzip, and as UTF-8 if it is UTF-16, as PowerShell writes it."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    first = stream.read(_CHUNK_BYTES)
    chunks = chain([first], iter(lambda: stream.read(_CHUNK_BYTES), b""))
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (text.encode() for text in codecs.iterdecode(chunks, "utf-16", "replace"))
    return chunks
