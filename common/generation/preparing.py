"""Prepare a step's prompts: read its sources once, choose the prompts, and store them."""

import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .. import notices
from ..errors import StepError
from ..formats.fingerprints import input_fingerprints
from ..formats.prepared import (
    PreparedFolder,
    SourceSummary,
    Summary,
    write_prompts,
    write_spare,
)
from ..notices import warn
from ..options.step import EngineStepOptions, SamplingOptions
from ..prompts.mix import MixEntry, is_mix, quotas, scaled_down, sources_of
from ..prompts.prompt_set import Prompt, PromptSet, Rejects, Surveyor
from ..prompts.rows import DATA_SUFFIXES
from .commits import commit_of
from .drawing import Drawing, Scan, rank_of
from .preview import Preview

DUPLICATE, IN_BENCHMARK = "a duplicate", "in the benchmark"
_SPARE_PROMPTS = 4096
_REPORTED_ROWS = 4096


def fingerprint_of(source: str) -> str | None:
    """That of a local source. One on the Hub has its commit."""
    path = os.path.abspath(source)
    return input_fingerprints([path], list(DATA_SUFFIXES)).get(path)


def _summary_of(entry: MixEntry, usable: int, rejects: Rejects) -> SourceSummary:
    return SourceSummary(
        name=entry.name,
        source=entry.source,
        commit=commit_of(entry.source),
        fingerprint=fingerprint_of(entry.source),
        read=usable + rejects.count,
        unusable=rejects.count,
        dropped=dict(rejects.reasons),
    )


