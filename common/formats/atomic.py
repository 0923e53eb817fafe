"""Files and folders that appear whole or not at all."""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _beside(path: Path) -> Path:
    """A new hidden name in the folder of `path`, from which a rename to it is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Sync to disk, or a node that loses power can leave the new name on an empty file."""
    files = [path]
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file()]
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Give a temporary name to fill, as a file or a folder, and rename it to `path`."""
    temporary = _beside(path)
    try:
        yield temporary
        flush(temporary)
        temporary.replace(path)
    finally:
        _remove(temporary)


def remove_leftovers(path: Path) -> None:
    """Free what killed writers of `path` left. Only for the one process that owns `path`."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        _remove(leftover)


def discard(path: Path) -> None:
    """Delete a folder so that no reader ever meets half of it."""
    _remove(path.replace(_beside(path)))


def write_json(path: Path, value: object) -> None:
    with publishing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_once(path: Path, text: str) -> None:
    """Create `path` unless it exists. Of several racing writers, the first wins."""
    temporary = _beside(path)
    try:
        temporary.write_text(text, encoding="utf-8")
        flush(temporary)
        os.link(temporary, path)
    except FileExistsError:
        pass
    except OSError as error:
        if error.filename2 is None:
            raise
        # The file system has no hard links.
        if not path.exists():
            temporary.replace(path)
    finally:
        _remove(temporary)
