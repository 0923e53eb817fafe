"""Conversations as token ids with loss masks: their parts on disk, and what truncation costs."""

import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..errors import StepError
from ..prompts.content import Message, media_in


@dataclass
class Tokens:
    """A sample's token ids. `loss_mask[t]` is 1 where the target generated `input_ids[t]`."""

    input_ids: list[int]
    loss_mask: list[int]
    asked: list[int] = field(default_factory=list)
    """With media: for each answer, the number of messages before it, or 0 if those have none."""

    @property
    def answer_starts(self) -> list[int]:
        pairs = enumerate(itertools.pairwise([0, *self.loss_mask]))
        return [at for at, (before, bit) in pairs if bit and not before]

    def cut(self, length: int, placeholders: Collection[int] = ()) -> "Tokens":
        """The sample, cut to `length` or less so that it ends in an answer, never in an image.

        A placeholder that the target generated carries no loss. Beside real media it would claim
        some of their features, so there the sample ends before it.
        """
        ids, mask = self.input_ids[:length], self.loss_mask[:length]
        for at in [at for at, token in enumerate(ids) if mask[at] and token in placeholders]:
            mask[at] = 0
            if self.asked:
                del mask[at:]
                break
        end = max((at + 1 for at, bit in enumerate(mask) if bit), default=0)
        kept = Tokens(ids[:end], mask[:end])
        kept.asked = self.asked[: len(kept.answer_starts)]
        return kept


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens, or characters, the two have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _starts_with(ids: list[int], prefix: list[int]) -> bool:
    return ids[: len(prefix)] == prefix


@dataclass
class Conversation:
    """A conversation's messages and its samples. `id` and `key` are those of its `Prompt`."""

    id: int
    key: int
    messages: list[Message] = field(default_factory=list)
    samples: list[Tokens] = field(default_factory=list)
    source: str = ""
    """In a mix: the name of its prompt's source."""

    def supervised_ids(self) -> list[int]:
        return [t for s in self.samples for t in itertools.compress(s.input_ids, s.loss_mask)]

    def add_turn(self, prompt: list[int], answer: list[int], asked: int = 0) -> None:
        """Add the tokens that the target saw and generated in one turn.

        The turn extends the last sample only if the target saw exactly that sample before it.
        Where the template rewrote history, by dropping reasoning say, it starts a new one.
        `asked` is the number of messages that `prompt` renders.
        """
        if not self.samples or not _starts_with(prompt, self.samples[-1].input_ids):
            self.samples.append(Tokens([], []))
        last = self.samples[-1]
        last.loss_mask += [0] * (len(prompt) - len(last.input_ids)) + [1] * len(answer)
        last.input_ids = prompt + answer
        if media_in(self.messages[:asked]):
            # Its earlier answers followed no media.
            last.asked += [0] * (len(last.answer_starts) - 1 - len(last.asked)) + [asked]

    def extend(self, between: list[int], answer: list[int]) -> None:
        """Add a turn to the last sample, after the tokens `between` its last answer and this."""
        last = self.samples[-1]
        last.input_ids += between + answer
        last.loss_mask += [0] * len(between) + [1] * len(answer)


def count_tokens(samples: Iterable[Tokens]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sample in samples:
        counts.update(
            samples=1, tokens=len(sample.input_ids), supervised_tokens=sum(sample.loss_mask)
        )
    return counts


def write_conversations(path: Path, conversations: Iterable[Conversation]) -> None:
    with path.open("w", encoding="utf-8") as stream:
        for conversation in conversations:
            stored = asdict(conversation)
            stored["samples"] = [{k: v for k, v in s.items() if v} for s in stored["samples"]]
            if not conversation.source:
                del stored["source"]
            stream.write(json.dumps(stored, separators=(",", ":")) + "\n")


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            try:
                stored = json.loads(line)
                samples = [Tokens(**sample) for sample in stored.pop("samples")]
                conversations.append(Conversation(**stored, samples=samples))
            except (ValueError, KeyError, TypeError) as error:
                raise StepError(
                    "damaged-output", f"{path}:{number} is not a stored conversation: {error}"
                ) from None
    return conversations


def enforce_share(lost: int, kept: int, most: float, limit: str, allowance: str) -> None:
    """Fail if truncation loses more than the share `most` of the supervised tokens.

    `limit` names the option to raise, with its value, and `allowance` the option that is `most`.
    """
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
