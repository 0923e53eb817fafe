"""A dump's parts on disk: writing them, in full precision or as int8, and reading samples back."""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import StepError
from ..formats.conversations import Tokens
from ..formats.names import INPUT_IDS, INT8_BLOCK, LOSS_MASK, POSITIONS
from ..formats.parts import PartFolder
from .batch import Sample, SampleIndex

_DTYPES = {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int8: "I8",
    torch.bool: "BOOL",
}


def _extra(number: int) -> str:
    """How the names of a sample's own tensors begin."""
    return f"extras/{number}/"


class PartWriter:
    """Writes states as they arrive, in any order: a part can be far larger than memory.

    safetensors saves only whole tensors. All lengths are known beforehand, so this writes its
    header first and then each sample at its own offset.
    """

    def __init__(
        self,
        stream: BinaryIO,
        samples: Sequence[Tokens],
        keys: Sequence[int],
        extras: Sequence[Mapping[str, Tensor]] = (),
    ) -> None:
        self._stream = stream
        self._offsets = [0, *itertools.accumulate(len(sample.input_ids) for sample in samples)]
        self._starts: dict[str, int] = {}
        self._missing = set(range(len(samples)))
        ids = [token for sample in samples for token in sample.input_ids]
        mask = [bit for sample in samples for bit in sample.loss_mask]
        self._known = {
            "offsets": torch.tensor(self._offsets),
            "keys": torch.tensor(keys, dtype=torch.int64),
            INPUT_IDS: torch.tensor(ids, dtype=torch.int64),
            LOSS_MASK: torch.tensor(mask, dtype=torch.bool),
        }
        for number, own in enumerate(extras):
            self._known |= {_extra(number) + name: tensor for name, tensor in own.items()}

    def _begin(self, states: Mapping[str, Tensor]) -> None:
        """Write the header and the known tensors. `states` show the types and widths to come."""
        layout = {name: (tensor.dtype, tensor.shape[:]) for name, tensor in self._known.items()}
        for name, tensor in states.items():
            layout[name] = (tensor.dtype, torch.Size([self._offsets[-1], *tensor.shape[1:]]))
        header: dict[str, dict[str, Any]] = {}
        end = 0
        # Widest type first keeps every tensor aligned.
        for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._stream.write(len(text).to_bytes(8, "little") + text)
        self._starts = {name: 8 + len(text) + at["data_offsets"][0] for name, at in header.items()}
        for name, tensor in self._known.items():
            self._put(name, 0, tensor)

    def _put(self, name: str, index: int, tensor: Tensor) -> None:
        """Write `tensor` into the stored tensor `name`, from the token `index` on."""
        if tensor.numel():
            self._stream.seek(self._starts[name] + index * tensor[0].nbytes)
            self._stream.write(tensor.cpu().contiguous().view(torch.uint8).numpy().data)

    def write(self, number: int, states: Mapping[str, Tensor]) -> None:
        """Write the states of the sample `number`, each [tokens, hidden]."""
        if not self._starts:
            self._begin(states)
        for name, tensor in states.items():
            self._put(name, self._offsets[number], tensor)
        self._missing.remove(number)

    def finish(self) -> None:
        if self._missing:
            raise StepError("bad-states", f"the engine skipped {len(self._missing)} samples")
        if not self._starts:
            self._begin({})

    def finish_without_states(self) -> None:
        self._begin({})


def open_part(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise StepError(
            "damaged-output",
            f"{path} is damaged ({error}); delete it, and run the dump's script again",
        ) from None


def _token_range(file: Any, names: Sequence[str], start: int, end: int) -> dict[str, Tensor]:
    """Read the tokens from `start` to `end` of some tensors. An int8 state comes with its scale."""
    present = set(file.keys())
    scales = [name + SCALE for name in names if name + SCALE in present]
    return {name: file.get_slice(name)[start:end] for name in (*names, *scales)}


def stored_state(file: Any, name: str, index: int) -> Tensor:
    """One token's state [1, hidden]. One that was stored in int8 comes in half precision."""
    return restored(_token_range(file, [name], index, index + 1), torch.bfloat16)[name]


class StoredSamples:
    """A dump as a `Source`. Only an index is held.

    A part is mapped anew for each sample's states. Pages of one that stayed mapped would count as
    the job's memory, which would then grow to the size of the dump.
    """

    def __init__(
        self, folder: PartFolder, parts: Sequence[int], states: Sequence[str], max_length: int
    ) -> None:
        self._folder, self._states = folder, states
        self._part = functools.lru_cache(1)(lambda part: open_part(folder.path(part)))
        self._places: list[tuple[int, int, int]] = []
        self.index = SampleIndex([], [], [])
        self.truncated_tokens = 0
        for part in parts:
            self._add_part(part, max_length)

    def _add_part(self, part: int, max_length: int) -> None:
        file = self._part(part)
        spans = itertools.pairwise(file.get_tensor("offsets").tolist())
        masks = file.get_tensor(LOSS_MASK)
        keys = file.get_tensor("keys").tolist()
        for place, (start, end) in enumerate(spans):
            mask = masks[start:end]
            self.truncated_tokens += int(mask[max_length:].sum())
            supervised = int(mask[:max_length].sum())
            if supervised:
                self._places.append((part, place, start))
                length = len(mask)
                if length > max_length:
                    # A sample that is cut ends in an answer, and never within an image.
                    length = int(mask[:max_length].nonzero()[-1]) + 1
                self.index.add(length, supervised, keys[place])

    def _read(self, number: int, states: Sequence[str]) -> Sample:
        part, place, start = self._places[number]
        end = start + self.index.lengths[number]
        if states:
            file = open_part(self._folder.path(part))
            present = file.keys()
        else:
            file, present = self._part(part), ()
        own = _extra(place)
        names = [INPUT_IDS, LOSS_MASK, *states]
        if POSITIONS in present:
            names.append(POSITIONS)
        extras = {k.removeprefix(own): file.get_tensor(k) for k in present if k.startswith(own)}
        return Sample(_token_range(file, names, start, end), extras)

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        return [self._read(number, self._states) for number in numbers]

    def tokens(self, number: int) -> tuple[Tensor, Tensor]:
        tensors = self._read(number, ()).tensors
        return tensors[INPUT_IDS], tensors[LOSS_MASK]


SCALE = ".scale"


def quantised(states: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Quantise states [tokens, hidden] to int8, with a bf16 `NAME.scale` [tokens, blocks].

    In each block of channels, scale = max |x| / 127, and x is stored as round(x / scale).
    """
    stored: dict[str, Tensor] = {}
    for name, state in states.items():
        blocks = state.float().unflatten(-1, (-1, math.gcd(state.shape[-1], INT8_BLOCK)))
        scale = (blocks.abs().amax(-1) / 127).clamp(min=1e-30).bfloat16()
        levels = (blocks / scale[..., None]).round().clamp(-127, 127)
        stored |= {name: levels.to(torch.int8).flatten(-2), name + SCALE: scale}
    return stored


def restored(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Undo `quantised`, giving states in `dtype`. Tensors that have no scale pass through."""
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(SCALE)}
    for name, levels in plain.items():
        scale = tensors.get(name + SCALE)
        if scale is not None:
            blocks = torch.unflatten(levels, -1, (scale.shape[-1], -1))
            plain[name] = (blocks * scale.to(dtype)[..., None]).flatten(-2)
    return plain
