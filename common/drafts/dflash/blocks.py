"""Many blocks of a batch at once, each as it runs when drafting.

The block anchored at row a sees the target's states of its own sample before a, and itself.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...formats.names import INPUT_IDS, POSITIONS
from ...samples.batch import Batch, to_device
from ..attention.layout import Layout
from ..attention.merged import attend
from .model import DflashModel, KeysAndValues


@dataclass(frozen=True)
class Blocks:
    """Worked out on the host, without a sync."""

    anchors: Tensor
    """[blocks]: the row of each block's first token, ascending."""
    predicted: Tensor
    """[drafted, blocks]: the row of the token that each mask predicts."""
    supervised: Tensor
    """[drafted, blocks]: whether that token is still of the anchor's answer."""
    stand_for: Tensor
    """[blocks]: how many of its sample's possible blocks each one stands for."""

    @classmethod
    def of(cls, batch: Batch, drafted: int, most: int | None = None) -> "Blocks":
        """Wherever a server might draft, or `most` of those places in each sample.

        They are drawn at random for training, and spread evenly where no gradient is taken.
        """
        after, mask = batch.tokens_after(), batch.loss_mask
        possible = mask & mask.roll(-1) & (after > 0) & (batch.positions() > 0)
        chosen, shares = [], []
        for rows in torch.arange(len(mask)).split(batch.lengths):
            rows = rows[possible[rows]]
            count = min(len(rows), most or len(rows))
            picks = torch.arange(count) * len(rows) // max(count, 1)
            if count < len(rows) and torch.is_grad_enabled():
                picks = torch.randperm(len(rows))[:count].sort().values
            chosen.append(rows[picks])
            shares.append(torch.full((count,), len(rows) / max(count, 1)))
        anchors, ahead = torch.cat(chosen), torch.arange(1, drafted + 1)[:, None]
        predicted = anchors + torch.minimum(ahead, after[anchors])
        supervised = (mask[predicted] & (ahead <= after[anchors])).cumprod(0).bool()
        return cls(anchors, predicted, supervised, torch.cat(shares))


def run_blocks(model: DflashModel, batch: Batch, blocks: Blocks) -> Tensor:
    """[drafted, blocks, hidden]"""
    tokens = batch.tensors[INPUT_IDS]
    layout = Layout(batch.lengths, blocks.anchors - 1, tokens.device)
    indices = to_device(batch.positions(), tokens.device)
    positions = model.positions(indices, batch.tensors.get(POSITIONS))
    context = model.context(batch.tensors, positions)

    def attention(layer: int, queries: Tensor, own: KeysAndValues) -> Tensor:
        # All of a block's queries see the same keys, so they pass for further heads of one query.
        keys, values = (each.permute(2, 1, 0, 3) for each in own)
        as_heads = queries.permute(1, 2, 0, 3).flatten(0, 1)
        attended = attend(as_heads, context[layer], list(zip(keys, values, strict=True)), layout)
        return torch.unflatten(attended, 0, queries.shape[1:3]).permute(2, 0, 1, 3)

    last = layout.device_rows
    drafted = len(blocks.predicted)
    return model.blocks(tokens[last + 1], positions[last] + 1, drafted, attention).transpose(0, 1)
