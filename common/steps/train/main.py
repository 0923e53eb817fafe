"""Training: hidden states in, an exported draft out."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from ...data import held_out
from ...data.manifest import Manifest, claim, has_manifest, read_manifest
from ...data.names import layer_name
from ...data.samples import Batch
from ...data.seen import SeenPrompts, read_seen
from ...drafts.protocol import Draft
from ...drafts.speculators import Verifier
from ...drafts.table import Algorithm
from ...errors import StepError
from ...options.declaration import Content
from ...targets.derived import require_plain_weights
from ...targets.target import Target
from ...targets.teacher import TargetHead
from ..job import Job
from ..truncation import enforce_share
from .answers import greedy_stretches
from .export import check_export_is_free, export_draft
from .feed import Feed
from .inputs import TrainingInput, open_input
from .options import TrainingGroup, TrainOptions
from .order import RowOrder
from .split import Split, split
from .team import Team
from .trainer import Trainer

_COMPARED_SAMPLES = 64


def _token_counts(data: TrainingInput, samples: Sequence[int], answers_only: bool) -> Tensor:
    """-1 for a placeholder of media, which puts it behind every token of text."""
    counts = torch.zeros(data.target.shape.vocab_size, dtype=torch.int64)
    for number in samples:
        ids, mask = data.source.tokens(number)
        counts.index_add_(0, ids, mask.long() if answers_only else torch.ones_like(ids))
    counts[[t for t in data.target.shape.placeholders.values() if t < len(counts)]] = -1
    return counts


def _new_draft(
    options: TrainOptions, algorithm: Algorithm, data: TrainingInput, counts: Tensor
) -> Draft:
    module, start = algorithm.module(), options.model.draft_name_or_path
    if start:
        draft = module.reopen(options.draft, data.weights, Target(start).folder())
    else:
        draft = module.create(options.draft, data.weights, data.layers, counts)
    if not set(draft.reads) <= (held := set(map(layer_name, data.layers))):
        raise StepError(
            "wrong-input",
            f"the draft{f' {start}' * bool(start)} reads {', '.join(draft.reads)}, "
            f"and the data holds {', '.join(sorted(held)) or 'only the final state'}",
        )
    return draft


def _first_rows(
    feed: Feed, samples: Sequence[int], options: TrainingGroup, job: Job
) -> Iterator[Batch]:
    """The same on every rank."""
    order = RowOrder(samples, feed.index.lengths, options.training_seq_len, options.seed)
    for row in range(order.rows_in(1)):
        job.progress.update()
        yield feed.batch(order.row(row))


def _load_rounded(draft: Draft, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
    draft.load_state_dict(
        {k: w.to(dtype) if w.is_floating_point() else w for k, w in weights.items()}
    )


@torch.no_grad()
def _compared_answers(
    draft: Draft, data: TrainingInput, feed: Feed, samples: Sequence[int], team: Team, job: Job
) -> list[held_out.HeldOut]:
    """The longest greedy stretches of these samples, for the benchmark to replay on its engine."""
    longest: list[held_out.HeldOut] = []
    media, head = set(feed.placeholders.tolist()), TargetHead(data.weights).to(team.device)
    draft.to(team.device)
    with team.accelerator.autocast():
        for number in samples[:_COMPARED_SAMPLES]:
            stretches = greedy_stretches(draft, head, feed.batch([number]), _COMPARED_SAMPLES)
            # They are replayed from their ids alone, which cannot bring an image back.
            longest += (each for each in stretches if media.isdisjoint(each.prompt))
            longest.sort(key=lambda each: -each.answer_tokens)
            del longest[_COMPARED_SAMPLES:]
            job.progress.update()
    draft.cpu()
    return longest


def _ancestors(options: TrainOptions) -> SeenPrompts:
    start = options.model.draft_name_or_path
    return read_seen(Target(start).folder()) if start else SeenPrompts()


def _split(options: TrainOptions, data: TrainingInput, ancestors: SeenPrompts) -> Split:
    index, share = data.source.index, options.data.held_out_share
    output = Path(options.training.output_dir)
    if has_manifest(output) and "reserved_samples" not in read_manifest(output, "training").facts:
        # This training began with none reserved, and its rows must stay as they were.
        return split(index, share, SeenPrompts(), reserves=False)
    return split(index, share, ancestors)


def _verifier(target: Target) -> Verifier:
    return Verifier(target.name, target.stored_config().get("architectures") or [])


def _train(
    options: TrainOptions,
    job: Job,
    algorithm: Algorithm,
    data: TrainingInput,
    team: Team,
    feed: Feed,
) -> None:
    training, index = options.training, data.source.index
    limit = f"training.training_seq_len from {training.training_seq_len}"
    most, kept = options.data.max_truncated_share, sum(index.supervised)
    enforce_share(data.truncated_tokens, kept, most, limit, "data.max_truncated_share")
    ancestors = _ancestors(options)
    samples = _split(options, data, ancestors)
    torch.manual_seed(training.seed)
    counts = _token_counts(data, samples.training, training.answer_only_loss)
    draft = _new_draft(options, algorithm, data, counts)

    named = {"algorithm": algorithm.name, "model": data.target.name}
    facts = {
        "training_samples": len(samples.training),
        "held_out_samples": len(samples.validation),
        "reserved_samples": len(samples.reserved),
        "supervised_tokens": int(counts.clamp(min=0).sum()),
        "supervised_tokens_truncated": data.truncated_tokens,
    }
    output, export = Path(training.output_dir), Path(training.export_dir)
    settings = options.marked(Content) | named | data.settings
    trained = claim(output, Manifest("training", settings, facts=facts))
    exported = Manifest("draft", named | {"training": trained.digest})
    check_export_is_free(export, exported)
    if draft.exports_the_target:
        require_plain_weights(data.target)

    team.say(", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in facts.items()))
    for note in data.notes:
        team.say(note)
    if draft.needs_priming:
        draft.to(team.device).prime(_first_rows(feed, samples.training, training, job))
    trainer = Trainer(draft, feed, samples, training, team, job)
    with team.tracking(trained.digest, settings):
        trainer.run()
    if team.leads and not has_manifest(export):
        step, best = trainer.position.best_step, _new_draft(options, algorithm, data, counts)
        _load_rounded(best, trainer.checkpoints.weights(step), team.dtype)
        compared = _compared_answers(best, data, feed, samples.validation, team, job)
        held_out.write_held_out(output / held_out.FILE, compared)
        choosing = frozenset(index.keys[number] for number in samples.validation)
        history = (line for line in trainer.position.history if line["step"] == step)
        exported.facts["held_out"] = next(line for line in history if "acceptance_length" in line)
        exported.facts["held_out_file"] = os.path.relpath(output / held_out.FILE, export)
        exported.facts["is_whole_model"] = best.exports_the_target
        export_draft(
            export,
            exported,
            module=algorithm.module(),
            draft=best,
            target=data.weights,
            verifier=_verifier(data.target),
            dtype=team.dtype,
            trained_keys=[index.keys[number] for number in samples.training],
            also_seen=ancestors | SeenPrompts(choosing, is_complete=data.has_prompt_keys),
        )
        print(f"exported step {step} to {export}")


def run(options: TrainOptions, job: Job, _: str) -> None:
    algorithm, team = options.algorithm, Team(options.training)
    with ExitStack() as stack:
        data = open_input(options, algorithm, team, stack)
        feed = Feed(data.source, data.weights, data.norm, team.device, team.dtype, data.live)
        stack.callback(feed.close)
        _train(options, job, algorithm, data, team, feed)
    team.accelerator.end_training()
