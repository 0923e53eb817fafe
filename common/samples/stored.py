"""A dump's parts on disk: writing them, in full precision or as int8, and reading samples back."""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import DamagedError, StepError
from ..formats.conversations import Tokens
from ..formats.names import INPUT_IDS, INT8_BLOCK, LOSS_MASK, POSITIONS
from ..formats.parts import PartFolder
from ..formats.prefixes import Prefix, StateLayout
from .batch import Origin, Sample, SampleIndex
from .sums import crc_of, row_sums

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
_PREFIXES = "prefixes"
"""[samples, 2]: each `Prefix` as its owner and its tokens. A part that shares none lacks it."""
_SUMS = "checksums"
"""[rows, states]: the `row_sums` of the tensors that have a row for each state, by their names."""
_INDEX_CRC, _SUMMED = "index_crc32", "summed"
"""In the header: the checksum of all other tensors, and the names of those with row sums."""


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
        prefixes: Sequence[Prefix | None] = (),
    ) -> None:
        self._stream = stream
        offsets = [0, *itertools.accumulate(len(sample.input_ids) for sample in samples)]
        self._layout = StateLayout(offsets, prefixes)
        self._starts: dict[str, int] = {}
        self._missing = set(range(len(samples)))
        ids = [token for sample in samples for token in sample.input_ids]
        mask = [bit for sample in samples for bit in sample.loss_mask]
        self._known = {
            "offsets": torch.tensor(offsets),
            "keys": torch.tensor(keys, dtype=torch.int64),
            INPUT_IDS: torch.tensor(ids, dtype=torch.int64),
            LOSS_MASK: torch.tensor(mask, dtype=torch.bool),
        }
        if any(prefixes):
            self._known[_PREFIXES] = torch.tensor([each or (0, 0) for each in prefixes])
        for number, own in enumerate(extras):
            self._known |= {_extra(number) + name: tensor for name, tensor in own.items()}

    def _begin(self, states: Mapping[str, Tensor]) -> None:
        """Write the header and the known tensors. `states` show the types and widths to come."""
        layout = {name: (tensor.dtype, tensor.shape[:]) for name, tensor in self._known.items()}
        for name, tensor in states.items():
            layout[name] = (tensor.dtype, torch.Size([self._layout.rows, *tensor.shape[1:]]))
        if states:
            layout[_SUMS] = (torch.int64, torch.Size([self._layout.rows, len(states)]))
        header: dict[str, dict[str, Any]] = {}
        end = 0
        # Widest type first keeps every tensor aligned.
        for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
        index_crc = crc_of(self._known[name].cpu() for name in sorted(self._known))
        metadata = {_INDEX_CRC: str(index_crc), _SUMMED: " ".join(sorted(states))}
        text = json.dumps({"__metadata__": metadata} | header).encode()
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
        rows = self._layout.own_rows(number)
        own = {name: states[name][-len(rows) :].cpu().contiguous() for name in sorted(states)}
        for name, tensor in own.items():
            self._put(name, rows.start, tensor)
        self._put(_SUMS, rows.start, row_sums(own.values(), rows.start))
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
    except FileNotFoundError:
        raise DamagedError(path, "is missing") from None
    except SafetensorError as error:
        raise DamagedError(path, f"is damaged ({error})") from None


def _summed(file: Any) -> list[str]:
    """The tensors that have row sums. A part of an earlier draftline has none."""
    return str((file.metadata() or {}).get(_SUMMED, "")).split()


def _check_index(file: Any, path: Path) -> None:
    """Fail unless all that is not a state is as it was written."""
    written = (file.metadata() or {}).get(_INDEX_CRC)
    names = sorted(set(file.keys()) - {_SUMS, *_summed(file)})
    if written and written != str(crc_of(map(file.get_tensor, names))):
        raise DamagedError(path, "does not match its checksum")


def _check_rows(file: Any, path: Path, tensors: Mapping[str, Tensor], span: range) -> None:
    summed = _summed(file)
    if summed and tensors and span:
        written = file.get_slice(_SUMS)[span.start : span.stop]
        columns = [summed.index(name) for name in tensors]
        # In NumPy, since torch would give this thread a team of its own.
        if (written.numpy()[:, columns] != row_sums(tensors.values(), span.start).numpy()).any():
            raise DamagedError(path, "holds states that do not match their checksums")


