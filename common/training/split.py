"""Which samples train, which choose the best checkpoint, and which are left for the benchmark."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import repeat

from ..errors import StepError
from ..formats.seen import SeenPrompts
from ..samples.batch import Origin, SampleIndex

_MOST_HELD_OUT = 512
# A small source may have this many, even if that is more than its share of the above.
_ENOUGH_OF_A_SOURCE = 32


@dataclass(frozen=True)
class Split:
    """The samples of each of the three sets, by their numbers."""

    training: list[int]
    validation: list[int]
    """Held out. They choose the checkpoint to export, so the draft looks too good on them."""
    reserved: list[int]
    """Held out, and never read. A benchmark on the training data measures their prompts."""


def _wanted(conversations: int, of_all: int, share: float, least: int) -> int:
    """How many of a source's `conversations` to hold out, in a mix that has `of_all`."""
    most = max(_MOST_HELD_OUT * conversations // of_all, _ENOUGH_OF_A_SOURCE)
    return min(max(round(conversations * share), least), most, conversations - 1)


def split(
    index: SampleIndex, held_out_share: float, ancestors: SeenPrompts, reserves: bool = True
) -> Split:
    """Split the samples by their prompts' keys, so that turns and duplicates stay on one side.

    Each source of a mix has its own held-out conversations, first those that no ancestor of the
    draft has seen. Half of them are reserved, unless `reserves` is off.

    The prompts of a run that has grown are split batch by batch. A later batch only adds to the
    held-out ones, so every prompt stays on its side.
    """
    origins: dict[int, Origin] = {}
    for key, origin in zip(index.keys, index.origins or repeat(Origin()), strict=False):
        origins.setdefault(key, origin)
    if len(origins) < 2:
        raise StepError(
            "bad-data", "the dump holds one distinct conversation; training and its check need two"
        )
    inherited = ancestors.among(origins)
    keys_of: dict[Origin, list[int]] = defaultdict(list)
    for key in sorted(origins, key=lambda key: (key in inherited, key)):
        keys_of[origins[key]].append(key)

    least = 1
    if reserves:
        least = 2
    reserved: set[int] = set()
    validation: set[int] = set()
    conversations, held_out = Counter[str](), Counter[str]()
    for batch in sorted({origin.batch for origin in keys_of}):
        new = {origin.source: keys for origin, keys in keys_of.items() if origin.batch == batch}
        conversations.update({source: len(keys) for source, keys in new.items()})
        for source, keys in new.items():
            before = held_out[source]
            wanted = _wanted(conversations[source], conversations.total(), held_out_share, least)
            chosen = keys[: max(wanted - before, 0)]
            held_out[source] += len(chosen)
            unread = 0
            if reserves:
                unread = held_out[source] // 2 - before // 2
            reserved.update(chosen[:unread])
            validation.update(chosen[unread:])
    if not validation:
        # Each source has a single conversation.
        validation.add(min(origins))

    def samples_of(chosen: set[int]) -> list[int]:
        return [number for number, key in enumerate(index.keys) if key in chosen]

    return Split(
        training=samples_of(origins.keys() - validation - reserved),
        validation=samples_of(validation),
        reserved=samples_of(reserved),
    )
