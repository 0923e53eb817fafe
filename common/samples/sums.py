"""A checksum for each row of a dump's states, so that training checks exactly what it reads.

It is the sum of the row's bytes as 64-bit words, which costs little beside reading them. The row's
number is added, so that neither zeros nor another row can pass for it.
"""

import math
import zlib
from collections.abc import Iterable

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

_STRIDE = 0x1E3779B97F4A7C15


def _bytes_of(tensor: Tensor) -> NDArray[numpy.uint8]:
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy()


def row_sums(tensors: Iterable[Tensor], first_row: int) -> Tensor:
    """[rows, tensors] in int64, for tensors [rows, ...] on the host that start at `first_row`.

    A row whose size is no multiple of eight bytes is summed in the widest words that divide it.
    """
    sums = []
    for tensor in tensors:
        width = math.gcd(tensor.nbytes // len(tensor), 8)
        words = _bytes_of(tensor).view(f"<i{width}").reshape(len(tensor), -1)
        sums.append(words.sum(axis=1, dtype=numpy.int64))
    numbers = numpy.arange(first_row + 1, first_row + 1 + len(sums[0]), dtype=numpy.int64)
    return torch.from_numpy(numpy.stack(sums, axis=1) + numbers[:, None] * _STRIDE)


def crc_of(tensors: Iterable[Tensor]) -> int:
    """The CRC-32 of a few small tensors, end to end."""
    crc = 0
    for tensor in tensors:
        crc = zlib.crc32(_bytes_of(tensor).data, crc)
    return crc
