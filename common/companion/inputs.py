"""What a draft takes from a live transformers model, cut off from its gradients."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..errors import StepError
from ..formats.names import FINAL, INPUT_IDS, layer_name
from ..samples.batch import Batch, to_device
from ..targets.config import TargetShape
from ..targets.weights import by_role


def live_tensors(
    model: Any, shape: TargetShape, roles: Collection[str], device: torch.device
) -> dict[str, Tensor]:
    """The model's tensors by role. They share its memory, unless sharded or on another device."""
    named = dict(model.named_parameters(remove_duplicate=False))

    def read(name: str) -> Tensor:
        weight: Tensor = named[name].detach()
        if isinstance(weight, DTensor):
            weight = weight.full_tensor()
        return weight.to(device)

    return by_role(shape, named, read, roles, type(model).__name__)


def _lengths(real: Tensor, position_ids: Tensor | None) -> list[int]:
    """The length of each sample. `real` [batch, tokens] is false for padding.

    A sample starts with each sequence, and wherever a packed sequence's positions start again.
    """
    starts = real.cumsum(1) == 1
    if position_ids is not None:
        starts |= position_ids.cpu() == 0
    return starts[real].cumsum(0).bincount()[1:].tolist()


def batch_of(
    hidden_states: Sequence[Tensor] | None,
    layers: Sequence[int],
    input_ids: Tensor,
    masks: tuple[Tensor, Tensor | None, Tensor | None],
    device: torch.device,
) -> Batch:
    """Lay the target's padded batch end to end, without its padding.

    `masks` are the loss mask, the attention mask and the position ids, each [batch, tokens].
    """
    if not hidden_states:
        raise StepError("bad-argument", "call the target with output_hidden_states=True")
    if max(layers, default=0) >= len(hidden_states) - 1:
        raise StepError(
            "wrong-input", f"the target's output lacks the input of layer {max(layers)}"
        )
    loss_mask, attention_mask, position_ids = masks
    shapes = [x.shape for x in (input_ids, loss_mask, attention_mask) if x is not None]
    if set(shapes) != {hidden_states[0].shape[:2]} or (
        position_ids is not None and position_ids.dim() != 2
    ):
        raise StepError(
            "bad-argument",
            f"ids, masks and positions must be {list(hidden_states[0].shape[:2])}, as the states "
            "are: give them unshifted",
        )
    if attention_mask is None:
        attention_mask = torch.ones(shapes[0])
    real = attention_mask.cpu().bool()
    kept = to_device(real.flatten().nonzero()[:, 0], device)
    named = {layer_name(layer): hidden_states[layer] for layer in layers}
    named |= {FINAL: hidden_states[-1], INPUT_IDS: input_ids}
    tensors = {name: to_device(x.detach(), device).flatten(0, 1)[kept] for name, x in named.items()}
    lengths = _lengths(real, position_ids) or [0]
    return Batch(tensors, lengths, loss_mask.cpu().bool()[real], [{} for _ in lengths])
