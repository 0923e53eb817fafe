"""Checksums of stored files, and seals of the small JSON files that hold them.

They find what a disk or a network has damaged. They are no defence against a person.

The launcher also pipes this file to the Python of a login node. So it imports only the standard
library, and keeps to what Python 3.8 has.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

SEAL = "crc32"
_BLOCK_BYTES, _READ_BYTES = 2**26, 2**20
_MOST_THREADS = 8
_LARGEST_HEADER = 2**27


def _block_crc(path: Path, start: int) -> bytes:
    crc = 0
    with path.open("rb") as stream:
        stream.seek(start)
        for _ in range(_BLOCK_BYTES // _READ_BYTES):
            crc = zlib.crc32(stream.read(_READ_BYTES), crc)
    return crc.to_bytes(4, "big")


def checksum_of(path: Path) -> str:
    """`SIZE:CRC`, where CRC is the CRC-32 of the CRC-32s of the file's blocks of 64 MiB.

    With blocks, several cores can share one large file.
    """
    size = path.stat().st_size
    with ThreadPoolExecutor(_MOST_THREADS) as threads:
        crcs = threads.map(partial(_block_crc, path), range(0, size, _BLOCK_BYTES))
        return f"{size}:{zlib.crc32(b''.join(crcs)):08x}"


def checksums_in(folder: Path) -> dict[str, str]:
    """The checksum of every file below `folder`, by its name there."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): checksum_of(file) for file in files}


def size_fault(size: int, checksum: str | None) -> str:
    """What is wrong with a file of this size, if its checksum tells."""
    written = (checksum or "").partition(":")[0]
    if written and written != str(size):
        return f"has {size:,} bytes, and was written with {int(written):,}"
    return ""


def _parse(path: Path) -> None:
    """Raise if a file is not of its format. Without a checksum, no more can be known."""
    with path.open("rb") as stream:
        if path.suffix == ".json":
            json.load(stream)
        elif path.suffix == ".jsonl":
            for line in stream:
                json.loads(line)
        elif path.suffix == ".safetensors":
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(length, _LARGEST_HEADER)))
            header.pop("__metadata__", None)
            end = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
            if 8 + length + end != os.fstat(stream.fileno()).st_size:
                raise ValueError("its size is not the one in its header")


def fault_of(path: Path, checksum: str | None) -> str:
    """What is wrong with a file, in words that follow its name. Empty if nothing is."""
    try:
        fault = size_fault(path.stat().st_size, checksum)
        if fault:
            return fault
        if not checksum or checksum.endswith(":"):
            _parse(path)
        elif checksum_of(path) != checksum:
            return "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except (ValueError, LookupError, TypeError, AttributeError):
        return "cannot be parsed"
    return ""


def _seal_of(fields: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(fields).encode()):08x}"


def sealed(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a JSON object, with a checksum of all of them as the last."""
    return {**fields, SEAL: _seal_of(fields)}


def unsealed(stored: Any) -> dict[str, Any]:
    """The fields without their seal. It raises a ValueError if they do not match it."""
    if not isinstance(stored, dict):
        raise ValueError("it holds no JSON object")
    fields = {name: value for name, value in stored.items() if name != SEAL}
    if SEAL in stored and stored[SEAL] != _seal_of(fields):
        raise ValueError("it does not match its checksum")
    return fields


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    print(json.dumps({name: fault_of(Path(name), asked[name]) for name in asked}))
