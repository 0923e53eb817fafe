"""Prepared prompts on disk: normalised rows in their final order, and what became of each source.

    batch-000/prompts.jsonl   a prompt on each line
    batch-000/offsets         each line's start and CRC-32, so that an element can seek to its share
    batch-000/spare.jsonl     of a mix: further prompts, which only its benchmark reads
    summary-000.json          the `Summary` of this batch and all before it
    batch-001/, ...           the prompts that a larger `num_samples` added

A batch counts once its summary exists, and then never changes.
"""

import itertools
import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ..errors import DamagedError, StepError
from ..prompts.prompt_set import Prompt, Survey, Surveyor
from .atomic import discard, publishing, remove_leftovers, write_json
from .checksums import checksums_in, fault_of, sealed, unsealed

VERSION = 1
FOLDER = "prompts"
"""Within a run's `scratch`. It has a folder for each task."""
VARIABLE, BENCHMARK_VARIABLE = "DRAFTLINE_PROMPTS", "DRAFTLINE_BENCHMARK_PROMPTS"
"""They name a task's own prepared prompts, and those that a mix must leave out."""
SUMMARY_FILES = "summary-*.json"
_PROMPTS, _OFFSETS, _SPARE = "prompts.jsonl", "offsets", "spare.jsonl"
_OFFSET = struct.Struct("<QI")


class LengthSummary(BaseModel):
    """The tokens in a sample of a source's prompts, as the chat template renders them."""

    sampled: int
    median: int
    p95: int
    longest: int
    too_long: int
    """Those of the sample that leave no room for an answer."""


class SourceSummary(BaseModel):
    """What became of one source's rows."""

    name: str
    source: str
    commit: str | None = None
    fingerprint: str | None = None
    read: int = 0
    unusable: int = 0
    kept: int = 0
    dropped: dict[str, int] = {}
    """By reason. Rows that were only not drawn are not among them."""
    lengths: LengthSummary | None = None

    @property
    def is_used_up(self) -> bool:
        return self.kept >= self.read - sum(self.dropped.values())

    @property
    def in_words(self) -> str:
        said = [f"{self.name}: kept {self.kept:,} of {self.read:,} rows read"]
        said += [f"dropped {count:,}: {reason}" for reason, count in self.dropped.items()]
        if self.lengths:
            each = self.lengths
            said.append(
                f"median {each.median:,} tokens, 95% within {each.p95:,}, longest {each.longest:,}"
                f" (of {each.sampled} sampled)"
            )
        if self.commit:
            said.append(f"at commit {self.commit}")
        return "; ".join(said)


class Summary(BaseModel):
    version: int = VERSION
    num_samples: int | None
    survey: Survey
    sources: list[SourceSummary]
    warnings: list[str] = []
    checksums: dict[str, str] = {}
    """Of the files of its own batch, by their names within the folder of all batches."""


def parse_summary(content: bytes, path: object) -> Summary:
    try:
        stored = json.loads(content)
        version = stored["version"]
        if version != VERSION:
            raise StepError(
                "unknown-format",
                f"{path} has format version {version}, and this draftline reads {VERSION}",
            )
        return Summary.model_validate(unsealed(stored))
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise DamagedError(path, f"is damaged: {error}") from None


def line_of(prompt: Prompt) -> bytes:
    fields = {
        "messages": prompt.messages,
        "place": prompt.place,
        "category": prompt.category,
        "request": prompt.request,
        "source": prompt.source,
    }
    return json.dumps({name: value for name, value in fields.items() if value}).encode() + b"\n"


def prompt_of(line: bytes, number: int) -> Prompt:
    return Prompt(number, **json.loads(line))


def _prompts_in(batch: Path, skipped: int, ids: range) -> Iterator[Prompt]:
    """The prompts of a batch after the first `skipped`, each checked as it is read."""
    try:
        with (batch / _OFFSETS).open("rb") as offsets, (batch / _PROMPTS).open("rb") as lines:
            size = os.fstat(lines.fileno()).st_size
            offsets.seek(skipped * _OFFSET.size)
            for number in ids:
                offset, crc = _OFFSET.unpack(offsets.read(_OFFSET.size))
                lines.seek(min(offset, size))
                line = lines.readline()
                if zlib.crc32(line) != crc:
                    raise ValueError
                yield prompt_of(line, number)
    except FileNotFoundError as error:
        raise DamagedError(error.filename, "is missing") from None
    except (ValueError, struct.error):
        raise DamagedError(batch / _PROMPTS, f"is damaged at prompt {number}") from None


class PreparedFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.summaries = [
            parse_summary(path.read_bytes(), path) for path in sorted(root.glob(SUMMARY_FILES))
        ]

    def _batch(self, number: int) -> Path:
        return self.root / f"batch-{number:03}"

    @contextmanager
    def new_batch(self) -> Iterator[Path]:
        """Give a folder to fill. It counts once `add_summary` has followed."""
        batch = self._batch(len(self.summaries))
        remove_leftovers(batch)
        if batch.exists():
            discard(batch)
        with publishing(batch) as temporary:
            temporary.mkdir()
            yield temporary

    def add_summary(self, summary: Summary) -> None:
        name = SUMMARY_FILES.replace("*", f"{len(self.summaries):03}")
        batch = self._batch(len(self.summaries))
        checksums = {f"{batch.name}/{file}": each for file, each in checksums_in(batch).items()}
        summary = summary.model_copy(update={"checksums": checksums})
        write_json(self.root / name, sealed(summary.model_dump()))
        self.summaries.append(summary)

    @property
    def rows(self) -> int:
        return max((summary.survey.rows for summary in self.summaries), default=0)

    def read(self, start: int = 0) -> Iterator[Prompt]:
        """The prompts from the id `start` on."""
        ends = [summary.survey.rows for summary in self.summaries]
        for number, (first, end) in enumerate(itertools.pairwise([0, *ends])):
            ids = range(max(start, first), end)
            if ids:
                yield from _prompts_in(self._batch(number), ids.start - first, ids)

    def check(self, suffix: str = "") -> None:
        """Fail unless the files whose names end in `suffix` match their checksums."""
        for summary in self.summaries:
            for name, checksum in summary.checksums.items():
                fault = name.endswith(suffix) and fault_of(self.root / name, checksum)
                if fault:
                    raise DamagedError(self.root / name, fault)

    def spare(self) -> Iterator[Prompt]:
        self.check(_SPARE)
        path = self._batch(len(self.summaries) - 1) / _SPARE
        if path.exists():
            with path.open("rb") as lines:
                yield from map(prompt_of, lines, itertools.count(self.rows))


def write_prompts(batch: Path, prompts: Iterable[Prompt], surveyor: Surveyor) -> None:
    with (batch / _PROMPTS).open("wb") as lines, (batch / _OFFSETS).open("wb") as offsets:
        position = 0
        for prompt in prompts:
            surveyor.add(prompt)
            line = line_of(prompt)
            offsets.write(_OFFSET.pack(position, zlib.crc32(line)))
            position += lines.write(line)


def write_spare(batch: Path, prompts: Iterable[Prompt]) -> None:
    with (batch / _SPARE).open("wb") as lines:
        lines.writelines(map(line_of, prompts))
