"""Which samples train, which choose the best checkpoint, and which are left for the benchmark."""

from dataclasses import dataclass

from ..errors import StepError
from ..formats.seen import SeenPrompts
from ..samples.batch import SampleIndex

_MOST_HELD_OUT = 512


@dataclass(frozen=True)
class Split:
    """The samples of each of the three sets, by their numbers."""

    training: list[int]
    validation: list[int]
    """Held out. They choose the checkpoint to export, so the draft looks too good on them."""
    reserved: list[int]
    """Held out, and never read. A benchmark on the training data measures their prompts."""


def split(
    index: SampleIndex, held_out_share: float, ancestors: SeenPrompts, reserves: bool = True
) -> Split:
    """Split the samples by their prompts' keys, so that turns and duplicates stay on one side.

    Conversations that no ancestor of the draft has seen are held out first. Half of the held-out
    ones are reserved, unless `reserves` is off.
    """
    inherited = ancestors.among(index.keys)
    keys = sorted(set(index.keys), key=lambda key: (key in inherited, key))
    if len(keys) < 2:
        raise StepError(
            "bad-data", "the dump holds one distinct conversation; training and its check need two"
        )
    least, reserved = 1, 0
    if reserves:
        least = 2
    count = min(max(round(len(keys) * held_out_share), least), _MOST_HELD_OUT, len(keys) - 1)
    if reserves:
        reserved = count // 2

    def samples_of(chosen: list[int]) -> list[int]:
        wanted = set(chosen)
        return [number for number, key in enumerate(index.keys) if key in wanted]

    return Split(
        training=samples_of(keys[count:]),
        validation=samples_of(keys[reserved:count]),
        reserved=samples_of(keys[:reserved]),
    )
