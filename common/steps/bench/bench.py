"""Take measurements on the engine, and keep each as it ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from ...data.held_out import HeldOut
from ...data.prompts import Prompt
from ...drafts.ngram import NgramProposer
from ...engines.protocol import Decoder, Speculation, Tree
from ...targets.chat import Chat
from ...targets.target import Target
from ..job import Job
from .draft import DraftFolder
from .measurements import (
    BEFORE,
    DRAFT,
    PLAINLY,
    Measured,
    Measurement,
    MeasurementFolder,
    Taken,
    Way,
)
from .options import BenchOptions
from .timing import Timer

UNIT = "answers"


@dataclass
class Bench:
    options: BenchOptions
    target: Target
    chat: Chat
    drafts: Mapping[str, DraftFolder]
    """By method."""
    prompts: Sequence[Prompt]
    held_out: Sequence[HeldOut]
    folder: MeasurementFolder
    job: Job
    start_engine: Callable[[], Decoder]
    expected: int = 0
    """The prompts that will be decoded, for the report of progress."""
    done: int = 0
    plain: dict[int, Measured] = field(default_factory=dict)
    """By prompt: the answers that all others are compared with."""
    _warm: set[tuple[Way, int, int, bool]] = field(default_factory=set)
    _has_speculated: bool = False
    _drafting: dict[str, Speculation] = field(default_factory=dict)

    @cached_property
    def _engine(self) -> Decoder:
        """It starts only if a measurement is missing."""
        with self.job.progress.reloading():
            engine = self.start_engine()
        self.chat.encoder = engine.encode_chat
        return engine

    @cached_property
    def _timer(self) -> Timer:
        return Timer(self.options, self._engine, self.chat)

    def _with_draft(self, method: str) -> Speculation:
        """A server never calls a proposer, so it takes drafts that we could not load ourselves."""
        algorithm, tree = self.options.speculative_algorithm, self.options.tree
        if method not in self.drafts:
            return Speculation(algorithm, 0, tree=tree)
        draft = self.drafts[method]
        loaded = cache(partial(draft.proposer, algorithm, self.target, self._engine))
        folder = None if draft.is_target else str(draft.path)
        is_whole = algorithm == "mtp" and folder is not None and draft.is_whole_model
        return Speculation(algorithm, 0, lambda: loaded()(), folder, tree, is_whole)

    def _speculation(self, way: Way) -> Speculation | None:
        if way == PLAINLY:
            return None
        if way.method not in (BEFORE, DRAFT):
            return Speculation(way.method, way.draft_length, NgramProposer)
        if way.method not in self._drafting:
            self._drafting[way.method] = self._with_draft(way.method)
        return replace(self._drafting[way.method], length=way.draft_length)

    def _is_reference(self, each: Measurement) -> bool:
        is_first = each.round.concurrency == self.options.concurrency[0] and not each.round.repeat
        return each.way == PLAINLY and is_first and not each.is_closing

    def _prepare(self, each: Measurement) -> None:
        engine, concurrency = self._engine, each.round.concurrency
        setting = (each.way, concurrency, each.round.repeat, each.held_out)
        speculation = self._speculation(each.way)
        if speculation and each.held_out and self.options.engine == "hf":
            # The trainer counted for a chain. A server would have to restart for one.
            speculation = replace(speculation, tree=Tree())
        with self.job.progress.reloading():
            has_started = engine.prepare(speculation, afresh=setting not in self._warm)
            if has_started:
                self._warm.clear()
            if setting not in self._warm and not each.held_out:
                self._timer.warm_up(concurrency)
        self._warm.add(setting)

    def _take(self, each: Measurement) -> list[Measured]:
        first, last, concurrency = each.round.first, each.round.last, each.round.concurrency

        def advance(fraction: float) -> None:
            self.job.progress.update(self.done + fraction * (last - first))

        self._prepare(each)
        self._has_speculated |= each.way != PLAINLY
        if each.held_out:
            return self._timer.held_out(self.held_out, concurrency, advance)
        plain = None if self._is_reference(each) else self.plain
        return self._timer.conversations(self.prompts[first:last], concurrency, plain, advance)

    def measure(self, wanted: Sequence[Measurement]) -> Taken:
        """Find them in the folder, or take them. A job that is told to stop finishes them all."""
        stored = self.folder.find(wanted)
        if wanted[0].is_closing and self._has_speculated:
            # It must come after all that it is the baseline of.
            stored = None
        if stored is None and self._warm:
            self.job.stop_if_told()
        taken: Taken = {}
        for each in wanted:
            size = each.round.last - each.round.first
            if self.done + size > self.expected:
                self.expected = self.done + size
                self.job.progress.plan(UNIT, self.expected, done=self.done)
            taken[each] = stored[each] if stored else self._take(each)
            if self._is_reference(each):
                self.plain |= {prompt.prompt: prompt for prompt in taken[each]}
            self.done += size
        if stored is None:
            engine = self._engine
            facts = {
                name: getattr(engine, name)
                for name in ("hardware", "dtype", "speculates_in_batches")
            }
            self.folder.publish(taken, facts)
            self.job.note_saved()
            self.job.progress.update(self.done)
        return taken
