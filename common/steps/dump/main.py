"""The dump: conversations in, hidden states out."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...data.manifest import Manifest
from ...data.parts import PartFolder
from ...engines.table import ENGINES
from ...options.declaration import Content
from ...targets.target import Target
from ...targets.weights import TargetWeights
from ..engine import launch_of
from ..job import Job
from ..probes import probes_of, verify_teacher
from ..prompts import require_media
from ..share import Share
from ..truncation import check_length
from .budget import affordable
from .inputs import DumpInput, open_input
from .media import MediaCheck
from .options import DumpOptions
from .part import kept_samples, write_part

_JUDGED_PARTS = 4


def _check_truncation(source: DumpInput, length: int, most: float) -> None:
    """On the same few parts in every element, so that all fail or none, and before any work."""
    parts = source.available[:: math.ceil(len(source.available) / _JUDGED_PARTS) or 1]
    if most < 1:
        check_length((each for _, part in source.read(parts) for each in part), length, most)


def run(options: DumpOptions, job: Job, engine_name: str) -> None:
    target = Target(options.model, options.trust_remote_code)
    entry = ENGINES[engine_name]
    source = open_input(options, target, entry)
    require_media(entry, target, source.media)
    if source.media:
        # The grids and positions come from the processor, whatever the engine.
        arguments = source.chat().processor.arguments
        options = options.model_copy(update={"mm_processor_kwargs": arguments or None})
    layers = options.layers_of(target.shape)
    settings = options.marked(Content) | source.settings
    settings |= entry.settings(options.engine_flags)
    settings |= {"model": options.model, "layers": layers, "final_state": entry.final_state}
    facts = {
        "rows": source.rows,
        "part_size": source.part_size,
        "hidden_size": target.shape.hidden_size,
        "engine": engine_name,
    }
    manifest = Manifest("hidden-states", settings, source.planned, facts)
    folder = PartFolder.create(Path(options.output_dir), manifest)
    launch = replace(
        launch_of(options, job, target, options.max_seq_len, source.media),
        expert_tensor_parallel=options.moe_tp,
        shared_folder=Path(options.output_dir),
    )

    def own_share() -> Share:
        _check_truncation(source, launch.length, options.max_truncated_share)
        parts = source.available
        if options.max_gb:
            parts = affordable(folder, source, launch, entry.is_server, options.max_gb)
        return Share(folder, job, "conversations", parts)

    # Conversations from elsewhere may need the server to render them.
    share = None if source.renders and entry.is_server else own_share()
    if share and not share.left:
        return
    head = TargetWeights.load(target, ("final_norm", "head"))
    with entry.load().extracting(launch, layers) as engine:
        if source.renders or source.media:
            source.chat().encoder = engine.encode_chat
        if not (share := share or own_share()).left:
            return
        check = MediaCheck(target, source.chat, options.max_broken_share)
        first = share.left[0]
        job.progress.begin("working")
        for part, conversations in source.read(list(share.left)):
            receipt: dict[str, Any] = {}
            with share.publishing(part, receipt) as path:
                advance = partial(share.advance, [part])
                samples, counts = kept_samples(conversations, engine.max_length, check)
                probes = write_part(path, samples, engine, manifest, options.batch_tokens, advance)
                receipt |= {"counts": counts, "probes": probes}
                # Hours before training would notice. With so few probes, only a gross fault counts.
                if part == first:
                    verify_teacher(list(probes_of(path, receipt)), head, settings, slack=3)
    print(share.summary())
