"""The benchmark: the same prompts through each method, and what follows from the figures."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...data.atomic import write_json
from ...data.content import kinds_in
from ...data.held_out import HeldOut
from ...data.manifest import Manifest
from ...data.prompts import Prompt
from ...data.seen import SeenPrompts, read_seen
from ...engines.table import ENGINES
from ...errors import StepError
from ...options.declaration import Content
from ...targets.shards import Shards
from ...targets.target import Target
from ..engine import launch_of
from ..job import Job
from ..prompts import prompts_of, require_media
from ..turns import chat_of, require_real_answers
from . import gates
from .bench import UNIT, Bench
from .card import Card
from .draft import DraftFolder
from .measurements import BEFORE, DRAFT, PLAIN, RESULTS, MeasurementFolder
from .options import BASELINES, BenchOptions
from .results import against_training, sweep
from .schedule import DOUBLINGS, Schedule
from .selection import select
from .upload import upload
from .verdict import verdict_of

VERSION = 2
_HELD_OUT_ANSWERS = 32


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
    baselines = ENGINES[options.engine].load().baselines() if options.baselines else []
    return [PLAIN, *baselines, *(drafts or [DRAFT])]


def _seen_by(drafts: dict[str, DraftFolder]) -> SeenPrompts:
    seen = SeenPrompts()
    for draft in drafts.values():
        seen |= read_seen(draft.path)
    return seen


def _held_out(options: BenchOptions, draft: DraftFolder | None, most_tokens: int) -> list[HeldOut]:
    samples = draft.held_out() if draft else []
    fitting = [each for each in samples if len(each.prompt) + each.answer_tokens <= most_tokens]
    return fitting[: min(options.num_requests, _HELD_OUT_ANSWERS)]


def _manifest(
    options: BenchOptions,
    drafts: dict[str, DraftFolder],
    prompts: Sequence[Prompt],
    **others: object,
) -> Manifest:
    asked = json.dumps([[prompt.category, prompt.messages] for prompt in prompts]).encode()
    settings = options.marked(Content) | {
        "model": options.model,
        **{method: draft.digest for method, draft in drafts.items()},
        "prompts": hashlib.sha256(asked).hexdigest()[:16],
        **others,
        **ENGINES[options.engine].settings(options.engine_flags),
    }
    return Manifest("benchmark", settings, facts={"prompts": len(prompts)})


def _results(bench: Bench, schedule: Schedule) -> dict[str, Any]:
    options, method, engine = (
        bench.options,
        schedule.methods[-1],
        ENGINES[bench.options.engine].name,
    )
    asked = min(options.num_requests, len(bench.prompts))
    if len(bench.plain) < asked / 2:
        raise StepError(
            "bad-data",
            f"only {len(bench.plain)} of {asked} prompts fit --max-seq-len {options.max_seq_len} "
            "and the chat template. The warnings above name the others.",
        )
    answers = [answer for prompt in bench.plain.values() for answer in prompt.answers]
    empty = sum(map(bench.chat.is_empty, answers))
    require_real_answers({"answers": len(answers), "answers_empty": empty}, is_final=True)

    points = sweep(schedule.taken, options.draft_length[0])
    best = [p for p in points if p["draft_length"] == schedule.recommended_length(p["concurrency"])]
    return {
        "version": VERSION,
        "verdict": verdict_of(best, points[0], method, engine, options.tree) if best else None,
        "engine": engine,
        "rehearsal": bench.target.is_twin,
        "model": options.model,
        "revision": bench.target.revision,
        "algorithm": options.speculative_algorithm,
        "data": options.data,
        "hardware": bench.folder.engine_facts["hardware"],
        "dtype": bench.folder.engine_facts["dtype"],
        "prompts": points[0]["methods"][method]["prompts"],
        "output_length": options.output_length,
        **{name: getattr(options, name) for name in ("temperature", "top_p", "top_k")},
        "tree": asdict(options.tree) if options.is_tree else None,
        **points[0],
        "recommended": [
            {
                "concurrency": point["concurrency"],
                "draft_length": point["draft_length"],
                "speedup": point["methods"][method]["speedup"],
            }
            for point in best
        ],
        "held_out": against_training(schedule.taken, bench.held_out),
        "warnings": gates.warnings(points[0]["methods"]),
        "sweep": points,
    }


def _mismatch(bench: Bench, results: dict[str, Any]) -> StepError | None:
    """It fails the run where the trainer's count must hold. Elsewhere it becomes a warning."""
    mismatch = gates.engine_mismatch(results["held_out"], results["engine"])
    if mismatch is None:
        return None
    draft, length = bench.drafts[DRAFT], bench.options.draft_length[0]
    # The tokens of a block see one another, so another size is another computation.
    is_same_block = draft.block_size in (None, length + 1) or draft.is_whole_model
    if is_same_block and all(sample.is_greedy for sample in bench.held_out):
        return mismatch
    results["warnings"].append(str(mismatch))
    return None


