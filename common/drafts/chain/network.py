"""A draft of one layer that attends to its own keys.

The row at position t pairs the target's states at t with token t+1, and predicts token t+2.
Training and drafting attend differently, so the layer stops before attention and resumes after.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from ..network import RotaryDraftNetwork


class ChainNetwork(RotaryDraftNetwork, ABC):
    @abstractmethod
    def fuse(self, states: Mapping[str, Tensor]) -> Tensor:
        """The target's states, each [..., hidden] -> the first step's hidden state."""

    @abstractmethod
    def attention_input(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """tokens [...], hidden [..., hidden] -> the `inputs` of the methods below."""

    @abstractmethod
    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def finish(self, hidden: Tensor, inputs: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer. Its output is the next step's hidden state."""