def _layout_of(file: Any) -> StateLayout:
    prefixes = []
    if _PREFIXES in set(file.keys()):
        prefixes = [Prefix(*each) for each in file.get_tensor(_PREFIXES).tolist()]
    return StateLayout(file.get_tensor("offsets").tolist(), prefixes)


def _states_of(file: Any, names: Sequence[str], span: range) -> dict[str, Tensor]:
    """These rows of some states. An int8 state comes with its scale."""
    present = set(file.keys())
    names = [*names, *(name + SCALE for name in names if name + SCALE in present)]
    return {name: file.get_slice(name)[span.start : span.stop] for name in names}


def stored_state(path: Path, name: str, sample: int, position: int) -> Tensor:
    """One token's state [1, hidden]. One that was stored in int8 comes in half precision."""
    file = open_part(path)
    row = _layout_of(file).spans(sample, position + 1)[-1][-1:]
    states = _states_of(file, [name], row)
    _check_rows(file, path, states, row)
    return restored(states, torch.bfloat16)[name]


class _Place(NamedTuple):
    """Where a sample lies."""

    part: int
    number: int
    """Within its part."""
    first_token: int
    crc: int
    """Of its ids and its mask, which were sound when the part was indexed."""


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
        self._checker = ThreadPoolExecutor(1, "checksums")
        self._places: list[_Place] = []
        self._layouts: dict[int, StateLayout] = {}
        self.index = SampleIndex([], [], [])
        self.truncated_tokens = 0
        for part in parts:
            self._add_part(part, max_length)

    def _add_part(self, part: int, max_length: int) -> None:
        file = self._part(part)
        self._folder.check_size(part)
        _check_index(file, self._folder.path(part))
        spans = itertools.pairwise(file.get_tensor("offsets").tolist())
        ids, masks = file.get_tensor(INPUT_IDS), file.get_tensor(LOSS_MASK)
        keys = file.get_tensor("keys").tolist()
        self._layouts[part] = _layout_of(file)
        sources = self._folder.receipt(part).get("sources") or [""] * len(keys)
        batch = self._folder.manifest.batch_of(part)
        for place, (start, end) in enumerate(spans):
            mask = masks[start:end]
            self.truncated_tokens += int(mask[max_length:].sum())
            supervised = int(mask[:max_length].sum())
            if supervised:
                length = len(mask)
                if length > max_length:
                    # A sample that is cut ends in an answer, and never within an image.
                    length = int(mask[:max_length].nonzero()[-1]) + 1
                crc = crc_of([ids[start : start + length], mask[:length]])
                self._places.append(_Place(part, place, start, crc))
                self.index.add(length, supervised, keys[place], Origin(sources[place], batch))

    def _read(self, number: int, states: Sequence[str]) -> Sample:
        part, place, start, crc = self._places[number]
        path, length = self._folder.path(part), self.index.lengths[number]
        if states:
            file = open_part(path)
            present = file.keys()
        else:
            file, present = self._part(part), ()
        own = _extra(place)
        names = list(states)
        if POSITIONS in present:
            names.append(POSITIONS)
        extras = {k.removeprefix(own): file.get_tensor(k) for k in present if k.startswith(own)}
        # Copies, since the file may change under a mapping after the check.
        tensors = {
            name: file.get_slice(name)[start : start + length].clone()
            for name in (INPUT_IDS, LOSS_MASK)
        }
        if crc_of(tensors.values()) != crc:
            raise DamagedError(path, "does not match its checksum")
        spans = self._layouts[part].spans(place, length)
        pieces = [_states_of(file, names, span) for span in spans]
        checks = []
        if names:
            for piece, span in zip(pieces, spans, strict=True):
                checks.append(self._checker.submit(_check_rows, file, path, piece, span))
        if len(pieces) == 1:
            tensors |= pieces[0]
        else:
            tensors |= {name: torch.cat([each[name] for each in pieces]) for name in pieces[0]}
        return Sample(tensors, extras, checks)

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
