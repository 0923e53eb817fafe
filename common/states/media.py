"""Pair stored token ids with their media again, and count those that no longer fit.

The ids are always those that the query's engine saw. Another processor may write other text around
a placeholder, which does no harm. If it gives other placeholders, the sample is dropped.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from torch import Tensor

from ..errors import BrokenRowError, StepError
from ..formats.conversations import Conversation, Tokens, shared_length
from ..formats.names import POSITIONS
from ..notices import warn
from ..targets.chat import Chat, Media
from ..targets.processor import media_positions, position_rule, text_positions
from ..targets.target import Target

_SHOWN_SAMPLES, _SHOWN_TOKENS = 10, 3
_DROPPED, _HARMLESS = "samples_mismatched", "samples_rendered_differently"


@dataclass(frozen=True)
class Prepared:
    """A sample that is ready for the engine, with the tensors to store beside its states."""

    owner: Conversation
    tokens: Tokens
    media: Media | None = None
    per_token: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Tensor] = field(default_factory=dict)


class MediaCheck:
    """Prepares samples, and drops those whose media no longer fit their stored ids.

    `chat` is called only when a sample has media, so a dump of text needs no template.
    """

    def __init__(self, target: Target, chat: Callable[[], Chat], max_share: float) -> None:
        self._target, self._chat, self._max_share = target, chat, max_share
        self._rule = cache(lambda: position_rule(target.skeleton()))
        self.placeholders = frozenset(target.shape.placeholders.values())
        self._seen, self._first = Counter[str](), ""

    def _difference(self, sample: Tokens, rendered: list[int]) -> str:
        """Where the stored prompt differs from the one rendered now. Empty if nowhere."""
        at = shared_length(sample.input_ids, rendered)
        if at >= min(len(rendered), sample.answer_starts[-1]):
            return ""
        stored, now = (
            self._target.tokenizer.convert_ids_to_tokens(ids[at : at + _SHOWN_TOKENS])
            for ids in (sample.input_ids, rendered)
        )
        return f"its ids first differ at position {at}: {stored} stored, and {now} rendered now"

    def _note(self, kind: str, owner: Conversation, text: str, counts: Counter[str]) -> None:
        counts[kind] += 1
        self._seen[kind] += 1
        if self._seen[kind] <= _SHOWN_SAMPLES:
            outcome = "the stored ids are used"
            if kind == _DROPPED:
                outcome = "sample skipped"
            warn(f"conversation {owner.id}: {text}; {outcome}")
        if kind == _DROPPED:
            self._first = self._first or f"conversation {owner.id}: {text}"

    def _with_media(self, owner: Conversation, sample: Tokens, counts: Counter[str]) -> Prepared:
        chat, ids = self._chat(), sample.input_ids
        media = Media(owner.messages[: sample.asked[-1]], chat)
        processed = media.processed()
        stored, own = ([t for t in each if t in chat.placeholders] for each in (ids, processed.ids))
        if stored != own:
            counted = f"it has {len(stored)} placeholders, and its media now make {len(own)}"
            raise BrokenRowError(f"{self._difference(sample, processed.ids)}: {counted}")
        if not chat.is_served:
            differs = self._difference(sample, processed.ids)
        else:
            differs = self._difference(sample, media.rendered)
            try:
                media.collapsed(ids)
            except BrokenRowError as error:
                raise BrokenRowError(f"{differs}: {error}") from None
        if differs:
            self._note(_HARMLESS, owner, differs, counts)
        per_token = self._text_only(owner, sample).per_token
        if per_token and self._rule():
            per_token = {POSITIONS: media_positions(self._rule(), ids, processed)}
        return Prepared(owner, sample, media, per_token, processed.metadata)

    def _text_only(self, owner: Conversation, sample: Tokens) -> Prepared:
        per_token = {}
        if self._target.shape.has_mrope:
            per_token[POSITIONS] = text_positions(len(sample.input_ids))
        return Prepared(owner, sample, None, per_token)

    def prepare(
        self, samples: Sequence[tuple[Conversation, Tokens]]
    ) -> tuple[list[Prepared], Counter[str]]:
        prepared, counts = [], Counter[str]()
        for owner, sample in samples:
            if not any(sample.asked):
                prepared.append(self._text_only(owner, sample))
                continue
            self._seen["media"] += 1
            try:
                prepared.append(self._with_media(owner, sample, counts))
                counts["samples_with_media"] += 1
            except BrokenRowError as error:
                self._note(_DROPPED, owner, str(error), counts)
        dropped, seen = self._seen[_DROPPED], self._seen["media"]
        if dropped > max(self._max_share * seen, bool(self._max_share)):
            raise StepError(
                "media-mismatch",
                f"{dropped} of {seen} samples with media do not fit their stored token ids, and "
                f"--max-broken-share allows {self._max_share:.0%}. The first is {self._first}",
            )
        return prepared, counts
