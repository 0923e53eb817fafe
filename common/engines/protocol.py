"""What the steps ask of an engine. Everything crosses it as token ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..errors import StepError
from ..formats.results import Tree

if TYPE_CHECKING:
    from torch import Tensor

    from ..speculation import Proposer
    from ..targets.chat import Media

Ticket = TypeVar("Ticket")

REFERENCE_TOKENS = 8


def logits_not_finite(where: str) -> StepError:
    return StepError(
        "logits-not-finite",
        f"the target's logits are not finite (NaN or infinity) {where}. Its checkpoint is damaged, "
        "or its activations overflow in this dtype or quantisation.",
    )


@dataclass(frozen=True)
class Sampling:
    stop_ids: frozenset[int]
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Constraints:
    """What limits the form of an answer. An engine that cannot apply them answers without."""

    settings: Mapping[str, Any]
    """`response_format`, a `tool_choice` that forces a call, or both, as the chat API has them."""
    chat: Mapping[str, Any]
    """The other fields of the chat request, with its messages and any tools."""


@dataclass(frozen=True)
class Request:
    """With its own seed, an answer does not depend on its neighbours in a batch."""

    prompt: list[int]
    max_tokens: int
    seed: int = 0
    sampling: Sampling | None = None
    """In place of the stream's."""
    media: "Media | None" = None
    constraints: Constraints | None = None


@dataclass(frozen=True)
class Speculation:
    """A way to draft. A server reads `method` and `folder`; transformers runs `proposer`."""

    method: str
    length: int
    proposer: "Callable[[], Proposer] | None" = None
    folder: str | None = None
    tree: Tree = field(default_factory=Tree)
    is_whole_model: bool = False
    """`folder` holds the target too, and a server loads it in the target's place."""
    name_in_sglang: str = ""
    """Where that is not `method` in capitals."""
    reads_aux_states: bool = False
    """Whether the draft reads the target's inner states."""
    drafts_blocks: bool = False


@dataclass
class Answer:
    """`gains` holds the tokens that each verification step gave; the prefill is no step."""

    tokens: list[int] = field(default_factory=list)
    gains: list[int] = field(default_factory=list)
    first_token_seconds: float = field(default=0.0, compare=False)
    seconds: float = field(default=0.0, compare=False)
    drafting_seconds: float = field(default=0.0, compare=False)
    """The part of `seconds` that the draft took, where the engine can tell."""
    refusal: str = ""
    """The server's words, if the prompt was too long for it."""
    retokenised: bool = False
    """The server gave only text, so the ids may differ from those that it generated."""
    prompt: list[int] | None = None
    """The ids that a server saw, where it rendered the prompt itself."""
    honoured: frozenset[str] = frozenset()
    """The names of the request's constraints that the engine applied."""


class ChatEncoder(Protocol):
    def encode_chat(self, request: dict[str, Any]) -> list[int]:
        """With the engine's own encoder: for media, or a target that has no chat template."""


class Decoder(ChatEncoder, Protocol):
    hardware: str
    dtype: str
    device: str
    """Where a proposer's weights belong."""
    capacity: int
    """The requests at once that keep it full."""
    speculates_in_batches: bool
    max_length: int
    """Of a prompt with its answer. Known once it is prepared."""

    def prepare(self, speculation: Speculation | None, afresh: bool = False) -> bool:
        """Get ready to draft this way. `afresh` also forgets what earlier answers taught it.

        Tells whether that started a server, which is then cold.
        """

    def stream(
        self,
        take: Callable[[int | None], list[tuple[Ticket, Request]]],
        sampling: Sampling,
        concurrency: int,
        on_tokens: Callable[[int], None],
    ) -> Iterator[tuple[Ticket, Answer]]:
        """Answers as they finish, each with its stop token if it reached one.

        `take` gives up to so many requests, or for None those that are at hand. An answer may
        lead to more of them, so the stream ends only when there are none and none is under way.
        """

    def next_token_scores(self, request: Request) -> dict[int, float]:
        """The target's log-probabilities for its best `REFERENCE_TOKENS` after a prompt.

        Empty if the engine cannot tell them for this request.
        """


class Extractor(ChatEncoder, Protocol):
    max_length: int
    """The longest sample that it takes."""

    def extract(
        self,
        samples: Sequence[list[int]],
        layers: Sequence[int],
        batch_tokens: int,
        media: "Mapping[int, Media] | None" = None,
    ) -> Iterator[tuple[int, dict[str, "Tensor"]]]:
        """In any order: a sample's number, and its layer and final states [tokens, hidden]."""

    def reference(
        self, tokens: list[int], media: "Media | None" = None
    ) -> tuple["Tensor", list["Tensor"]]:
        """For the last token, by another route than `extract`: the target's log-probabilities of
        the next [vocabulary], of which at least the best `REFERENCE_TOKENS` are finite, and each
        layer's input [hidden], if the engine can tell them."""
