"""One part of a dump: its states are checked and written while the engine computes the next."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ...data.conversations import Conversation, count_tokens
from ...data.int8 import quantised
from ...data.manifest import Manifest
from ...data.names import FINAL, layer_name
from ...data.states import PartWriter
from ...engines.protocol import Extractor
from ...errors import StepError
from ...threads import side_thread
from ..probes import stored_in, take_probes
from .media import MediaCheck, Prepared


def check_states(states: Mapping[str, Tensor], names: Sequence[str], shape: tuple[int, int]) -> str:
    """What is wrong with one sample's states, if anything. `shape` is (tokens, hidden)."""
    for name in names:
        if name not in states:
            return f"{name} is missing"
        state = states[name]
        if state.shape != shape:
            return f"{name} has the shape {tuple(state.shape)}, not one row per token: {shape}"
        if not torch.isfinite(state).all():
            return f"{name} is not finite; with float16, try bfloat16"
        zero = ~state.any(dim=-1)
        # Layer 0 is the embedding, and that of a padding token is often zero by design.
        if zero.all() if name == layer_name(0) else zero.any():
            return f"{name} is all zero at token {int(zero.nonzero()[0])}"
    return ""


def kept_samples(
    conversations: Sequence[Conversation], length: int, check: MediaCheck
) -> tuple[list[Prepared], dict[str, int]]:
    """Those that still carry loss when cut and fit their media, and their counts."""
    whole = [(each, sample) for each in conversations for sample in each.samples]
    cut = [(each, sample.cut(length, check.placeholders)) for each, sample in whole]
    kept, counts = check.prepare([(each, sample) for each, sample in cut if sample.input_ids])
    lost = sum(sum(sample.loss_mask[length:]) for _, sample in whole)
    totals = {"samples": 0, "tokens": 0, "supervised_tokens": 0}
    totals |= count_tokens(each.tokens for each in kept)
    return kept, {**totals, "supervised_tokens_truncated": lost, **counts}


def writer_of(stream: BinaryIO, samples: Sequence[Prepared]) -> PartWriter:
    tokens, keys = [each.tokens for each in samples], [each.owner.key for each in samples]
    return PartWriter(stream, tokens, keys, [each.extras for each in samples])


def write_part(
    path: Path,
    samples: Sequence[Prepared],
    engine: Extractor,
    manifest: Manifest,
    batch_tokens: int,
    advance: Callable[[float], None],
) -> list[dict[str, Any]]:
    """Gives the part's probes."""
    layers = manifest.settings["layers"]
    names = [*map(layer_name, layers), FINAL]
    ids = [each.tokens.input_ids for each in samples]
    media = {number: each.media for number, each in enumerate(samples) if each.media}

    def store(number: int, states: dict[str, Tensor]) -> int:
        shape = (len(ids[number]), manifest.facts["hidden_size"])
        if problem := check_states(states, names, shape):
            raise StepError("bad-states", f"conversation {samples[number].owner.id}: {problem}")
        stored = quantised(states) if manifest.settings["store"] == "int8" else states
        writer.write(number, stored | samples[number].per_token)
        return shape[0]

    with path.open("wb") as stream, side_thread("write") as thread:
        writer = writer_of(stream, samples)
        waiting: deque[Future[int]] = deque()
        tokens = 0
        extracted = engine.extract(ids, layers, batch_tokens, media)
        for done, (number, states) in enumerate(extracted, 1):
            waiting.append(thread.submit(store, number, states))
            tokens += len(ids[number])
            while waiting and (waiting[0].done() or (len(waiting) > 1 and tokens > batch_tokens)):
                tokens -= waiting.popleft().result()
            advance(done / len(ids))
        for future in waiting:
            future.result()
        writer.finish()
    return take_probes(engine, stored_in(path), ids, layers, media)
