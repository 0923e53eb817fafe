"""One array element's share of a folder's parts: what is finished, and what is left."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..formats.parts import PartFolder, rows_in
from .context import JobContext


class Share:
    """`available` limits the share to parts whose input exists, without shifting who owns which.

    `size_of` counts the work in some parts, where that is less than their rows.
    """

    def __init__(
        self,
        folder: PartFolder,
        job: JobContext,
        unit: str,
        available: Collection[int] | None = None,
        size_of: Callable[[Iterable[int]], int] | None = None,
    ) -> None:
        self._folder, self._job, self.manifest = folder, job, folder.manifest
        self._size_of = size_of or partial(rows_in, folder.manifest)
        planned = folder.manifest.planned_parts
        possible = set(planned if available is None else available)
        own = [part for part in job.share(planned) if part in possible]
        self._own = own
        finished = set(folder.published()).intersection(own)
        self.left = [part for part in own if part not in finished]
        self.counts: Counter[str] = folder.counts(finished)
        self.rows, self.done = self._size_of(own), self._size_of(finished)
        job.progress.plan(unit, self._size_of(possible), self.rows, self.done)
        self._report()
        print(
            f"{len(own)} of {len(planned)} parts are this element's; {len(finished)} are finished"
        )

    def _report(self) -> None:
        if self._own and not self.left:
            self._folder.note_finished(self._own)
        figures = {name: self.counts[name] for name in ("samples", "tokens") if name in self.counts}
        self._job.progress.counts = dict(self.counts)
        self._job.progress.update(self.done, now=True, **figures)

    def advance(self, parts: Collection[int], fraction: float) -> None:
        self._job.progress.update(self.done + fraction * self._size_of(parts))

    @contextmanager
    def publishing(
        self, part: int, receipt: dict[str, Any], may_stop: bool = True
    ) -> Iterator[Path]:
        """Publish a part, then stop if told to: the part under way is always finished first."""
        with self._folder.publishing(part, receipt) as path:
            yield path
        self._job.note_saved()
        self.left.remove(part)
        self.counts.update(receipt["counts"])
        self.done += self._size_of([part])
        self._report()
        print(f"published {self._folder.path(part).name}")
        if self.left and may_stop:
            self._job.stop_if_told()

    def summary(self) -> str:
        said = (f"{count:,} {name.replace('_', ' ')}" for name, count in self.counts.items())
        return ", ".join(said) or "nothing to do"