def _say(results: dict[str, Any]) -> None:
    if results["verdict"]:
        print(results["verdict"]["text"])
    for point in results["sweep"]:
        print("concurrency {concurrency}, draft length {draft_length}:".format(**point))
        for name, figures in point["methods"].items():
            speed = f"no speed-up given: {figures['speedup_withheld']}"
            if figures["speedup"]:
                speed = f"{figures['speedup']:.2f}× plain decoding"
            print(
                f"  {name}: acceptance length {figures['acceptance_length']:.3f}, "
                f"{figures['tokens_per_s']:.1f} tokens/s on {results['engine']}, {speed}"
            )
    for warning in results["warnings"]:
        print(f"warning: {warning}")


def run(options: BenchOptions, job: Job, _: str) -> None:
    named = options.draft_model_dir if options.speculative_algorithm not in BASELINES else None
    draft, entry = DraftFolder.open(named) if named else None, ENGINES[options.engine]
    is_whole = draft is not None and options.speculative_algorithm == "mtp" and draft.is_whole_model
    options = options.with_blocks_of(draft.block_size if draft and not is_whole else None)
    target = Target(options.model, options.trust_remote_code)
    drafts = _drafts(options, target, draft)
    methods, seen = _methods(options, drafts), _seen_by(drafts)

    most = options.num_requests
    if options.min_acceptance_length or options.min_speedup:
        most *= 2**DOUBLINGS
    selection = select(prompts_of(options, target, options.data), seen, options, most)
    prompts, always = selection.prompts, selection.prompts[: options.num_requests]
    print(f"{len(always)} prompts; left out {selection.left_out} that the draft has seen")
    media = kinds_in(message for prompt in prompts for message in prompt.messages)
    require_media(entry, target, media)
    launch = replace(launch_of(options, job, target, options.max_seq_len, media), measures=True)
    held_out = _held_out(options, draft, launch.length)
    manifest = _manifest(options, drafts, always, methods=methods, held_out_prompts=len(held_out))
    chat, save_dir = chat_of(options, target, entry), Path(options.save_dir)
    folder = MeasurementFolder(save_dir, manifest)

    with ExitStack() as stack:
        bench = Bench(
            options,
            target,
            chat,
            drafts,
            prompts,
            held_out,
            folder,
            job,
            start_engine=lambda: stack.enter_context(entry.load().decoding(launch)),
        )
        schedule = Schedule(
            options,
            methods,
            len(prompts),
            len(held_out),
            entry.is_server,
            bench.measure,
            speculates_in_batches=lambda: folder.engine_facts["speculates_in_batches"],
        )
        bench.expected = schedule.most_answers
        job.progress.plan(UNIT, bench.expected)
        job.progress.begin("working")
        gate_results = schedule.run()
        job.progress.plan(UNIT, bench.done, done=bench.done)

    results = _results(bench, schedule)
    failure = (
        gates.changed_output(results["sweep"], methods[-1])
        or _mismatch(bench, results)
        or gates.gate_failure(gate_results)
    )
    results |= {
        "trained_prompts_left_out": selection.left_out,
        "prompts_are_unseen": seen.is_complete,
        "gates": [asdict(each) for each in gate_results],
        "failure": {"code": failure.code, "message": str(failure)} if failure else None,
    }
    write_json(save_dir / RESULTS, results)
    _say(results)
    card = Card(results, manifest.settings, options, is_whole)
    if draft:
        card.write(save_dir, draft)
    if failure:
        raise failure
    if draft and options.upload_to:
        job.progress.begin("loading")
        upload(draft.path, card.text(), options.upload_to, options.upload_provenance)
