"""Weight matrices that are packed once for a CPU's matmul kernels, and the search in a head.

Decoding a few tokens is bound by reading the weights. torch's own `linear` lays them out anew on
each call, which makes four rows cost twice as much as one. Packed, they cost a fifth more.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from .matmul import is_plain_linear

Matmul = Callable[[Tensor], Tensor]
"""From [..., inputs] to [..., outputs], as a linear layer. It takes no gradient."""

# A smaller matrix stays in the processor's cache, and a packed call has more overhead.
_LEAST_WEIGHTS = 2**16
# The rows that oneDNN chooses its layout for. Other counts work too.
_EXPECTED_ROWS = 4
_FP32_ROUNDING = 2**-21


def _has_fbgemm() -> bool:
    """FBGEMM needs an x86 processor with AVX2 or AVX-512."""
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_prepack_fp16"
    )


def _has_onednn(dtype: torch.dtype) -> bool:
    if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def _fits_fp16(weight: Tensor) -> bool:
    """Whether fp16 holds these weights as well as fp32 arithmetic can tell.

    That is true of a checkpoint that was stored in 16 bits: fp16 has more digits than bf16, and
    rounds only weights below 8e-6, by at most 3e-8. It is false for a NaN and for an overflow.
    """
    error = (weight.half().float() - weight).abs().max()
    return bool(error <= _FP32_ROUNDING * weight.abs().max())


def packed(weight: Tensor, bias: Tensor | None = None, exact: bool = True) -> Matmul:
    """The fastest matmul that this processor has for a copy of `weight` [outputs, inputs].

    The best is FBGEMM's, which reads 16-bit weights and computes in fp32: it has the memory
    traffic of bf16, and the results of fp32. A draft's weights need not be `exact`, so they are
    rounded to fit it.
    """
    weight = weight.detach().contiguous()
    if bias is not None:
        bias = bias.detach()
    is_large = weight.numel() >= _LEAST_WEIGHTS

    if is_large and weight.dtype == torch.float32 and _has_fbgemm():
        if exact:
            held = weight
        else:
            held = weight.half().float()
        if _fits_fp16(held):
            # It clamps in place, and so gets a copy.
            halves = torch.ops.quantized.linear_prepack_fp16(held.clone(), bias)
            # The public wrapper searches its arguments in Python, which takes as long as a matmul.
            multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
            return lambda inputs: multiply(inputs, halves)

    if is_large and _has_onednn(weight.dtype):
        blocks = torch.ops.mkldnn._reorder_linear_weight(weight, _EXPECTED_ROWS)
        pointwise = torch.ops.mkldnn._linear_pointwise.default
        return lambda inputs: pointwise(inputs, blocks, bias, "none", [], "")

    return lambda inputs: functional.linear(inputs, weight, bias)


class PackedLinear(nn.Linear):
    """A linear layer that multiplies with a packed copy. `weight` stays, for code that reads it."""

    matmul: Matmul

    def forward(self, input: Tensor) -> Tensor:
        return self.matmul(input)


def pack_linear_layers(model: nn.Module, exact: bool = True) -> None:
    """Pack the large, plain linear layers of `model` that are on the CPU. It can train no more."""
    for module in model.modules():
        if not isinstance(module, nn.Linear) or not is_plain_linear(module):
            continue
        if module.weight.numel() >= _LEAST_WEIGHTS:
            vars(module)["matmul"] = packed(module.weight, module.bias, exact)
            module.__class__ = PackedLinear


def argmax(logits: Tensor) -> Tensor:
    """Over the last axis, as torch's. On a CPU NumPy's is vectorised, and ten times as fast."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """logits [..., vocabulary] -> the highest probabilities [..., count], and their places."""
    probabilities, places = logits.softmax(-1).topk(min(count, logits.shape[-1]))
    return probabilities, places
