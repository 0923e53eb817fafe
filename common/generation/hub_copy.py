"""A run's copy of the rows that it reads from the Hub, so that the Hub is asked only once.

The elements of an array all read the same prompts, each of them twice. The first element that
needs rows which the copy lacks takes a lock and streams them into it. The others follow behind
it, and never ask the Hub. The copy grows only as far as somebody reads, so a recipe that takes
50,000 rows of a huge data set downloads little more than those.

    commit                  the commit of the data set that the run keeps to
    rows-000000000.jsonl    a chunk of rows, named after the number of its first row
    end-000050000           says that the source has no row with this number
    failure.json            the last failure, for the elements that were waiting behind it

Chunks appear by rename, and every writer would write the same rows. So the lock only saves
requests: the copy is right on a file system whose locks do not reach other nodes, too.
"""

import base64
import errno
import fcntl
import itertools
import json
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..errors import StepError, TransientError
from ..formats.atomic import publishing, write_json, write_once
from ..options.declaration import SCRATCH_VARIABLE
from ..prompts.hub import hub_rows
from ..prompts.rows import Row
from ..prompts.sources import STAGING_VARIABLE, is_hub_name, source_rows, staged_name

FOLDER = "hub-rows"
_FEWEST_CHUNK_ROWS = 256
_MOST_CHUNK_BYTES = 2**26
_POLL_SECONDS = 1.0
_BYTES_KEY, _SCALAR_KEY = "draftline/base64", "draftline/scalar"


@dataclass(frozen=True)
class Scalar:
    """A date, a time or a decimal from a table. It prints as it did, and is still no text."""

    text: str

    def __str__(self) -> str:
        return self.text


def _encode(value: object) -> object:
    """The JSON form of a cell that has none of its own."""
    if isinstance(value, bytes):
        return {_BYTES_KEY: base64.b64encode(value).decode()}
    return {_SCALAR_KEY: str(value)}


def _decode(mapping: dict[str, Any]) -> object:
    if mapping.keys() == {_BYTES_KEY}:
        return base64.b64decode(mapping[_BYTES_KEY])
    if mapping.keys() == {_SCALAR_KEY}:
        return Scalar(mapping[_SCALAR_KEY])
    return mapping


def _line_of(row: Row) -> str:
    return json.dumps([row.place, row.value, row.problem], default=_encode) + "\n"


def _row_of(line: str) -> Row:
    return Row(*json.loads(line, object_hook=_decode))


def _try_lock(file: IO[str]) -> bool:
    """Take the lock, unless another process has it. It is freed when its holder ends or dies."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that the file system has no locks.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


class HubCopy:
    """The copy of one split of one source, in a run's `scratch` folder."""

    def __init__(self, scratch: Path, name: str, split: str | None) -> None:
        self._name, self._split = name, split
        self._folder = scratch / staged_name(FOLDER, f"{name} {split or ''}")
        self._failure_file = self._folder / "failure.json"

    def _chunk(self, first: int) -> Path:
        return self._folder / f"rows-{first:09}.jsonl"

    def _end(self, count: int) -> Path:
        return self._folder / f"end-{count:09}"

    def _has_reached(self, position: int) -> bool:
        return self._chunk(position).exists() or self._end(position).exists()

    def _pin(self, newest: str) -> str:
        write_once(self._folder / "commit", newest + "\n")
        commit = (self._folder / "commit").read_text().strip()
        print(f"{self._name}: reading commit {commit} from the Hub, once for the whole run")
        return commit

    def _last_failure(self) -> dict[str, Any] | None:
        if not self._failure_file.exists():
            return None
        return dict(json.loads(self._failure_file.read_bytes()))

    def _wait_for_turn(self, position: int, lock: IO[str]) -> bool:
        """Wait until the copy reaches `position`, or until it is our turn to extend it (True).

        If the element that we wait for fails, we fail with it. Otherwise each of a thousand
        elements would try in its turn, while the rest hold their GPUs.
        """
        earlier_failure = self._last_failure()
        while not self._has_reached(position):
            has_lock = _try_lock(lock)
            if self._has_reached(position):
                break
            failure = self._last_failure()
            if failure and failure != earlier_failure and failure["position"] == position:
                if failure["is_transient"]:
                    raise TransientError(failure["code"], failure["message"])
                raise StepError(failure["code"], failure["message"])
            if has_lock:
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _note_failure(self, position: int, error: StepError) -> None:
        failure = {
            "id": uuid.uuid4().hex,
            "position": position,
            "is_transient": isinstance(error, TransientError),
            "code": error.code,
            "message": str(error),
        }
        write_json(self._failure_file, failure)

    def _fetch(self, position: int) -> Iterator[Row]:
        """Stream the source from row `position` on, and publish each chunk before it is given.

        A failure ends its chunk early, and is raised after that chunk. So a reader that needs
        only the rows before it never meets it.
        """
        rows = itertools.islice(hub_rows(self._name, self._split, self._pin), position, None)
        while True:
            # Chunks grow with the copy, which keeps their number small.
            most_rows = max(_FEWEST_CHUNK_ROWS, position // 8)
            lines: list[str] = []
            size, has_ended, failure = 0, False, None
            try:
                while len(lines) < most_rows and size < _MOST_CHUNK_BYTES:
                    lines.append(_line_of(next(rows)))
                    size += len(lines[-1])
            except StopIteration:
                has_ended = True
            except StepError as error:
                failure = error
            if lines:
                with publishing(self._chunk(position)) as temporary:
                    temporary.write_text("".join(lines))
            position += len(lines)
            if has_ended:
                self._end(position).touch()
            yield from map(_row_of, lines)
            if failure:
                self._note_failure(position, failure)
                raise failure
            if has_ended:
                return

    def rows(self) -> Iterator[Row]:
        self._folder.mkdir(parents=True, exist_ok=True)
        position = 0
        while not self._end(position).exists():
            if self._chunk(position).exists():
                with self._chunk(position).open() as chunk:
                    for line in chunk:
                        yield _row_of(line)
                        position += 1
                continue
            with (self._folder / "lock").open("a") as lock:
                if self._wait_for_turn(position, lock):
                    yield from self._fetch(position)
                    return


def rows_for_run(name: str, split: str | None) -> Iterator[Row]:
    """The rows of any source. Within a run, those of the Hub come through the run's copy."""
    scratch = os.environ.get(SCRATCH_VARIABLE)
    if scratch and is_hub_name(name) and not os.environ.get(STAGING_VARIABLE):
        return HubCopy(Path(scratch), name, split).rows()
    return source_rows(name, split)
