"""The names of a sample's per-token tensors, shared by engines, stores and drafts."""

INPUT_IDS = "input_ids"
LOSS_MASK = "loss_mask"
FINAL = "final"

INT8_BLOCK = 32
"""The channels that share a scale in an int8 store."""


def layer_name(layer: int) -> str:
    """The residual stream that enters `layer`. The number of layers names what leaves the last."""
    return f"layer_{layer}"
