"""The dump: conversations in, hidden states out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data.conversations import Conversation, count_tokens
from ...data.manifest import Manifest
from ...data.names import FINAL, layer_name
from ...data.parts import PartFolder
from ...data.states import PartWriter
from ...engines.protocol import Extractor
from ...engines.table import ENGINES
from ...errors import StepError
from ...options.declaration import Content
from ...targets.target import Target
from ...targets.weights import TargetWeights
from ..engine import launch_of
from ..job import Job
from ..probes import probes_of, take_probes, verify_teacher
from ..share import Share
from .inputs import open_input
from .options import DumpOptions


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


def write_part(
    path: Path,
    conversations: Sequence[Conversation],
    engine: Extractor,
    manifest: Manifest,
    batch_tokens: int,
    advance: Callable[[float], None],
) -> dict[str, Any]:
    """Gives the part's receipt."""
    layers, length = manifest.settings["layers"], engine.max_length
    names = [*map(layer_name, layers), FINAL]
    cut = [(each, sample.cut(length)) for each in conversations for sample in each.samples]
    kept = [(each, sample) for each, sample in cut if any(sample.loss_mask)]
    samples = [sample for _, sample in kept]
    ids = [sample.input_ids for sample in samples]
    with path.open("wb") as stream:
        writer = PartWriter(stream, samples, [each.key for each, _ in kept])
        for done, (number, states) in enumerate(engine.extract(ids, layers, batch_tokens), 1):
            shape = (len(ids[number]), manifest.facts["hidden_size"])
            if problem := check_states(states, names, shape):
                raise StepError("bad-states", f"conversation {kept[number][0].id}: {problem}")
            writer.write(number, states)
            advance(done / len(ids))
        writer.finish()
    before = count_tokens(sample for each in conversations for sample in each.samples)
    counts = count_tokens(samples)
    counts["supervised_tokens_truncated"] = (
        before["supervised_tokens"] - counts["supervised_tokens"]
    )
    return {"counts": dict(counts), "probes": take_probes(engine, path, ids, layers)}


def run(options: DumpOptions, job: Job, engine_name: str) -> None:
    target = Target(options.model, options.trust_remote_code)
    entry = ENGINES[engine_name]
    source = open_input(options, target, entry)
    layers = options.layers(target.shape.layers, target.shape.first_clean_layer)
    if layers[-1] > target.shape.layers:
        raise StepError(
            "bad-argument",
            f"--aux-layers names layer {layers[-1] - 1}, and the target's last is "
            f"{target.shape.layers - 1}",
        )
    settings = options.marked(Content) | source.settings
    settings |= entry.settings(options.engine_flags)
    settings |= {"model": options.model, "layers": layers, "final_state": entry.final_state}
    facts = {
        "rows": source.rows,
        "part_size": source.part_size,
        "hidden_size": target.shape.hidden_size,
    }
    manifest = Manifest("hidden-states", settings, source.planned, facts)
    share = Share(
        PartFolder.create(Path(options.output_dir), manifest),
        job,
        "conversations",
        source.available,
    )
    if not share.left:
        return
    head = TargetWeights.load(target, ("final_norm", "head"))
    launch = replace(
        launch_of(options, job, target, options.max_seq_len),
        expert_tensor_parallel=options.moe_tp,
        shared_folder=Path(options.output_dir),
    )
    with entry.load().extracting(launch, layers) as engine:
        if source.chat:
            source.chat.encoder = engine.encode_chat
        first = share.left[0]
        job.progress.begin("working")
        for part, conversations in source.read(list(share.left)):
            receipt: dict[str, Any] = {}
            with share.publishing(part, receipt) as path:
                advance = partial(share.advance, [part])
                receipt |= write_part(
                    path, conversations, engine, manifest, options.batch_tokens, advance
                )
                # Hours before training would notice. With so few probes, only a gross fault counts.
                if part == first:
                    verify_teacher(list(probes_of(path, receipt)), head, settings, slack=3)
    print(share.summary())
