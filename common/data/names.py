"""The names of a sample's per-token tensors, shared by engines, stores and drafts."""

INPUT_IDS = "input_ids"
LOSS_MASK = "loss_mask"
FINAL = "final"
POSITIONS = "position_ids"
"""[tokens, 3]: an M-RoPE target's time, height and width. Other targets have none."""

INT8_BLOCK = 32
"""The channels that share a scale in an int8 store."""


def layer_name(layer: int) -> str:
    """The residual stream that enters `layer`. The number of layers names what leaves the last."""
    return f"layer_{layer}"
