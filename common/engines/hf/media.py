"""What a forward pass needs beyond its tokens, where some rows hold media."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...targets.chat import Media
from ...targets.processor import media_positions, position_rule, text_positions


@dataclass(frozen=True)
class MediaInputs:
    arguments: dict[str, Tensor]
    positions: Tensor | None
    """[batch, tokens, 3], for an M-RoPE target."""

    def for_model(self) -> dict[str, Tensor]:
        if self.positions is None:
            own = {}
        else:
            own = {"position_ids": self.positions.permute(2, 0, 1)}
        return self.arguments | own


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Along the first axis. The others get zeros, which is how processors pad a batch."""
    sizes = [max(size) for size in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        missing = [size - own for size, own in zip(sizes, tensor.shape, strict=True)]
        return functional.pad(tensor, [n for lack in missing[:0:-1] for n in (0, lack)])

    return torch.cat(list(map(padded, tensors)))


def media_inputs(
    model: Any, rows: Sequence[list[int]], media: Sequence[Media | None], left: bool
) -> MediaInputs | None:
    """Padded as `padded` pads the rows. None if they are all text."""
    shown = {number: each.processed() for number, each in enumerate(media) if each}
    if not shown:
        return None
    width, rule = max(map(len, rows)), position_rule(model)
    arguments: dict[str, Tensor] = {}
    for name in {name for each in shown.values() for name in each.tensors}:
        joined = _joined([each.tensors[name] for each in shown.values() if name in each.tensors])
        arguments[name] = joined.to(model.dtype) if joined.is_floating_point() else joined
    positions = torch.zeros(len(rows), width, 3, dtype=torch.int64)
    for number, ids in enumerate(rows):
        place = number, slice(width - len(ids), None) if left else slice(len(ids))
        positions[place] = text_positions(len(ids))
        processed = shown.get(number)
        if processed:
            for name, values in processed.per_token_of(ids).items():
                arguments.setdefault(name, values.new_zeros(len(rows), width))[place] = values
            if rule:
                positions[place] = media_positions(rule, ids, processed)
    moved = {name: tensor.to(model.device) for name, tensor in arguments.items()}
    return MediaInputs(moved, positions.to(model.device) if rule else None)
