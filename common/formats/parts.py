"""A folder of numbered parts, each published by rename, with a receipt of its counts."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..options.declaration import Options
from .atomic import publishing, remove_leftovers, write_json
from .manifest import Kind, Manifest, claim, read_manifest

_SUFFIXES: dict[Kind, str] = {
    "conversations": ".jsonl",
    "hidden-states": ".safetensors",
    "benchmark": ".json",
}
_PART = re.compile(r"part-(\d+)\.[a-z]+")


def default_part_size(rows: int) -> int:
    """Enough parts to spread over an array, none so large that losing it hurts."""
    return min(256, max(16, math.ceil(rows / 64)))


def all_parts(rows: int, size: int) -> list[int]:
    return list(range(math.ceil(rows / size)))


def part_numbers(file_names: Iterable[str]) -> list[int]:
    matches = map(_PART.fullmatch, file_names)
    return sorted(int(match[1]) for match in matches if match)


def rows_in(manifest: Manifest, parts: Iterable[int]) -> int:
    """The input rows that these parts cover."""
    rows, size = manifest.facts["rows"], manifest.facts["part_size"]
    return sum(min(size, rows - part * size) for part in parts)


def finished_share(manifest: Manifest, published: Iterable[int]) -> float:
    return rows_in(manifest, published) / rows_in(manifest, manifest.parts)


@dataclass(frozen=True)
class PartFolder:
    root: Path
    manifest: Manifest

    @classmethod
    def create(cls, root: Path, manifest: Manifest, *declarations: type[Options]) -> "PartFolder":
        return cls(root, claim(root, manifest, *declarations))

    @classmethod
    def open(cls, root: Path, kind: Kind) -> "PartFolder":
        return cls(root, read_manifest(root, kind))

    def path(self, part: int) -> Path:
        return self.root / f"part-{part:05d}{_SUFFIXES[self.manifest.kind]}"

    def _receipt_path(self, part: int) -> Path:
        return self.root / "receipts" / f"{part:05d}.json"

    def published(self) -> list[int]:
        return part_numbers(path.name for path in self.root.iterdir())

    def receipt(self, part: int) -> dict[str, Any]:
        receipt: dict[str, Any] = json.loads(self._receipt_path(part).read_bytes())
        return receipt

    def counts(self, parts: Iterable[int]) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in parts:
            total.update(self.receipt(part)["counts"])
        return total

    @contextmanager
    def publishing(self, part: int, receipt: dict[str, Any]) -> Iterator[Path]:
        """Give a file to fill. `receipt` may be filled meanwhile; it lands before the part."""
        remove_leftovers(self.path(part))
        remove_leftovers(self._receipt_path(part))
        with publishing(self.path(part)) as temporary:
            yield temporary
            write_json(self._receipt_path(part), receipt)
