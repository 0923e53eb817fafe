"""The names of a sample's tensors and of training's files, which several packages share."""

import re
from collections.abc import Iterable

INPUT_IDS = "input_ids"
LOSS_MASK = "loss_mask"
FINAL = "final"
POSITIONS = "position_ids"
"""[tokens, 3]: an M-RoPE target's time, height and width. Other targets have none."""

METRICS = "metrics.jsonl"
CHECKPOINTS, CHECKPOINT_STATE = "checkpoints", "state.json"
CHECKPOINT_TENSORS = ("model.safetensors", "optimizer.safetensors")

INT8_BLOCK = 32
"""The channels that share a scale in an int8 store."""


def layer_name(layer: int) -> str:
    """The residual stream that enters `layer`. The number of layers names what leaves the last."""
    return f"layer_{layer}"


def as_input_ids(listed: str) -> list[int]:
    """From layers as Model-Optimizer lists them, by their outputs, to our count by their inputs.

    What leaves layer n enters layer n + 1, so `1,14,26` gives [2, 15, 27].
    """
    return sorted({int(number) + 1 for number in re.findall(r"[0-9]{1,9}", listed)})


def as_output_ids(layers: Iterable[int]) -> list[int]:
    """The reverse: from layers that are counted by their inputs, to the count by outputs."""
    return [layer - 1 for layer in layers]
