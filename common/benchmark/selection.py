"""Choose the benchmark's prompts: unseen by the drafts, and sampled across categories."""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from ..drafts.folder import DraftFolder
from ..errors import StepError
from ..formats.seen import SeenPrompts, read_seen
from ..generation.inputs import source_prompts
from ..notices import warn
from ..prompts.content import kinds_in
from ..prompts.mix import in_words, is_mix
from ..prompts.prompt_set import Prompt, PromptSet, Rejects
from ..targets.target import Target
from .options import BenchOptions

MOST_ROWS = 1_000_000


@dataclass(frozen=True)
class Selection:
    prompts: list[Prompt]
    """In an order in which every beginning is a fair sample."""
    left_out: int
    """Rows that a draft has seen."""
    are_unseen: bool
    """Whether it is certain that no draft has seen any of the prompts."""


def candidates(options: BenchOptions, target: Target) -> PromptSet:
    """The prompts to choose from: the first `MOST_ROWS` of a source, or a whole mix."""
    if is_mix(options.data):
        return source_prompts(options, target, options.data)
    return source_prompts(options, target, options.data, MOST_ROWS)


def _fair_order(groups: Sequence[list[int]], seed: int) -> list[int]:
    """Shuffle each group, and spread it evenly over the whole order."""
    draw, places = random.Random(seed), {}
    for group in groups:
        offset = draw.random()
        for rank, number in enumerate(draw.sample(group, len(group))):
            places[number] = (rank + offset) / len(group)
    return sorted(places, key=places.__getitem__)


def _seen_by(drafts: Collection[DraftFolder], keys: set[int]) -> SeenPrompts:
    """The prompts to avoid, in a data set with these keys.

    A training that an earlier release began has reserved none of its prompts. If that leaves
    nothing, those that only chose its checkpoint must do, and the results do not call them unseen.
    """
    seen = reduce(or_, (read_seen(draft.path) for draft in drafts), SeenPrompts())
    is_early = any(draft.export and not draft.export.reserves_prompts for draft in drafts)
    if is_early and seen.among(keys) == keys:
        warn("no prompt is unseen, so this measures those that chose the checkpoint")
        return reduce(or_, (read_seen(draft.path, trained_only=True) for draft in drafts))
    return seen


def select(
    source: PromptSet, drafts: Collection[DraftFolder], options: BenchOptions, count: int
) -> Selection:
    """Up to `count` prompts. The source is read twice, so that only those are held in memory."""
    rejects = Rejects()
    rows = [
        (prompt.key, (prompt.category, *kinds_in(prompt.messages)))
        for prompt in itertools.islice(source.read(rejects), MOST_ROWS)
    ]
    rejects.require_usable(in_words(options.data), len(rows), options.max_broken_share)
    keys = {key for key, _ in rows}
    seen = _seen_by(drafts, keys)
    known = seen.among(keys)
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, (key, group) in enumerate(rows):
        if key not in known:
            groups[group].append(number)
    order = _fair_order(list(groups.values()), options.seed)
    if not order:
        raise StepError(
            "bad-data",
            f"{in_words(options.data)} holds no prompt that training did not see. "
            "Give the benchmark prompts of its own: bench_data in a recipe, or --data.",
        )
    wanted = set(order[:count])
    found = {p.id: p for p in itertools.islice(source.read(), max(wanted) + 1) if p.id in wanted}
    if len(found) < len(wanted):
        raise StepError(
            "bad-data", f"{in_words(options.data)} became shorter while it was being read"
        )
    prompts = source.fetched(found[number] for number in order[:count])
    return Selection(prompts, len(rows) - len(order), seen.is_complete)
