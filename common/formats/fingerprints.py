"""Cheap fingerprints of a task's inputs: checkpoints, files of prompts, and our own folders.

A fingerprint reads a bounded sample of the bytes, so it is as quick for a terabyte as for a
gigabyte. It never depends on a path or a time, so a copy has the same one.

The launcher also pipes this file to the Python of a login node. So it imports only the standard
library, and keeps to what Python 3.8 has.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

ADAPTER_CONFIG = "adapter_config.json"

_FILE_END_BYTES = 2**24
_FOLDER_BYTES, _LEAST_END_BYTES = 2**26, 2**14
_MOST_TENSORS, _TENSOR_SAMPLE_BYTES = 1024, 4096
_LARGEST_HEADER = 2**27
_TOKENIZER_FILES = ("tokenizer*", "*chat_template*", "generation_config.json", "*processor*.json")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_fingerprint(file: Path, end_bytes: int = _FILE_END_BYTES) -> str:
    """The fingerprint of a file's size, and of `end_bytes` at each of its two ends."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        digest = hashlib.sha256(stream.read(end_bytes))
        stream.seek(max(size - end_bytes, end_bytes))
        digest.update(stream.read() + str(size).encode())
    return digest.hexdigest()[:16]


def _files_fingerprint(folder: Path, files: list[Path]) -> str:
    end_bytes = max(_FOLDER_BYTES // (2 * len(files) or 1), _LEAST_END_BYTES)
    return _digest({str(f.relative_to(folder)): file_fingerprint(f, end_bytes) for f in files})


def safetensors_header(file: Path) -> tuple[dict[str, Any], int]:
    """What a safetensors file says of each tensor, and the byte from which their offsets count."""
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        if header_size > _LARGEST_HEADER:
            raise ValueError(f"{file} is no safetensors file")
        header = json.loads(stream.read(header_size))
    header.pop("__metadata__", None)
    return header, 8 + header_size


def _tensor_places(file: Path) -> dict[str, tuple[Path, int, int]]:
    """By name: the file of each tensor of a safetensors file, and where its bytes start and end."""
    header, data = safetensors_header(file)
    places = {}
    for name, tensor in header.items():
        start, end = tensor["data_offsets"]
        places[name] = (file, data + start, data + end)
    return places


def _tensors_fingerprint(files: list[Path]) -> str:
    """Tuning may change only a few kinds of tensor, so this reads the middle of each one.

    Of more than `_MOST_TENSORS`, the hashes of their names choose which are read.
    """
    places = {}
    for file in files:
        places.update(_tensor_places(file))
    samples = {}
    for name in sorted(places, key=_digest)[:_MOST_TENSORS]:
        file, start, end = places[name]
        count = min(end - start, _TENSOR_SAMPLE_BYTES)
        with file.open("rb", buffering=0) as stream:
            stream.seek((start + end - count) // 2)
            samples[name] = hashlib.sha256(stream.read(count)).hexdigest()
    return _digest([samples, {name: end - start for name, (_, start, end) in places.items()}])


def checkpoint_fingerprint(folder: Path, config_name: str = "config.json") -> str | None:
    """The fingerprint of a model's or an adapter's weights and config, however it is sharded.

    It is None if the folder has no weights, or cannot be read. Whatever loads it will say why.
    """
    with suppress(OSError, ValueError):
        config = json.loads((folder / config_name).read_bytes())
        files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin"))
        if not files:
            return None
        try:
            weights = _tensors_fingerprint(files)
        except (ValueError, KeyError, TypeError, AttributeError):
            # They are pickles, or damaged.
            weights = _files_fingerprint(folder, files)
        return "weights:" + _digest([config, weights])
    return None


def _data_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Links are followed, as the reader of prompts follows them, and never in a circle."""
    files, seen = [], set(folder.resolve().parents)
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in names:
            if name.lower().endswith(suffixes) and not name.startswith("."):
                files.append(Path(parent, name))
    return list(filter(Path.is_file, files))


def _folder_fingerprint(folder: Path, data_suffixes: list[str]) -> str | None:
    manifest = folder / "manifest.json"
    if manifest.is_file() and b'"draftline/' in manifest.read_bytes()[:100]:
        return f"{file_fingerprint(manifest)}+{len(list(folder.glob('part-*')))}"
    if (folder / "config.json").is_file():
        weights = checkpoint_fingerprint(folder)
        if weights:
            files = [file for name in _TOKENIZER_FILES for file in folder.glob(name)]
            return _digest([weights, _files_fingerprint(folder, list(filter(Path.is_file, files)))])
        return None
    if (folder / ADAPTER_CONFIG).is_file():
        return checkpoint_fingerprint(folder, ADAPTER_CONFIG)
    return _files_fingerprint(folder, _data_files(folder, tuple(data_suffixes)))


def input_fingerprints(paths: list[str], data_suffixes: list[str]) -> dict[str, str]:
    """By path: the fingerprints of those inputs that exist and can be read.

    A checkpoint counts with its tokenizer and its chat template. A folder of ours counts by its
    manifest, followed by `+` and the number of its parts. Any other folder counts by its files
    that end in one of the `data_suffixes`.
    """
    found = {}
    for path in map(Path, paths):
        fingerprint = None
        try:
            if path.is_dir():
                fingerprint = _folder_fingerprint(path, data_suffixes)
            elif path.is_file():
                fingerprint = file_fingerprint(path)
        except OSError:
            continue
        if fingerprint:
            found[str(path)] = fingerprint
    return found


if __name__ == "__main__":
    print(json.dumps(input_fingerprints(*json.loads(sys.argv[1]))))
