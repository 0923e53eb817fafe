"""Conversations as the target saw them: token ids and loss masks, one JSON object a line."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..errors import StepError
from .messages import Message


@dataclass
class Tokens:
    """`loss_mask[t]` is 1 where the target generated `input_ids[t]`."""

    input_ids: list[int]
    loss_mask: list[int]

    def cut(self, length: int) -> "Tokens":
        return Tokens(self.input_ids[:length], self.loss_mask[:length])


@dataclass
class Conversation:
    """`key` is that of its prompt: see `Prompt.key`."""

    id: int
    key: int
    messages: list[Message] = field(default_factory=list)
    samples: list[Tokens] = field(default_factory=list)

    def supervised_ids(self) -> list[int]:
        return [t for s in self.samples for t in itertools.compress(s.input_ids, s.loss_mask)]

    def add_turn(self, prompt: list[int], answer: list[int]) -> None:
        """A turn extends the last sample only if the target saw exactly that sample before it.

        Where the template rewrote history, by dropping reasoning say, it starts a new one.
        """
        last = self.samples[-1] if self.samples else None
        if last is None or prompt[: len(last.input_ids)] != last.input_ids:
            self.samples.append(last := Tokens([], []))
        last.loss_mask += [0] * (len(prompt) - len(last.input_ids)) + [1] * len(answer)
        last.input_ids = prompt + answer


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
            stream.write(json.dumps(asdict(conversation), separators=(",", ":")) + "\n")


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
