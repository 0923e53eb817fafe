"""The benchmark: the same prompts through each method, and what follows from the figures."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data.atomic import publishing, write_json
from ...data.content import kinds_in
from ...data.manifest import Manifest
from ...data.parts import PartFolder
from ...data.prompts import Prompt, Rejects
from ...data.trained import read_trained_keys
from ...engines.table import ENGINES
from ...errors import StepError
from ...options.declaration import Content
from ...targets.shards import Shards
from ...targets.target import Target
from ..engine import launch_of
from ..job import Job
from ..prompts import prompts_of, require_media
from ..share import Share
from ..turns import chat_of
from . import card, verdict
from .bench import Bench, published
from .draft import DraftFolder
from .measurements import BEFORE, DRAFT, PLAIN, plan_measurements
from .options import BASELINES, BenchOptions
from .results import enforce_gate
from .upload import upload

VERSION = 1
_HELD_OUT_PROMPTS = 32


def _unseen_prompts(
    options: BenchOptions, target: Target, draft: DraftFolder | None
) -> tuple[list[Prompt], int]:
    """The first prompts that training never saw, and how many others were passed over."""
    trained, rejects = read_trained_keys(draft.path) if draft else set(), Rejects()
    prompts: list[Prompt] = []
    seen, source = 0, prompts_of(options, target, options.data)
    for prompt in source.read(rejects):
        if prompt.key in trained:
            seen += 1
        else:
            prompts.append(prompt)
        if len(prompts) == options.num_requests:
            break
    rejects.enforce(len(prompts) + seen, options.max_broken_share)
    if not prompts:
        raise StepError("bad-data", f"{options.data} holds no prompt that training did not see")
    print(f"{len(prompts)} prompts; passed over {seen} that the draft was trained on")
    return source.fetched(prompts), seen


def _drafts(
    options: BenchOptions, target: Target, draft: DraftFolder | None
) -> dict[str, DraftFolder]:
    is_mtp = options.speculative_algorithm == "mtp"
    if draft is None:
        return {DRAFT: DraftFolder.own_head(target)} if is_mtp else {}
    if options.before_model_dir:
        return {BEFORE: DraftFolder.open(options.before_model_dir), DRAFT: draft}
    if is_mtp and Shards(target).has_head:
        return {BEFORE: DraftFolder.own_head(target), DRAFT: draft}
    return {DRAFT: draft}


def _methods(options: BenchOptions, drafts: dict[str, DraftFolder]) -> list[str]:
    """The last is the one that was asked for."""
    algorithm = options.speculative_algorithm
    if algorithm in BASELINES:
        return list(dict.fromkeys([PLAIN, algorithm]))
    baselines = ENGINES[options.engine].load().baselines() * options.baselines
    return [PLAIN, *baselines, *(drafts or [DRAFT])]


def _manifest(bench: Bench, methods: list[str], engine_settings: dict[str, Any]) -> Manifest:
    asked = json.dumps([[prompt.category, prompt.messages] for prompt in bench.prompts]).encode()
    settings = bench.options.marked(Content) | {
        "model": bench.options.model,
        **{method: draft.digest for method, draft in bench.drafts.items()},
        "prompts": hashlib.sha256(asked).hexdigest()[:16],
        "methods": methods,
        "held_out_prompts": len(bench.held_out),
    }
    count = len(bench.planned)
    facts = {"rows": count, "part_size": 1, "prompts": len(bench.prompts)}
    return Manifest("benchmark", settings | engine_settings, list(range(count)), facts)


def _results(bench: Bench, folder: PartFolder, methods: list[str]) -> dict[str, Any]:
    options, parts, receipt = bench.options, list(published(folder)), folder.receipt(0)
    points = verdict.sweep(options, methods, parts)
    held_out = verdict.against_training(parts, bench.held_out)
    return {
        "version": VERSION,
        "engine": ENGINES[options.engine].name,
        "rehearsal": bench.target.is_twin,
        "model": options.model,
        "algorithm": options.speculative_algorithm,
        "data": options.data,
        "hardware": receipt["hardware"],
        "dtype": receipt["dtype"],
        "prompts": points[0]["methods"][PLAIN]["prompts"],
        "output_length": options.output_length,
        "temperature": options.temperature,
        **points[0],
        "recommended": verdict.recommendations(points, methods[-1]) if methods[1:] else [],
        "held_out": held_out,
        "warnings": verdict.warnings(held_out, ENGINES[options.engine].name)
        + verdict.against_before(points[0]["methods"]),
        "sweep": points,
    }


def _say(results: dict[str, Any]) -> None:
    for point in results["sweep"]:
        print("{concurrency} at once, {draft_length} drafted:".format(**point))
        for name, figures in point["methods"].items():
            print(
                f"  {name}: acceptance length {figures['acceptance_length']:.3f}, "
                f"{figures['tokens_per_s']:.1f} tokens/s, {figures['speedup']:.2f}× plain decoding"
            )
    for best in results["recommended"]:
        line = "at {concurrency} at once, draft {draft_length}: {speedup:.2f}× plain decoding"
        print(line.format(**best) + ", so speculation does not pay here" * (best["speedup"] < 1))
    for warning in results["warnings"]:
        print(f"warning: {warning}")


def _write_cards(text: str, draft: DraftFolder, results: Path) -> None:
    """Only a draft of the same run gets the card. Anyone else's folder is left as it is."""
    is_own = draft.manifest is not None and draft.path.parent == results.absolute().parent
    for folder in [results, *[draft.path] * is_own]:
        with suppress(PermissionError), publishing(folder / card.FILE) as temporary:
            temporary.write_text(text, "utf-8")


