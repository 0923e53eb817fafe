"""How a checkpoint says that it is quantised, and the arithmetic that undoes the usual formats.

A weight that cannot be restored for certain is refused. Read without its scale, it would give
hidden states that look fine and mean nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import StepError
from .config import text_config

MODELOPT_FILE = "hf_quant_config.json"
PLAIN_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool)
"""The types in which a tensor means what it holds."""
_BYTE_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_USUAL_BLOCK = 128
# It gives a block of zeros a scale that is not zero.
_LEAST_MAGNITUDE = 1e-12
# The magnitudes of a 4-bit float (E2M1), by its three low bits. The fourth bit is the sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NVFP4_BLOCK = 16

ACTIVATION_SCALES = frozenset(
    {
        *("input_scale", "input_global_scale", "input_zero_point", "output_scale"),
        *("activation_scale", "qscale_act"),
        *("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale"),
    }
)
"""The endings of tensors that quantise activations or the KV cache. Weights need none of them."""


def refusal(checkpoint: str, reason: str) -> StepError:
    return StepError(
        "quantised-checkpoint",
        f"cannot read the quantised checkpoint {checkpoint}: {reason}. Use its unquantised model. "
        "As train_model, that serves the dump and the training alone.",
    )


def scheme_of(config: Mapping[str, Any], modelopt: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, which is empty if it states none.

    `modelopt` is the content of `hf_quant_config.json`, where Model Optimizer's older
    checkpoints have their only statement.
    """
    scheme = dict(
        config.get("quantization_config") or text_config(config).get("quantization_config") or {}
    )
    if not scheme and modelopt:
        scheme = dict(modelopt.get("quantization", modelopt))
    if "quant_algo" in scheme:
        scheme.setdefault("quant_method", "modelopt")
    return scheme


def _multipliers(scale: Tensor) -> Tensor:
    """Scales in fp32. One that is stored as a byte is the exponent e of 2^(e - 127)."""
    if scale.dtype == torch.uint8:
        return torch.exp2(scale.float() - 127)
    return scale.float()


def _for_each_weight(values: Tensor, shape: Sequence[int], block: Sequence[int] | None) -> Tensor:
    """Spread scales or zero points, so that they broadcast over weights [..., rows, columns].

    There is one value for the tensor, for each row, or for each block. `block` is the size
    [rows, columns] of a block, if the config states it.
    """
    if values.numel() == 1:
        return values.reshape(())
    if values.dim() == 4 and len(shape) == 2 and values.shape[1] == values.shape[3] == 1:
        # Model Optimizer stores those of blocks as [row blocks, 1, column blocks, 1].
        values = values[:, 0, :, 0]
    if values.shape == tuple(shape[:-1]):
        return values[..., None]
    if values.dim() != len(shape) or values.shape[:-2] != tuple(shape[:-2]):
        raise ValueError(f"has {list(values.shape)} scales for {list(shape)} weights")
    for axis in (-2, -1):
        size, count = shape[axis], values.shape[axis]
        if count == 1:
            continue
        # The last block may be cut short, so the count alone does not tell the length.
        lengths = [_USUAL_BLOCK, max(size // count, 1)]
        if block:
            lengths.insert(0, block[axis])
        fitting = [length for length in lengths if math.ceil(size / length) == count]
        if not fitting:
            raise ValueError(f"has {count} scales along an axis of {size} weights")
        values = values.repeat_interleave(fitting[0], axis).narrow(axis, 0, size)
    return values


def _nvfp4(packed: Tensor, scale: Tensor, global_scale: Tensor) -> Tensor:
    """Bytes [rows, columns / 2] -> fp32 [rows, columns]. The low four bits come first.

    weight = fp4 value · the scale of its 16 columns · the scale of the tensor
    """
    rows, columns = packed.shape[0], 2 * packed.shape[-1]
    fits = scale.shape == (rows, columns // _NVFP4_BLOCK) and global_scale.numel() == 1
    if not fits or scale.dtype != torch.float8_e4m3fn:
        raise ValueError("is packed in another way than NVFP4")
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).view(rows, -1, _NVFP4_BLOCK)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    return values.mul_(scale.float()[..., None] * global_scale.float()).view(rows, columns)


def dequantised(
    weight: Tensor, companions: Mapping[str, Tensor], block: Sequence[int] | None
) -> Tensor:
    """The fp32 values of a quantised weight. A ValueError says why they cannot be had.

    `companions` are the tensors that belong to it, by their endings, such as `weight_scale`.
    Every one must be understood, since it may change what the weight means.
    """
    endings = set(companions)
    if weight.dtype == torch.uint8 and endings == {"weight_scale", "weight_scale_2"}:
        return _nvfp4(weight, companions["weight_scale"], companions["weight_scale_2"])
    if weight.dtype not in _BYTE_TYPES:
        raise ValueError(f"is packed as {weight.dtype} in a format that we do not unpack")
    # Despite its name, `weight_scale_inv` multiplies the stored values too.
    scales = sorted(endings & {"weight_scale", "weight_scale_inv", "scale", "qscale_weight"})
    unknown = sorted(endings - {*scales[:1], "weight_zero_point"})
    if unknown:
        raise ValueError(f"comes with {unknown[0]}, which we cannot apply")
    if not scales:
        raise ValueError(f"is {weight.dtype} and has no scale")
    values = weight.float()
    if "weight_zero_point" in endings:
        values -= _for_each_weight(companions["weight_zero_point"].float(), weight.shape, block)
    return values.mul_(_for_each_weight(_multipliers(companions[scales[0]]), weight.shape, block))


def in_fp8(
    weight: Tensor, scales: Sequence[int], block: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    """Quantise a weight [rows, columns]. Gives its FP8 values, and scales of the shape `scales`.

    The scales are powers of two. That costs a float format no precision, suits the kernels that
    take only such scales, and leaves a weight unchanged that has been through it before.
    """
    count = math.prod(scales)
    numbers = torch.arange(count, device=weight.device).view(tuple(scales))
    # [rows, columns]: the number of the scale that each weight has.
    owner = _for_each_weight(numbers, weight.shape, block).expand(weight.shape)
    largest = weight.new_full((count,), _LEAST_MAGNITUDE, dtype=torch.float32)
    largest.scatter_reduce_(0, owner.flatten(), weight.float().abs().flatten(), "amax")
    scale = torch.exp2(torch.log2(largest / torch.finfo(torch.float8_e4m3fn).max).ceil())
    return (weight.float() / scale[owner]).to(torch.float8_e4m3fn), scale.view(tuple(scales))
