"""Matrix products, by the faster of torch's two CPU libraries.

In fp32 torch calls MKL, which keeps its AVX-512 kernels from AMD's processors. On those that have
AVX-512 oneDNN is faster, and only a private operator reaches it without a change of layout.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# oneDNN builds a kernel for each new shape, which a small weight does not repay.
_LEAST_WEIGHTS = 2**18
# Its operator allocates its result. In tiles, that memory is used again and stays in the cache.
_TILE = 2048


@cache
def prefers_onednn() -> bool:
    """By the processor's make and not by a timing, so that a run repeats bit for bit."""
    if not (torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        with Path("/proc/cpuinfo").open() as facts:
            return "AuthenticAMD" in facts.read(256)
    except OSError:
        return False


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    plain = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    if not plain or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return False
    return weight.numel() >= _LEAST_WEIGHTS and inputs.numel() > 0 and prefers_onednn()


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _onednn(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (for_inputs, for_weight) = context.saved_tensors, context.needs_input_grad
        by_output, by_input = (each.reshape(-1, each.shape[-1]).T for each in (gradient, inputs))
        return (
            _onednn(gradient, weight.T) if for_inputs else None,
            _onednn(by_output, by_input) if for_weight else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`."""
    if not _suits(inputs, weight):
        return functional.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        return _onednn(inputs, weight, bias)
    output: Tensor = _Product.apply(inputs, weight)  # type: ignore[no-untyped-call]
    if bias is None:
        return output
    return output + bias


def multiply_into(result: Tensor, left: Tensor, right: Tensor, add: bool = False) -> Tensor:
    """Set the matrix `result` to `left @ right`, or add that to it. It takes no gradient."""
    if not _suits(result, max(left, right, key=Tensor.numel)):
        if result.dtype == left.dtype:
            return result.addmm_(left, right, beta=int(add))
        if add:
            return result.add_(left @ right)
        return result.copy_(left @ right)
    rows = result
    if not result.is_contiguous():
        rows, left, right = result.T, right.T, left.T
    for tile, factors in zip(rows.split(_TILE), left.split(_TILE), strict=True):
        for start in range(0, len(right), _TILE):
            inner = slice(start, start + _TILE)
            term = _onednn(factors[:, inner], right[inner].T)
            (tile.add_ if add or start else tile.copy_)(term)
    return result


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer on the CPU whose `weight` holds its true values.

    Quantisation libraries may keep the class, and add scales or pack the weight.
    """
    if type(module) not in (nn.Linear, Linear):
        return False
    own = dict(module.named_parameters(recurse=False))
    if own.keys() - {"bias"} != {"weight"}:
        return False
    return own["weight"].is_cpu


def speed_up(model: nn.Module) -> None:
    """Have the plain linear layers of a model on the CPU use `linear`."""
    for module in filter(is_plain_linear, model.modules()):
        module.__class__ = Linear
