"""The size of recurrent blocks: Mamba, a gated delta net, and other linear attention.

Such a block keeps a state of fixed size for each sequence, in place of a KV cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .config import TargetShape
from .layer_counts import LayerCounts, number


@dataclass(frozen=True)
class RecurrentBlock:
    parameters: int
    state_bytes: int
    """For one sequence, in the types that vLLM chooses by default."""


def _state_bytes(text: Mapping[str, Any], channels: int, state: int, state_width: int = 2) -> int:
    """The convolution's last inputs, [channels, kernel - 1] in 16 bits, and `state` values."""
    kernels = ("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache")
    if "float32" in (text.get("mamba_ssm_dtype"), text.get("mamba_ssm_cache_dtype")):
        state_width = 4
    return 2 * channels * ((number(text, *kernels) or 4) - 1) + state_width * state


def _gated_delta_net(text: Mapping[str, Any], hidden: int) -> RecurrentBlock:
    """Qwen3-Next's and Qwen3.5's. Its state is [value heads, value size, key size]."""
    key_size = number(text, "linear_key_head_dim")
    keys = number(text, "linear_num_key_heads") * key_size
    values = number(text, "linear_num_value_heads") * number(text, "linear_value_head_dim")
    # Queries and keys; then values, their gate and the output.
    parameters = hidden * (2 * keys + 3 * values)
    return RecurrentBlock(parameters, _state_bytes(text, 2 * keys + values, values * key_size))


def _delta_attention(text: Mapping[str, Any], hidden: int) -> RecurrentBlock:
    """Kimi's. Its state is [heads, head size, head size], in 32 bits."""
    own = text["linear_attn_config"]
    head_size = number(own, "head_dim")
    width = number(own, "num_heads") * head_size
    projections = 4
    if own.get("use_full_rank_gate"):
        projections = 5
    state_bytes = _state_bytes(text, 3 * width, width * head_size, state_width=4)
    return RecurrentBlock(projections * hidden * width, state_bytes)


def _mamba(text: Mapping[str, Any], hidden: int, state_size: int) -> RecurrentBlock:
    """Mamba and Mamba-2. The state is [inner size, state size]."""
    inner = (
        number(text, "mamba_d_ssm")
        or number(text, "mamba_num_heads") * number(text, "mamba_head_dim")
        or (number(text, "mamba_expand", "expand") or 2) * hidden
    )
    # Mamba-2 passes its matrices B and C through the projection and the convolution too.
    channels = inner + 2 * number(text, "mamba_n_groups", "n_groups", "mamba_ngroups") * state_size
    state_width = 2
    if text.get("model_type") == "nemotron_h" and "mamba_ssm_cache_dtype" not in text:
        state_width = 4
    state_bytes = _state_bytes(text, channels, inner * state_size, state_width)
    return RecurrentBlock(hidden * (channels + 2 * inner), state_bytes)


def recurrent_block(shape: TargetShape) -> RecurrentBlock:
    """The block of a target that has recurrent layers."""
    text, hidden = shape.text, shape.hidden_size
    if number(text, "linear_num_value_heads"):
        return _gated_delta_net(text, hidden)
    if isinstance(text.get("linear_attn_config"), Mapping):
        return _delta_attention(text, hidden)
    state_size = number(text, "mamba_d_state", "ssm_state_size", "state_size")
    if state_size:
        return _mamba(text, hidden, state_size)
    if number(text, "conv_L_cache"):
        # LFM2's block is a gated convolution, with no state but its last inputs.
        return RecurrentBlock(4 * hidden**2, _state_bytes(text, hidden, 0))
    # Linear attention on the model's own heads, with an output gate, as in MiniMax-M1.
    width = shape.attention_heads * shape.head_size
    return RecurrentBlock(5 * hidden * width, _state_bytes(text, 0, width * shape.head_size))


@dataclass(frozen=True)
class RecurrentState:
    """What the recurrent layers of a hybrid model keep for each sequence."""

    layers: int
    attention_layers: int
    mb: float
    """The state of one sequence in one layer."""

    @classmethod
    def of(cls, shape: TargetShape) -> "RecurrentState | None":
        """None for a model with no recurrent layer."""
        layers = LayerCounts.of(shape)
        if layers.recurrent < 1:
            return None
        return cls(layers.recurrent, layers.attention, recurrent_block(shape).state_bytes / 1e6)

    @classmethod
    def of_qwen3_5(cls, layers: int, attention_heads: int) -> "RecurrentState":
        """For want of its config: the proportions that Qwen3.5 has in all published sizes."""
        text = {
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 2 * attention_heads,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "mamba_ssm_dtype": "float32",
        }
        state_bytes = _gated_delta_net(text, hidden=0).state_bytes
        return cls(layers - layers // 4, layers // 4, state_bytes / 1e6)

    @property
    def sequence_gb(self) -> float:
        return self.layers * self.mb / 1e3

    @property
    def block_gb(self) -> float:
        """One block of vLLM's cache, which needs a block for each of `--max-num-seqs` to start.

        vLLM cuts the layers of each kind into groups of one size, that of the rarer kind unless the
        two are close. A block has a page for each layer of a group, as large as one state.
        """
        fewer, more = sorted((self.layers, self.attention_layers or self.layers))
        group_size = fewer
        if more < 1.5 * fewer:
            group_size = more
        return group_size * self.mb / 1e3
