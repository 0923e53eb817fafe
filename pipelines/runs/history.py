"""Read training's metrics for a chart, in memory that does not grow with the steps."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from common.failures.sieve import blocks
from common.formats.names import METRICS

from .run import Run

MOST_POINTS = 1000
_CHUNK_BYTES = 2**22


class _Thinned:
    """Keeps every n-th of its lines and the last, and doubles n whenever they become too many."""

    def __init__(self) -> None:
        self._kept: list[bytes] = []
        self._last: list[bytes] = []
        self._count, self._stride = 0, 1

    def add(self, line: bytes) -> None:
        self._last = [line]
        if self._count % self._stride == 0:
            self._kept.append(self._last.pop())
        self._count += 1
        if len(self._kept) > MOST_POINTS:
            self._kept, self._stride = self._kept[::2], self._stride * 2

    def parsed(self) -> Iterator[dict[str, Any]]:
        for line in self._kept + self._last:
            with suppress(ValueError, TypeError):
                figures = json.loads(line)
                if "step" in figures:
                    yield figures


def thinned_history(run: Run, folder: str) -> list[dict[str, Any]]:
    """The lines of the loss, and those of the evaluations, each thinned out evenly."""
    path = f"{folder}/{METRICS}"
    size = 0
    if folder:
        size = run.site.sizes("/", [path]).get(path, 0)
    chunks = (run.site.read_range(path, at, _CHUNK_BYTES) for at in range(0, size, _CHUNK_BYTES))
    losses, evaluations = _Thinned(), _Thinned()
    for block in blocks(chunks):
        for line in block.splitlines():
            if b"held_out_loss" in line:
                evaluations.add(line)
            else:
                losses.add(line)
    return [*losses.parsed(), *evaluations.parsed()]