@dataclass(frozen=True)
class Preparation:
    prompts: PromptSet
    """Its `source` is one source or a mix, and its `limit` the number of prompts that is wanted."""
    max_broken_share: float
    seed: int = 0
    keeps_answers: bool = False
    """Whether the rows' own answers are trained on."""
    avoided: Set[int] = frozenset()
    """The keys of the benchmark's prompts, which a mix leaves out."""
    preview: Preview | None = None
    on_rows: Callable[[int], None] = lambda count: None
    """Is told, now and then, how many more rows have been read or written."""

    @classmethod
    def of(cls, options: EngineStepOptions, prompts: PromptSet) -> "Preparation":
        # Only a step that generates answers has a way to sample them.
        if isinstance(options, SamplingOptions):
            return cls(prompts, options.max_broken_share, options.seed)
        return cls(prompts, options.max_broken_share, keeps_answers=True)

    @property
    def entries(self) -> list[MixEntry]:
        return sources_of(self.prompts.source or "", self.prompts.split, self.prompts.column)

    def _reporting(self, prompts: Iterator[Prompt]) -> Iterator[Prompt]:
        for number, prompt in enumerate(prompts, 1):
            if number % _REPORTED_ROWS == 0:
                self.on_rows(_REPORTED_ROWS)
            yield prompt

    def _previewed(self, prompts: Iterator[Prompt]) -> Iterator[Prompt]:
        for prompt in self._reporting(prompts):
            if self.preview:
                self.preview.add(prompt)
            yield prompt

    def _first_rows(
        self, folder: PreparedFolder, batch: Path, surveyor: Surveyor
    ) -> list[SourceSummary]:
        """One source gives its first usable rows, in their order and with their duplicates."""
        [entry], rejects = self.entries, Rejects()
        rows = self.prompts.read(rejects)
        before = Surveyor(self._reporting(itertools.islice(rows, folder.rows)))
        if before.survey() != surveyor.survey():
            raise StepError(
                "settings-changed",
                f"the first {folder.rows:,} rows of {entry.source} are no longer those that this "
                "run began with, so it cannot grow. Restore them, or launch a new run.",
            )
        write_prompts(batch, self._previewed(rows), surveyor)
        rejects.require_usable(entry.source, surveyor.rows, self.max_broken_share)
        summary = _summary_of(entry, surveyor.rows, rejects)
        return [summary.model_copy(update={"kept": surveyor.rows})]

    def _scan(self, drawing: Drawing, entry: MixEntry) -> tuple[Scan, SourceSummary]:
        own = replace(self.prompts, source=entry.source, name=entry.name, limit=None)
        own = replace(own, split=entry.split, column=entry.column)
        rejects, most = Rejects(), entry.count or self.prompts.limit
        prompts = self._reporting(own.read(rejects))
        scan = drawing.scan(prompts, most and most + _SPARE_PROMPTS)
        rejects.require_usable(entry.source, scan.usable, self.max_broken_share)
        summary = _summary_of(entry, scan.usable, rejects)
        for reason, count in ((DUPLICATE, scan.duplicates), (IN_BENCHMARK, scan.in_benchmark)):
            if count:
                summary.dropped[reason] = count
        return scan, summary

    def _to_draw(self, had: Sequence[int], scans: Sequence[Scan]) -> list[int]:
        """How many prompts each source adds to those that it `had`."""
        total = self.prompts.limit
        sizes = [count + scan.available for count, scan in zip(had, scans, strict=True)]
        wanted = quotas(self.entries, sizes, total)
        missing = [max(quota - count, 0) for quota, count in zip(wanted, had, strict=True)]
        # A source that has changed may already have more than its share.
        return scaled_down(missing, max(sum(wanted) - sum(had), 0))

    def _warn_of_shortages(self, sources: Sequence[SourceSummary]) -> None:
        total, kept = self.prompts.limit, sum(source.kept for source in sources)
        is_weighted = any(entry.weight for entry in self.entries)
        if total and kept < total:
            warn(f"num_samples is {total:,}, and the mix has only {kept:,} prompts")
        # What each source would give if none ran out.
        shares = quotas(self.entries, [2**62] * len(sources), total or kept)
        for entry, source, share in zip(self.entries, sources, shares, strict=True):
            is_planned = entry.count or (total and is_weighted)
            if not source.kept:
                warn(f"{source.name} gives no prompt to the mix")
            elif is_planned and source.kept < share and source.is_used_up:
                warn(
                    f"{source.name} has only {source.kept:,} of the {share:,} prompts it is to give"
                )

    def _mix(self, folder: PreparedFolder, batch: Path, surveyor: Surveyor) -> list[SourceSummary]:
        """A list gives a seeded sample of its sources, which no prompt is in twice."""
        had = [0] * len(self.entries)
        if folder.summaries:
            had = [source.kept for source in folder.summaries[-1].sources]
        rank = partial(rank_of, seed=self.seed, with_answers=self.keeps_answers)
        with tempfile.TemporaryFile(dir=batch) as waiting:
            drawing = Drawing(rank, folder.read(), self.avoided, waiting)
            scans, sources = zip(
                *(self._scan(drawing, entry) for entry in self.entries), strict=True
            )
            counts = self._to_draw(had, scans)
            if not sum(had) + sum(counts):
                raise StepError("bad-data", "every prompt of the mix is one of the benchmark's")
            drawn, spare = [], []
            for source, scan, before, count in zip(sources, scans, had, counts, strict=True):
                source.kept = before + count
                more = math.ceil(_SPARE_PROMPTS * source.kept / (sum(had) + sum(counts)))
                drawn.append(scan.offsets[:count])
                spare.append(scan.offsets[count : count + more])
            write_prompts(batch, self._previewed(drawing.take(drawn)), surveyor)
            write_spare(batch, drawing.take(spare))
        self._warn_of_shortages(sources)
        return list(sources)

    def add_batch(self, folder: PreparedFolder) -> None:
        """Add to the folder the prompts that it lacks. If they have a fault, it stays as it is."""
        surveyor = Surveyor(self._reporting(folder.read()))
        with folder.new_batch() as batch:
            if is_mix(self.prompts.source or ""):
                sources = self._mix(folder, batch, surveyor)
            else:
                sources = self._first_rows(folder, batch, surveyor)
            if self.preview:
                self.preview.judge(sources)
        survey = surveyor.survey(broken=sum(source.unusable for source in sources))
        folder.add_summary(
            Summary(
                num_samples=self.prompts.limit,
                survey=survey,
                sources=sources,
                warnings=notices.kept,
            )
        )
        for source in sources:
            print(source.in_words)
