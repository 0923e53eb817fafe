"""Which measurements to take, and in which order. Each choice follows from the figures so far.

A resume goes through the same steps, and finds the measurements that were finished.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from .gates import GateResult, judge
from .measurements import BEFORE, DRAFT, PLAIN, PLAINLY, Measurement, Round, Taken, Way, prompts_of
from .options import BenchOptions
from .results import best_length, method_figures
from .speed import LEAST_ROUNDS

OTHER_LENGTHS, OTHER_CONCURRENCIES = (2, 1, 5), (4, 16, 64)
# vLLM drafts past an MTP head of two or three layers only in multiples of their number.
_OTHER_LENGTHS_OF_MTP = (2, 1, 6)
DOUBLINGS = 3
"""How often an undecided gate doubles the evidence."""
_SAMPLE_ROUNDS = 12
# A server drains at the end of a round, so its rounds hold many times the requests at once.
_FILLS_ON_A_SERVER = 8


@dataclass
class Schedule:
    options: BenchOptions
    methods: Sequence[str]
    """Plain decoding is the first, and the one that was asked for is the last."""
    available: int
    """Unseen prompts. The first `--num-requests` are always measured."""
    held_out: int
    restarts: bool
    """Whether the engine must restart for each way to decode."""
    measure: Callable[[Sequence[Measurement]], Taken]
    """Takes these in one go."""
    speculates_in_batches: Callable[[], bool]
    taken: Taken = field(default_factory=dict)

    def __post_init__(self) -> None:
        options = self.options
        self._count = min(options.num_requests, self.available)
        self._method = self.methods[-1]
        self._ways = [Way(m, n) for m in self.methods[1:] for n in options.draft_length]
        self._other_ways: list[Way] = []
        self._other_concurrencies: list[int] = []
        if self._method != PLAIN and options.searches("draft_length") and not options.is_tree:
            is_mtp = options.speculative_algorithm == "mtp"
            lengths = _OTHER_LENGTHS_OF_MTP if is_mtp else OTHER_LENGTHS
            self._other_ways = [Way(self._method, length) for length in lengths]
        if self._method != PLAIN and options.searches("concurrency"):
            self._other_concurrencies = [n for n in OTHER_CONCURRENCIES if 2 * n <= self._count]

    @property
    def most_answers(self) -> int:
        """About how many prompts are decoded if every setting pays, before any gate adds more."""
        plain, own = 1 + self.restarts, len(self.options.draft_length) + len(self._other_ways)
        asked = [self._rounds(n, 0, self._count) for n in self.options.concurrency]
        others = [self._sample_rounds(n) for n in self._other_concurrencies]
        sample = asked[0] if self.restarts else asked[0][:_SAMPLE_ROUNDS]
        return (
            sum(_size(rounds) for rounds in asked) * (plain + len(self._ways))
            + _size(sample) * len(self._other_ways)
            + sum(_size(rounds) for rounds in others) * (plain + own)
            + self.held_out
        )

    def run(self) -> list[GateResult]:
        if self.restarts:
            self._search_with_restarts()
        else:
            self._search_in_turns()
        return self._decide_gates()

    def _rounds(self, concurrency: int, first: int, last: int) -> list[Round]:
        if self.restarts:
            size = _FILLS_ON_A_SERVER * concurrency
            starts = range(first, max(last - size, first) + 1, size)
            return [
                Round(concurrency, a, b) for a, b in zip(starts, [*starts[1:], last], strict=True)
            ]
        starts = range(first, last, concurrency)
        rounds = [Round(concurrency, start, min(start + concurrency, last)) for start in starts]
        full = [each for each in rounds if each.is_full]
        if first == 0 and full:
            for repeat in range(1, math.ceil(LEAST_ROUNDS / len(full))):
                rounds += [replace(each, repeat=repeat) for each in full]
        return rounds

    def _sample_rounds(self, concurrency: int) -> list[Round]:
        fills = _FILLS_ON_A_SERVER if self.restarts else LEAST_ROUNDS
        return self._rounds(concurrency, 0, min(fills, self._count // concurrency) * concurrency)

    def _take(self, ways: Sequence[Way], rounds: Sequence[Round], is_closing: bool = False) -> None:
        """In each round, the ways take turns."""
        for each in rounds:
            self.taken |= self.measure([Measurement(way, each, is_closing) for way in ways])

    def _take_held_out(self) -> None:
        if self.held_out:
            concurrency = self.held_out if self.restarts else max(self.options.concurrency)
            way, samples = (
                Way(DRAFT, self.options.draft_length[0]),
                Round(concurrency, 0, self.held_out),
            )
            self.taken |= self.measure([Measurement(way, samples, held_out=True)])

    def _speedups(self, concurrency: int) -> dict[int, float | None]:
        """Of the asked-for method, by draft length."""
        ways = [way for way in self._ways + self._other_ways if way.method == self._method]
        return {
            way.draft_length: method_figures(self.taken, way, concurrency)["speedup"]
            for way in ways
            if prompts_of(self.taken, way, concurrency)
        }

    def _may_pay(self, way: Way, concurrency: int) -> bool:
        """Load makes verifying dearer. So a length that lost at the concurrency before, to plain
        decoding or to a shorter draft, would lose again."""
        tried = self.options.concurrency + self._other_concurrencies
        speedups = self._speedups(tried[tried.index(concurrency) - 1])
        if way.method != self._method or way.draft_length not in speedups:
            return False
        own = speedups[way.draft_length]
        shorter = [each for length, each in speedups.items() if each and length < way.draft_length]
        return own is None or own > max([1, *shorter])

    def _search_in_turns(self) -> None:
        first, *others = self.options.concurrency
        rounds, ways = self._rounds(first, 0, self._count), [PLAINLY, *self._ways]
        self._take(ways + self._other_ways, rounds[:_SAMPLE_ROUNDS])
        speedups = self._speedups(first)
        # The winner of the sample goes on, so that no recommendation rests on the sample alone.
        winners = [
            way
            for way in self._other_ways
            if speedups and way.draft_length == best_length(speedups)
        ]
        self._take(ways + winners, rounds[_SAMPLE_ROUNDS:])
        for concurrency in others:
            rounds = self._rounds(concurrency, 0, self._count)
            self._take(ways + self._other_ways, rounds)
        self._take_held_out()
        for concurrency in self._other_concurrencies:
            hopeful = [w for w in self._ways + self._other_ways if self._may_pay(w, concurrency)]
            if hopeful and self.speculates_in_batches():
                self._take([PLAINLY, *hopeful], self._sample_rounds(concurrency))

    def _search_with_restarts(self) -> None:
        """Each server does all its work before the next starts."""
        rounds = {n: self._rounds(n, 0, self._count) for n in self.options.concurrency}
        rounds |= {n: self._sample_rounds(n) for n in self._other_concurrencies}
        for each in rounds.values():
            self._take([PLAINLY], each)
        used = set()
        for way in self._ways + self._other_ways:
            for concurrency, each in rounds.items():
                if concurrency in self.options.concurrency or self._may_pay(way, concurrency):
                    self._take([way], each)
                    used.add(concurrency)
            if way == Way(DRAFT, self.options.draft_length[0]):
                self._take_held_out()
        for concurrency in (n for n in rounds if n in used):
            self._take([PLAINLY], rounds[concurrency], is_closing=True)

    def recommended_length(self, concurrency: int) -> int | None:
        """Among those measured on the most prompts, without the prompts that a gate added."""
        speedups = self._speedups(concurrency)
        sizes = {
            length: sum(
                each.round.last - each.round.first
                for each in self.taken
                if each.way == Way(self._method, length)
                and each.round.concurrency == concurrency
                and each.round.last <= self._count
                and not (each.held_out or each.round.repeat)
            )
            for length in speedups
        }
        whole = {n: speedup for n, speedup in speedups.items() if sizes[n] == max(sizes.values())}
        return best_length(whole) if whole else None

    def _gated_ways(self) -> dict[str, tuple[float, Way]]:
        """By figure: its gate, and the way to decode that must clear it."""
        options = self.options
        asked = best = PLAINLY
        if self._method != PLAIN:
            asked = Way(self._method, options.draft_length[0])
            best = Way(
                self._method, self.recommended_length(options.concurrency[0]) or asked.draft_length
            )
        gates = {}
        if options.min_acceptance_length is not None:
            gates["acceptance_length"] = (options.min_acceptance_length, asked)
        if options.min_speedup is not None:
            gates["speedup"] = (options.min_speedup, best)
        return gates

    def _decide_gates(self) -> list[GateResult]:
        concurrency, count = self.options.concurrency[0], self._count
        if not prompts_of(self.taken, PLAINLY, concurrency):
            return []
        for doubling in range(DOUBLINGS + 1):
            gated = self._gated_ways()
            results = [
                judge(figure, least, method_figures(self.taken, way, concurrency))
                for figure, (least, way) in gated.items()
            ]
            open_figures = [each.figure for each in results if each.outcome == "undecided"]
            has_failed = any(each.outcome == "failed" for each in results)
            if has_failed or not open_figures or doubling == DOUBLINGS:
                break
            if count < self.available:
                rounds = self._rounds(concurrency, count, min(2 * count, self.available))
                count = rounds[-1].last
            elif "speedup" in open_figures:
                # The same prompts tell nothing new about acceptance, but they do about time.
                repeat = 1 + max(each.round.repeat for each in self.taken)
                once = [each for each in self._rounds(concurrency, 0, count) if not each.repeat]
                rounds = [replace(each, repeat=repeat) for each in once]
            else:
                break
            ways = [gated[figure][1] for figure in open_figures]
            if BEFORE in self.methods and not rounds[0].repeat:
                # It is compared with the draft, so both need the same prompts.
                ways += [Way(method, self.options.draft_length[0]) for method in (BEFORE, DRAFT)]
            self._compare(list(dict.fromkeys(ways)), rounds)
        return results

    def _compare(self, ways: Sequence[Way], rounds: Sequence[Round]) -> None:
        if not self.restarts:
            self._take([PLAINLY, *ways], rounds)
            return
        for way in [PLAINLY, *ways]:
            self._take([way], rounds)
        self._take([PLAINLY], rounds, is_closing=True)


def _size(rounds: Sequence[Round]) -> int:
    return sum(each.last - each.first for each in rounds)
