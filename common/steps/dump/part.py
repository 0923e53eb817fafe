"""One part of a dump: its states are checked and written while the engine computes the next."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data.conversations import Conversation, Tokens, count_tokens
from ...data.int8 import quantised
from ...data.manifest import Manifest
from ...data.names import FINAL, layer_name
from ...data.states import PartWriter
from ...engines.protocol import Extractor
from ...errors import StepError
from ..probes import stored_in, take_probes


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
    conversations: Sequence[Conversation], length: int
) -> tuple[list[Conversation], list[Tokens], dict[str, int]]:
    """Those that still carry loss when cut, each with its conversation, and their counts."""
    cut = [(each, sample.cut(length)) for each in conversations for sample in each.samples]
    kept = [(each, sample) for each, sample in cut if any(sample.loss_mask)]
    samples = [sample for _, sample in kept]
    before = count_tokens(sample for each in conversations for sample in each.samples)
    counts = count_tokens(samples)
    lost = before["supervised_tokens"] - counts["supervised_tokens"]
    return [each for each, _ in kept], samples, {**counts, "supervised_tokens_truncated": lost}


def write_part(
    path: Path,
    conversations: Sequence[Conversation],
    engine: Extractor,
    manifest: Manifest,
    batch_tokens: int,
    advance: Callable[[float], None],
) -> dict[str, Any]:
    """Gives the part's receipt."""
    layers = manifest.settings["layers"]
    names = [*map(layer_name, layers), FINAL]
    owners, samples, counts = kept_samples(conversations, engine.max_length)
    ids = [sample.input_ids for sample in samples]

    def store(number: int, states: dict[str, Tensor]) -> int:
        shape = (len(ids[number]), manifest.facts["hidden_size"])
        if problem := check_states(states, names, shape):
            raise StepError("bad-states", f"conversation {owners[number].id}: {problem}")
        writer.write(number, quantised(states) if manifest.settings["store"] == "int8" else states)
        return shape[0]

    with path.open("wb") as stream, ThreadPoolExecutor(1, "write") as thread:
        writer = PartWriter(stream, samples, [each.key for each in owners])
        waiting: deque[Future[int]] = deque()
        tokens = 0
        for done, (number, states) in enumerate(engine.extract(ids, layers, batch_tokens), 1):
            waiting.append(thread.submit(store, number, states))
            tokens += len(ids[number])
            while waiting and (waiting[0].done() or (len(waiting) > 1 and tokens > batch_tokens)):
                tokens -= waiting.popleft().result()
            advance(done / len(ids))
        for future in waiting:
            future.result()
        writer.finish()
    return {"counts": counts, "probes": take_probes(engine, stored_in(path), ids, layers)}
