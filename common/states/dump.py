"""The dump: conversations in, hidden states out."""

import math
import multiprocessing
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..engines.table import ENGINES
from ..formats.conversations import check_length
from ..formats.manifest import Manifest
from ..formats.parts import PartFolder
from ..formats.prefixes import shared_tokens
from ..generation.inputs import require_media
from ..options.declaration import Content
from ..runtime.context import JobContext
from ..runtime.engine import launch_of, leading
from ..runtime.lifecycle import begin_step, exit_status_of
from ..runtime.share import Share
from ..targets.target import Target
from ..targets.weights import TargetWeights
from .budget import affordable
from .conversations import ConversationSource, open_conversations
from .media import MediaCheck
from .options import DumpOptions
from .part import kept_samples, prefixes_of, receipt_of, write_part
from .probes import probes_of
from .source import open_source

_JUDGED_PARTS = 4


def _check_truncation(source: ConversationSource, length: int, most: float) -> None:
    """Fail before any work if `length` would cut off too many supervised tokens.

    Every element judges the same few parts, so that all fail or none.
    """
    parts = source.available[:: math.ceil(len(source.available) / _JUDGED_PARTS) or 1]
    if most < 1:
        check_length((each for _, part in source.read(parts) for each in part), length, most)


def _manifest(
    options: DumpOptions, engine_name: str, target: Target, conversations: ConversationSource
) -> Manifest:
    settings = options.marked(Content) | options.derived_settings(engine_name)
    settings |= conversations.layout.settings | ENGINES[engine_name].settings(options.engine_flags)
    settings |= {"model": options.model, "layers": options.layers_of(target.shape)}
    layout = conversations.layout
    facts = layout.facts | {"hidden_size": target.shape.hidden_size, "engine": engine_name}
    return Manifest("hidden-states", settings, layout.parts, facts, target.fingerprints)


def run(options: DumpOptions, job: JobContext, engine_name: str) -> None:
    """Write this element's share of the parts that the dump lacks."""
    target, entry = (
        Target(options.model, options.trust_remote_code, options.lora),
        ENGINES[engine_name],
    )
    conversations = open_conversations(options, target, entry)
    require_media(entry, target, conversations.media)
    if conversations.media:
        # The grids and positions come from the processor, whatever the engine.
        arguments = conversations.chat().processor.arguments
        options = options.model_copy(update={"mm_processor_kwargs": arguments or None})
    manifest = _manifest(options, engine_name, target, conversations)
    folder = PartFolder.create(Path(options.output_dir), manifest, DumpOptions, entry.options)
    folder = folder.grown(conversations.layout.additions)
    launch = replace(
        launch_of(options, job, target, options.max_seq_len, conversations.media),
        expert_tensor_parallel=options.moe_tp,
        shared_folder=Path(options.output_dir),
    )

    def own_share() -> Share:
        _check_truncation(conversations, launch.length, options.max_truncated_share)
        parts = conversations.available
        if options.max_gb:
            parts = affordable(folder, conversations, launch, entry.is_server, options.max_gb)
        return Share(folder, job, "conversations", parts, conversations.conversations_in)

    # Conversations from elsewhere may need the server to render them.
    share = None
    if not (conversations.renders and entry.is_server):
        share = own_share()
    if share and not share.left:
        return
    head = TargetWeights.load(target, ("final_norm", "head"))
    with open_source(entry, launch, manifest.settings["layers"]) as source:
        if conversations.renders or conversations.media:
            conversations.chat().encoder = source.engine.encode_chat
        share = share or own_share()
        if not share.left:
            return
        check = MediaCheck(target, conversations.chat, options.max_broken_share)
        first, is_int8 = share.left[0], options.store == "int8"
        job.progress.begin("working")
        for part, batch in conversations.read(list(share.left)):
            receipt: dict[str, Any] = {}
            with share.publishing(part, receipt) as path:
                advance = partial(share.advance, [part])
                samples, counts = kept_samples(batch, source.engine.max_length, check)
                prefixes = prefixes_of(samples, folder)
                probes = write_part(
                    path, samples, prefixes, source, is_int8, options.batch_tokens, advance
                )
                if conversations.skipped[part]:
                    counts["conversations_skipped"] = conversations.skipped[part]
                if any(prefixes):
                    counts["tokens_in_shared_prefixes"] = shared_tokens(prefixes)
                receipt |= receipt_of(samples, counts) | {"probes": probes}
                # Checking the first part here finds a fault hours before training would.
                if part == first:
                    source.verify(list(probes_of(path, receipt)), head)
    print(share.summary())


def _write_share_of_node(options: DumpOptions, engine_name: str) -> None:
    job = JobContext.from_environment(os.environ).with_nodes_as_elements()

    def work() -> None:
        begin_step(job)
        with leading(job, engine_name, []) as own:
            run(options, own, engine_name)

    sys.exit(exit_status_of(job, work))


def complete_dump(options: DumpOptions, engine_name: str) -> None:
    """Add what a dump lacks, from within another step. Each node of the job writes a share.

    It works in a process of its own, since only the end of a process gives all GPU memory back.
    """
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=_write_share_of_node, args=(options, engine_name))
    process.start()
    process.join()
    # A process that failed has said why. One that a signal ended has a negative status.
    status = process.exitcode or 0
    if status < 0:
        sys.exit(128 - status)
    if status > 0:
        sys.exit(status)
