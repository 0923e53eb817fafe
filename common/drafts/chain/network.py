"""A draft of one layer that attends to its own keys.

Its input at position t pairs the target's states at t with token t+1, and predicts token t+2.
Training and drafting attend differently, so the layer stops before attention and resumes after.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from ..network import RotaryDraftNetwork


class ChainNetwork(RotaryDraftNetwork, ABC):
    """The layer in pieces. Heads are [..., heads, tokens, head size]."""

    @abstractmethod
    def fuse(self, states: Mapping[str, Tensor]) -> Tensor:
        """Make the hidden state for depth 0 from the target's states, each [..., hidden]."""

    @abstractmethod
    def attention_input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Join tokens [...] and hidden [..., hidden] into the `inputs` of the methods below."""

    def context_input(self, tokens: Tensor, hidden: Tensor, text_positions: Tensor) -> Tensor:
        """The `attention_input` at depth 0, where a network may treat some positions apart."""
        return self.attention_input(tokens, hidden)

    @abstractmethod
    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """The query heads, after rope."""

    @abstractmethod
    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The key heads after rope, and the value heads."""

    @abstractmethod
    def finish(self, hidden: Tensor, inputs: Tensor, attended: Tensor) -> Tensor:
        """Run the rest of the layer. Its output [..., hidden] is fed back at the next depth."""
