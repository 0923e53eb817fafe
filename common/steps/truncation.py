"""Refuse data that a length limit would largely cut away. With reasoning, it cuts the answers."""

from collections.abc import Iterable

from ..data.conversations import Conversation
from ..errors import StepError


def enforce_share(lost: int, kept: int, most: float, limit: str, allowance: str) -> None:
    """`limit` names the option to raise, with its value, and `allowance` the one that is `most`."""
    if lost > most * (lost + kept):
        raise StepError(
            "too-much-truncated",
            f"truncation drops {lost / (lost + kept):.0%} of the supervised tokens, and "
            f"{allowance} allows {most:.0%}. Raise {limit}.",
        )


def check_length(conversations: Iterable[Conversation], length: int, most: float) -> None:
    lost = kept = longest = 0
    for sample in (sample for each in conversations for sample in each.samples):
        lost, kept = lost + sum(sample.loss_mask[length:]), kept + sum(sample.loss_mask[:length])
        longest = max(longest, len(sample.loss_mask))
    limit = f"--max-seq-len from {length}; samples have up to {longest} tokens"
    enforce_share(lost, kept, most, limit, "--max-truncated-share")
