"""`manifest.json`: what an output folder holds, and the settings that decided it."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..errors import DamagedError, StepError
from ..options.declaration import Options
from .atomic import write_once
from .checksums import sealed, unsealed
from .work import Work, differences

FILE = "manifest.json"
ADDITION_FILES = "addition-*.json"
RECEIPTS = "receipts"

Kind = Literal["conversations", "hidden-states", "training", "draft", "benchmark"]

VERSIONS: dict[str, int] = {
    "conversations": 1,
    "hidden-states": 2,
    "training": 1,
    "draft": 1,
    "benchmark": 2,
}
OLDEST_VERSIONS = VERSIONS | {"hidden-states": 1}
"""From this version on, a folder is read and continued as it is."""


@dataclass(frozen=True)
class Addition:
    """Rows that were added to a folder. They get new parts, and a file beside the manifest."""

    rows: int
    """All rows of the folder, with these."""
    part_size: int
    settings: dict[str, Any]
    """The settings whose values it has changed."""


@dataclass(frozen=True)
class RowBatch:
    """The rows that came to a folder at one time, and their parts."""

    rows: range
    parts: range
    part_size: int


@dataclass(frozen=True)
class Manifest:
    """`settings` decide the content and must match on resume; `facts` only describe it."""

    kind: Kind
    settings: dict[str, Any]
    parts: list[int] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """For those settings that name an input: what it held."""
    additions: Sequence[Addition] = ()
    stored_version: int | None = None
    """The format version, if this was read from a folder."""

    @property
    def work(self) -> Work:
        settings = dict(self.settings)
        for addition in self.additions:
            settings |= addition.settings
        return Work(settings, self.fingerprints)

    def _batches(self) -> Iterator[RowBatch]:
        first = Addition(self.facts["rows"], self.facts["part_size"], {})
        row = part = 0
        for each in (first, *self.additions):
            parts = range(part, part + math.ceil((each.rows - row) / each.part_size))
            yield RowBatch(range(row, each.rows), parts, each.part_size)
            row, part = each.rows, parts.stop

    @property
    def rows(self) -> int:
        """The rows of its input."""
        return max(batch.rows.stop for batch in self._batches())

    @property
    def planned_parts(self) -> list[int]:
        """Its `parts`, and those of its additions."""
        added = list(self._batches())[1:]
        return [*self.parts, *(part for batch in added for part in batch.parts)]

    def batch_of(self, part: int) -> int:
        """0 for one of the folder's first parts, and n for one of its n-th addition."""
        return next(number for number, batch in enumerate(self._batches()) if part in batch.parts)

    def rows_of(self, part: int) -> range:
        batch = next(batch for batch in self._batches() if part in batch.parts)
        start = (part - batch.parts.start) * batch.part_size
        return batch.rows[start : start + batch.part_size]

    @property
    def digest(self) -> str:
        """Names this content, so that the next stage can record what it was made from.

        Additions leave it as it is, so that the next stage can keep its own parts too.
        """
        named: list[object] = [self.kind, self.settings, self.parts]
        if self.fingerprints:
            named.append(self.fingerprints)
        text = json.dumps(named, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def to_text(self) -> str:
        fields = asdict(self)
        del fields["additions"], fields["stored_version"]
        header = {"format": f"draftline/{fields.pop('kind')}", "version": VERSIONS[self.kind]}
        return json.dumps(sealed(header | fields), indent=2) + "\n"


def has_parts_of_ours(folder: Path) -> bool:
    """Whether a step has published parts there, which shows even if its manifest is lost."""
    if any(folder.glob(f"{RECEIPTS}/{'[0-9]' * 5}.json")) and any(folder.glob("part-*")):
        return True
    # Spark names its files alike.
    for part in itertools.islice(folder.glob("part-*.jsonl"), 1):
        with part.open("rb") as stream:
            return bool(re.match(rb'{"id":\d+,"key":\d+,"messages":', stream.read(100)))
    return False


def _load(path: Path) -> dict[str, Any] | None:
    """The content of one of our manifests; None for a missing or foreign file."""
    try:
        text = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_ours = b'"draftline/' in text[:100] or has_parts_of_ours(path.parent)
    if not is_ours:
        return None
    try:
        stored: dict[str, Any] = json.loads(text)
    except ValueError as error:
        raise DamagedError(path, f"is damaged: {error}") from None
    return stored


def has_manifest(folder: Path) -> bool:
    return _load(folder / FILE) is not None


def stored_version(folder: Path, kind: Kind) -> int | None:
    """The format version of the folder, if it holds this kind."""
    stored = _load(folder / FILE) or {}
    if stored.get("format") == f"draftline/{kind}":
        return stored.get("version")
    return None


def read_manifest(folder: Path, kind: Kind) -> Manifest:
    path = folder / FILE
    stored = _load(path)
    if stored is None and has_parts_of_ours(folder):
        raise DamagedError(path, "is missing")
    if stored is None:
        raise StepError("missing-input", f"{folder} holds no {kind}: it has no {FILE} of ours")
    if stored.get("format") != f"draftline/{kind}":
        raise StepError("wrong-input", f"{path} describes {stored.get('format')}, not {kind}")
    if stored.get("version") not in range(OLDEST_VERSIONS[kind], VERSIONS[kind] + 1):
        raise StepError(
            "unknown-format",
            f"{path} has format version {stored.get('version')}, and this draftline reads "
            f"version {VERSIONS[kind]}. Upgrade draftline; the folder is untouched.",
        )
    try:
        unsealed(stored)
    except ValueError as error:
        raise DamagedError(path, f"is damaged: {error}") from None
    additions = []
    for number in itertools.count(1):
        path = _addition_path(folder, number)
        if not path.exists():
            break
        try:
            additions.append(addition_of(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise DamagedError(path, f"is damaged: {error}") from None
    return manifest_of(stored, additions)


def _addition_path(folder: Path, number: int) -> Path:
    return folder / ADDITION_FILES.replace("*", f"{number:03}")


def addition_of(content: bytes) -> Addition:
    return Addition(**unsealed(json.loads(content)))


def manifest_of(stored: dict[str, Any], additions: Sequence[Addition] = ()) -> Manifest:
    """From the parsed content of a `manifest.json` of ours."""
    return Manifest(
        stored["format"].removeprefix("draftline/"),
        stored["settings"],
        stored["parts"],
        stored["facts"],
        stored.get("fingerprints", {}),
        tuple(additions),
        stored.get("version"),
    )


def claim(folder: Path, wanted: Manifest, *declarations: type[Options]) -> Manifest:
    """Make `folder` the home of `wanted`, or confirm that it holds the same work.

    Gives the manifest that the folder has. `declarations` hold the options among the settings.
    """
    if not (folder / FILE).exists():
        write_once(folder / FILE, wanted.to_text())
    found = read_manifest(folder, wanted.kind)
    changes = differences(found.work, wanted.work, *declarations)
    if changes:
        raise StepError(
            "settings-changed",
            f"{folder} was made with other settings: {'; '.join(map(str, changes))}. "
            "Restore them, or write to another folder.",
        )
    return found


def grow(folder: Path, found: Manifest, additions: Sequence[Addition]) -> Manifest:
    """Record those of the `additions` that the folder lacks. No file of it changes."""
    for number, addition in enumerate(additions, 1):
        if number > len(found.additions):
            text = json.dumps(sealed(asdict(addition))) + "\n"
            write_once(_addition_path(folder, number), text)
    grown = read_manifest(folder, found.kind)
    if list(grown.additions) != list(additions):
        raise StepError(
            "settings-changed",
            f"{folder} has grown by other rows than these. Write to another folder.",
        )
    return grown
