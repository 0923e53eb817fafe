"""Training-time test: from every anchor at once, run the draft as it runs when drafting.

At step s, the anchor at position t takes token t+1+s and its own last output, stands at position
t+s, and predicts token t+2+s. It sees the first step's keys up to t, and its own later keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import StepError
from ...formats.names import INPUT_IDS, POSITIONS
from ...samples.batch import Batch, to_device
from ..attention.layout import Layout
from ..attention.merged import attend
from .network import ChainNetwork


@dataclass(frozen=True)
class Anchors:
    """The anchors of a batch: the positions to draft from, which are those that reach a loss.

    They are worked out on the host, so that no step waits for the GPU.
    """

    rows: Tensor
    """[anchors]: the index of each among the batch's tokens."""
    predicted: Tensor
    """[steps, anchors]: the index of the token that each step predicts."""
    supervised: Tensor
    """[steps, anchors]: whether that token exists in the anchor's sample, and carries loss."""

    @classmethod
    def of(cls, batch: Batch, steps: int) -> "Anchors":
        ahead = torch.arange(2, steps + 2)[:, None]
        after = batch.tokens_after()
        predicted = torch.arange(len(after)) + torch.minimum(ahead, after)
        supervised = batch.loss_mask[predicted] & (ahead <= after)
        needed = supervised.any(0)
        rows = needed.nonzero()[:, 0]
        return cls(rows, predicted[:, rows], supervised[:, rows])

    def by_token(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the tokens that carry loss [tokens], and for each step [steps, tokens]:
        the anchor that predicts that token, and whether there is one."""
        steps, anchors = self.supervised.nonzero().T
        tokens, places = self.predicted[steps, anchors].unique(return_inverse=True)
        anchor_of = torch.full((len(self.predicted), len(tokens)), -1)
        anchor_of[steps, places] = anchors
        return tokens, anchor_of.clamp(min=0), anchor_of >= 0


def check_alignment() -> None:
    """Fail unless the loss mask is shifted with the labels.

    A mask that is off by one keeps its count of tokens, and would show only as a weaker draft.
    """
    mask = torch.tensor([False, False, False, True, True, False])
    anchors = Anchors.of(Batch({}, [len(mask)], mask, [{}]), steps=2)
    trained = [anchors.rows[step].tolist() for step in anchors.supervised]
    if trained != [[1, 2], [0, 1]]:
        raise StepError(
            "mask-misaligned", f"the loss mask is not shifted with the labels: {trained}"
        )


def unroll(model: ChainNetwork, batch: Batch, anchors: Anchors) -> Iterator[Tensor]:
    """Run the draft for one step after another, and yield each one's output [anchors, hidden]."""
    tokens = batch.tensors[INPUT_IDS]
    layout = Layout(batch.lengths, anchors.rows, tokens.device)
    predicted = to_device(anchors.predicted, tokens.device)
    indices = to_device(batch.positions(), tokens.device)
    positions = model.positions(indices, batch.tensors.get(POSITIONS))
    hidden = model.fuse(batch.tensors)
    # A sample's last row gets its neighbour's token here, and no anchor reaches that far.
    inputs = model.attention_input(tokens.roll(-1), hidden)
    context, own = model.keys_and_values(inputs, positions), []
    hidden, inputs, positions = (
        x.index_select(0, layout.device_rows) for x in (hidden, inputs, positions)
    )
    for step in range(len(predicted)):
        if step:
            inputs = model.attention_input(tokens[predicted[step - 1]], hidden)
            own.append(model.keys_and_values(inputs, positions + step))
        attended = attend(model.queries(inputs, positions + step), context, own, layout)
        hidden = model.finish(hidden, inputs, attended)
        yield hidden
