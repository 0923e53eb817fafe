"""What the steps ask of an engine. Everything crosses it as token ids."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torch import Tensor

from ..speculation import Proposer


@dataclass(frozen=True)
class Request:
    """With its own seed, an answer does not depend on its neighbours in a batch."""

    prompt: list[int]
    max_tokens: int
    seed: int = 0


@dataclass(frozen=True)
class Sampling:
    stop_ids: frozenset[int]
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Speculation:
    """A way to draft. An engine that serves drafts itself reads `method` and `folder`."""

    method: str
    length: int
    proposer: Callable[[], Proposer]
    folder: Path | None = None


@dataclass
class Answer:
    """`gains` holds the tokens that each verification step gave; the prefill is no step."""

    tokens: list[int] = field(default_factory=list)
    gains: list[int] = field(default_factory=list)


class Engine(Protocol):
    hardware: str
    dtype: str
    device: str
    """Where a proposer's weights belong."""

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        concurrency: int,
        speculation: Speculation | None = None,
        on_tokens: Callable[[int], None] | None = None,
    ) -> list[Answer]:
        """Answers in the order of `requests`, each with its stop token if it reached one."""

    def extract(
        self, samples: Sequence[list[int]], layers: Sequence[int], batch_tokens: int
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """In any order: a sample's number, and its layer and final states [tokens, hidden]."""

    def reference(self, tokens: list[int]) -> tuple[Tensor, list[Tensor]]:
        """For the last token, by another route than `extract`: the target's log-probabilities of
        the next [vocabulary], and each layer's input [hidden], if the engine can tell them."""