def run(options: BenchOptions, job: Job, _: str) -> None:
    named = options.draft_model_dir if options.speculative_algorithm not in BASELINES else None
    draft, entry = DraftFolder.open(named) if named else None, ENGINES[options.engine]
    is_whole = draft is not None and options.speculative_algorithm == "mtp" and draft.is_whole_model
    options = options.with_blocks_of(draft.block_size if draft and not is_whole else None)
    target = Target(options.model, options.trust_remote_code)
    prompts, seen = _unseen_prompts(options, target, draft)
    media = kinds_in(message for prompt in prompts for message in prompt.messages)
    require_media(entry, target, media)
    launch = replace(launch_of(options, job, target, options.max_seq_len, media), measures=True)
    samples = draft.held_out() if draft else []
    fitting = [s for s in samples if len(s.prompt) + s.answer_tokens <= launch.length]
    held_out = fitting[: min(options.num_requests, _HELD_OUT_PROMPTS)]
    drafts = _drafts(options, target, draft)
    methods = _methods(options, drafts)
    planned = plan_measurements(options, methods, len(prompts), len(held_out), entry.is_server)
    bench = Bench(
        options, target, chat_of(options, target, entry), drafts, prompts, held_out, planned
    )
    manifest = _manifest(bench, methods, entry.settings(options.engine_flags))
    folder = PartFolder.create(Path(options.save_dir), manifest)
    share = Share(folder, job, "measurements")
    if share.left:
        with entry.load().decoding(launch) as engine:
            bench.chat.encoder = engine.encode_chat
            bench.run(engine, folder, share, job)
    results = _results(bench, folder, methods)
    results["trained_prompts_left_out"] = seen
    write_json(folder.root / "results.json", results)
    _say(results)
    text = ""
    if draft:
        name = options.upload_to or card.public_name(str(named))
        text = card.model_card(results, name, options.trust_remote_code, is_whole)
        _write_cards(text, draft, folder.root)
    enforce_gate(results["methods"][methods[-1]], options.min_acceptance_length)
    if draft and options.upload_to:
        job.progress.begin("loading")
        upload(draft.path, text, options.upload_to)
