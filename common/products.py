"""Matrix products of a forward pass, by the faster of torch's two CPU libraries.

In fp32 torch calls MKL, which keeps its best kernels from AMD's processors. There oneDNN is faster,
and only a private operator reaches it without a change of layout.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

# oneDNN builds a kernel for each new shape, which a small weight does not repay.
_LEAST_WEIGHTS = 2**18


@cache
def prefers_onednn() -> bool:
    """By the processor's make and not by a timing, so that a run repeats bit for bit."""
    if not (torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    try:
        with Path("/proc/cpuinfo").open() as facts:
            return "AuthenticAMD" in facts.read(256)
    except OSError:
        return False


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    plain = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    if not plain or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return weight.numel() >= _LEAST_WEIGHTS and inputs.numel() > 0 and prefers_onednn()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`."""
    if not _suits(inputs, weight):
        return functional.linear(inputs, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def speed_up(model: nn.Module) -> None:
    """Have the plain linear layers of a model on the CPU use `linear`."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = _Linear
