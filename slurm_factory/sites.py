"""A site holds run folders and runs commands: this machine, or one behind ssh."""

import fnmatch
import os
import stat
import subprocess
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from .errors import NoAnswerError, SiteError

COMMAND_SECONDS = 300


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    errors: str

    @classmethod
    def of(cls, status: int, output: bytes, errors: bytes) -> "Result":
        return cls(status, output.decode(errors="replace"), errors.decode(errors="replace").strip())


class Site(Hashable, Protocol):
    """Names and patterns are relative to `folder`, or absolute. `*` is the only wildcard."""

    def run(
        self, command: Sequence[str], text: str = "", secrets: Mapping[str, str] | None = None
    ) -> Result:
        """`text` is the command's input, and `secrets` join its environment."""

    def absolute(self, path: str) -> str: ...

    def sizes(self, folder: str, patterns: Iterable[str]) -> dict[str, int]:
        """The files that match."""

    def read(self, folder: str, patterns: Iterable[str]) -> dict[str, bytes]: ...

    def read_range(self, path: str, start: int, count: int) -> bytes: ...

    def write(self, folder: str, files: Mapping[str, bytes], folders: Iterable[str] = ()) -> None:
        """Each file appears whole. One that starts with `#!` is executable."""

    def move(self, source: str, target: str) -> None: ...

    def merge(self, source: str, target: str) -> None:
        """Move each file below `source` to the same place below `target`, and remove `source`."""

    def walk(self, folders: Iterable[str], depth: int) -> dict[str, int]:
        """The sizes of the files up to `depth` levels below the folders, by their paths."""

    def real(self, paths: Sequence[str]) -> list[str]:
        """The paths without their symbolic links. They need not exist."""


def run_process(
    command: Sequence[str], given: bytes, environment: Mapping[str, str] | None = None
) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(
            command,
            input=given,
            capture_output=True,
            env=os.environ | dict(environment or {}),
            timeout=COMMAND_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        raise SiteError(f"{command[0]} is not installed here, or not on PATH") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"{command[0]} gave no answer in {COMMAND_SECONDS} seconds") from None


def _matches(folder: str, pattern: str) -> Iterable[str]:
    """Only the last piece of a pattern may hold a wildcard."""
    parent, name = os.path.split(pattern)
    if "*" not in name:
        return [pattern]
    try:
        names = fnmatch.filter(os.listdir(os.path.join(folder, parent)), name.replace("[", "[[]"))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return [os.path.join(parent, each) for each in names]


@dataclass(frozen=True)
class LocalSite:
    def run(
        self, command: Sequence[str], text: str = "", secrets: Mapping[str, str] | None = None
    ) -> Result:
        done = run_process(command, os.fsencode(text), secrets)
        return Result.of(done.returncode, done.stdout, done.stderr)

    def absolute(self, path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def sizes(self, folder: str, patterns: Iterable[str]) -> dict[str, int]:
        found = {}
        for name in (name for pattern in patterns for name in _matches(folder, pattern)):
            try:
                found[name] = os.stat(os.path.join(folder, name)).st_size
            except (FileNotFoundError, NotADirectoryError):
                continue
        return found

    def read(self, folder: str, patterns: Iterable[str]) -> dict[str, bytes]:
        found = {}
        for name in (name for pattern in patterns for name in _matches(folder, pattern)):
            try:
                with open(os.path.join(folder, name), "rb", buffering=0) as stream:
                    found[name] = stream.read()
            except (FileNotFoundError, NotADirectoryError):
                continue
        return found

    def read_range(self, path: str, start: int, count: int) -> bytes:
        with open(path, "rb") as stream:
            stream.seek(start)
            return stream.read(count)

    def write(self, folder: str, files: Mapping[str, bytes], folders: Iterable[str] = ()) -> None:
        for name in folders:
            Path(folder, name).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            # A name that cannot be guessed, since others may be able to put a link there.
            temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
            try:
                temporary.touch(0o777 if content.startswith(b"#!") else 0o666, exist_ok=False)
                temporary.write_bytes(content)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)

    def move(self, source: str, target: str) -> None:
        os.rename(source, target)

    def merge(self, source: str, target: str) -> None:
        for parent, _, names in os.walk(source, topdown=False):
            there = Path(target, os.path.relpath(parent, source))
            there.mkdir(parents=True, exist_ok=True)
            for name in names:
                Path(parent, name).replace(there / name)
            os.rmdir(parent)

    def walk(self, folders: Iterable[str], depth: int) -> dict[str, int]:
        found: dict[str, int] = {}
        for folder in folders:
            for name in _matches(folder, "*"):
                path = f"{folder}/{name}"
                # A running job may remove it, and a link may lead nowhere.
                with suppress(OSError):
                    facts = os.stat(path)
                    if not stat.S_ISDIR(facts.st_mode):
                        found[path] = facts.st_size
                    elif depth > 1:
                        found |= self.walk([path], depth - 1)
        return found

    def real(self, paths: Sequence[str]) -> list[str]:
        return list(map(os.path.realpath, paths))
