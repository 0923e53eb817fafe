"""A prompt set: the usable rows of a source, numbered, surveyed and cut into parts."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from ..errors import BrokenRowError, StepError
from .content import Message, kinds_in, media_in, plain_text, source_of
from .media import MediaAccess
from .messages import fields_of, to_messages
from .rows import Row
from .sources import source_rows

_REPORTED_ROWS = 50
_CONCURRENT_FETCHES = 16


@dataclass(frozen=True)
class Prompt:
    """One usable data row as messages. `id` counts the usable rows of the source, from 0."""

    id: int
    place: str
    messages: list[Message]
    category: str = ""
    unwritten: int = 0
    """The user's turns that the target is yet to write, after `messages`."""
    problem: str = ""
    """Why its media could not be fetched."""

    @property
    def key(self) -> int:
        """A hash of the user's turns, which ignores a row's answers, spacing and source."""
        asked = [" ".join(plain_text(m).split()) for m in self.messages if m["role"] == "user"]
        asked += [part.get("origin") or source_of(part) for part in media_in(self.messages)]
        digest = hashlib.sha256(json.dumps(asked).encode()).digest()
        return int.from_bytes(digest[:8]) >> 1


class Rejects:
    """Reports and counts the rows that cannot be used."""

    def __init__(self) -> None:
        self.count = 0
        self.first = ""

    def add(self, place: str, problem: str) -> None:
        self.count += 1
        self.first = self.first or f"{place}: {problem}"
        if self.count <= _REPORTED_ROWS:
            print(f"warning: {place}: {problem}; row skipped")
        elif self.count == _REPORTED_ROWS + 1:
            print("warning: further skipped rows are only counted")

    def enforce(self, usable: int, max_share: float) -> None:
        total = usable + self.count
        allowed = max_share * total
        if max_share:
            # In a handful of rows, one slip is a large share and still only a slip.
            allowed = max(allowed, 1)
        if self.count and (self.count > allowed or not usable):
            raise StepError(
                "bad-data",
                f"{self.count} of {total} rows cannot be used, and --max-broken-share allows "
                f"{max_share:.0%}. The first is {self.first}",
            )


@dataclass(frozen=True)
class Survey:
    """What one pass over a prompt set found: its usable and broken rows, and their hash."""

    rows: int
    broken: int
    digest: str
    media: list[str] = field(default_factory=list)
    """The kinds of media that it holds."""


@dataclass(frozen=True)
class PromptSet:
    """The prompts of a source. It reads them anew each time, so memory does not grow with them."""

    source: str | None
    split: str | None = None
    limit: int | None = None
    require: Callable[[list[Message]], None] = lambda messages: None
    blanks: int = 0
    """Rows that follow the source's, and whose `blank_turns` the target writes."""
    blank_turns: int = 1
    access: MediaAccess = field(default_factory=MediaAccess)
    read_rows: Callable[[str, str | None], Iterator[Row]] = source_rows
    """Gives the rows of a source and a split."""

    def read(self, rejects: Rejects | None = None) -> Iterator[Prompt]:
        first = 0
        for prompt in itertools.islice(self._usable(rejects), self.limit):
            first += 1
            yield prompt
        for number in range(self.blanks):
            place = f"written prompt {number + 1}"
            yield Prompt(first + number, place, [], unwritten=self.blank_turns)

    def _usable(self, rejects: Rejects | None) -> Iterator[Prompt]:
        ids = itertools.count()
        if self.source:
            for row in self.read_rows(self.source, self.split):
                try:
                    if row.problem:
                        raise BrokenRowError(row.problem)
                    messages = to_messages(row.value)
                    self.require(messages)
                    messages = self.access.located(messages, row.folder)
                except BrokenRowError as error:
                    if rejects is not None:
                        rejects.add(row.place, str(error))
                    continue
                category = ""
                if isinstance(row.value, dict):
                    category = str(fields_of(row.value).get("category", ""))
                yield Prompt(next(ids), row.place, messages, category)

    def survey(self, max_broken_share: float) -> Survey:
        """Read everything once, so that bad data fails before a model loads."""
        rejects, digest, rows = Rejects(), hashlib.sha256(), 0
        kinds: set[str] = set()
        for prompt in self.read(rejects):
            kinds.update(kinds_in(prompt.messages))
            digest.update(json.dumps(prompt.messages).encode())
            rows += 1
        usable = rows - self.blanks
        rejects.enforce(usable, max_broken_share)
        if self.source and not usable:
            raise StepError("bad-data", f"{self.source} holds no rows")
        if self.source:
            print(f"{self.source}: {usable} usable rows, {rejects.count} skipped")
        return Survey(rows, rejects.count, digest.hexdigest()[:16], sorted(kinds))

    def fetched(self, prompts: Iterable[Prompt]) -> list[Prompt]:
        """The prompts with their media fetched from URLs, where that is allowed."""

        def fetch(prompt: Prompt) -> Prompt:
            try:
                return replace(prompt, messages=self.access.fetched(prompt.messages))
            except BrokenRowError as error:
                return replace(prompt, problem=str(error))

        if not self.access.may_fetch:
            return list(prompts)
        with ThreadPoolExecutor(_CONCURRENT_FETCHES) as threads:
            return list(threads.map(fetch, prompts))

    def parts(self, wanted: Iterable[int], size: int) -> Iterator[tuple[int, list[Prompt]]]:
        """Yield the `wanted` parts, each with its number and its `size` prompts."""
        remaining = set(wanted)
        for part, prompts in itertools.groupby(self.read(), lambda prompt: prompt.id // size):
            if part in remaining:
                yield part, self.fetched(prompts)
                remaining.remove(part)
            if not remaining:
                return
        if remaining:
            raise StepError("bad-data", f"{self.source} became shorter while it was being read")
