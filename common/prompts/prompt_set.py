"""A prompt set: the usable rows of a source, numbered, surveyed and cut into parts."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import BrokenRowError, StepError, counted
from ..notices import warn
from .content import Message, kinds_in, media_in, plain_text, source_of
from .media import MediaAccess
from .messages import parse_row
from .rows import Row
from .sources import source_rows

_REPORTED_ROWS = 50
_MOST_REASONS = 8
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
    request: dict[str, Any] = field(default_factory=dict)
    """The settings of a logged request, such as its temperature."""
    source: str = ""
    """In a mix: the name of its source."""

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
        self.reasons: Counter[str] = Counter()
        """By the first problem of each kind. Problems that differ only in details are one kind."""
        self.remarks: Counter[str] = Counter()
        """What the reader has said of rows that it could use."""
        self._kinds: dict[str, str] = {}

    def add(self, place: str, problem: str) -> None:
        self.count += 1
        kind = re.sub(r"\d+|'.*'|\S*/\S*", "", problem[:200])
        if len(self._kinds) < _MOST_REASONS:
            self._kinds.setdefault(kind, problem)
        self.reasons[self._kinds.get(kind, "other faults")] += 1
        if self.count == 1:
            self.first = f"{place}: {problem}"
            warn(f"{self.first}; row skipped")
        elif self.count <= _REPORTED_ROWS:
            print(f"warning: {place}: {problem}; row skipped")
        elif self.count == _REPORTED_ROWS + 1:
            print("warning: further skipped rows are only counted")

    def note(self, remarks: Iterable[str]) -> None:
        for remark in remarks:
            if remark in self.remarks or len(self.remarks) < _MOST_REASONS:
                self.remarks[remark] += 1

    def require_usable(self, source: str, usable: int, max_share: float) -> None:
        """Judge a source that has been read, and warn of the remarks on it."""
        self.enforce(usable, max_share)
        if not usable:
            raise StepError("bad-data", f"{source} holds no rows")
        for remark, count in self.remarks.items():
            warn(f"{source}, {counted(count, 'row')}: {remark}")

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


class Surveyor:
    """Makes a `Survey` of the prompts that it is shown."""

    def __init__(self, prompts: Iterable[Prompt] = ()) -> None:
        self.rows = 0
        self._digest, self._kinds = hashlib.sha256(), set[str]()
        for prompt in prompts:
            self.add(prompt)

    def add(self, prompt: Prompt) -> None:
        self.rows += 1
        self._kinds.update(kinds_in(prompt.messages))
        self._digest.update(json.dumps(prompt.messages).encode())
        if prompt.request:
            self._digest.update(json.dumps(prompt.request).encode())

    def survey(self, broken: int = 0) -> Survey:
        return Survey(self.rows, broken, self._digest.hexdigest()[:16], sorted(self._kinds))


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
    blanks_after: int | None = None
    """In a run that has grown: the rows that it had at first, which its blanks follow."""
    access: MediaAccess = field(default_factory=MediaAccess)
    read_rows: Callable[[str, str | None, str | None], Iterator[Row]] = source_rows
    """Gives the rows of a source, a split and a column."""
    column: str | None = None
    name: str = ""
    """In a mix: the name of this source. It is the category of a row that has none."""

    def read(self, rejects: Rejects | None = None) -> Iterator[Prompt]:
        rows, ids = itertools.islice(self._usable(rejects), self.limit), itertools.count()
        for prompt in itertools.islice(rows, self.blanks_after):
            next(ids)
            yield prompt
        for number in range(self.blanks):
            yield Prompt(next(ids), f"written prompt {number + 1}", [], unwritten=self.blank_turns)
        for prompt in rows:
            yield replace(prompt, id=next(ids))

    def _usable(self, rejects: Rejects | None) -> Iterator[Prompt]:
        ids = itertools.count()
        if self.source:
            for row in self.read_rows(self.source, self.split, self.column):
                try:
                    if row.problem:
                        raise BrokenRowError(row.problem)
                    parsed = parse_row(row.value, self.column)
                    self.require(parsed.messages)
                    messages = self.access.located(parsed.messages, row.folder)
                except BrokenRowError as error:
                    if rejects is not None:
                        rejects.add(row.place, str(error))
                    continue
                if parsed.remarks and rejects is not None:
                    rejects.note(parsed.remarks)
                yield Prompt(
                    next(ids),
                    row.place,
                    messages,
                    parsed.category or self.name,
                    request=parsed.request,
                    source=self.name,
                )

    def survey(self, max_broken_share: float) -> Survey:
        """Read everything once, so that bad data fails before a model loads."""
        rejects = Rejects()
        survey = Surveyor(self.read(rejects)).survey(rejects.count)
        if self.source:
            usable = survey.rows - self.blanks
            rejects.require_usable(self.source, usable, max_broken_share)
            print(f"{self.source}: {usable} usable rows, {rejects.count} skipped")
        return survey

    def digest_of(self, rows: int) -> str:
        """The digest that a survey of only the first `rows` would give."""
        return Surveyor(itertools.islice(self.read(), rows)).survey().digest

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

    def parts(self, wanted: Mapping[int, range]) -> Iterator[tuple[int, list[Prompt]]]:
        """Yield the `wanted` parts in order. Each is given by the ids of its prompts."""
        prompts, position = self.read(), 0
        for part, ids in sorted(wanted.items()):
            batch = list(itertools.islice(prompts, ids.start - position, ids.stop - position))
            if len(batch) < len(ids):
                raise StepError("bad-data", f"{self.source} became shorter while it was being read")
            position = ids.stop
            yield part, self.fetched(batch)
