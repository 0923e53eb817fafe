"""Training: hidden states in, an exported draft out."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...data import held_out
from ...data.manifest import Manifest, claim, has_manifest
from ...data.samples import Batch, EveryToken, Source
from ...drafts.protocol import Draft
from ...drafts.speculators import Verifier
from ...drafts.table import ALGORITHMS
from ...options.declaration import Content
from ..job import Job
from .answers import first_answers
from .export import check_export_is_free, export_draft
from .inputs import open_input
from .options import TrainOptions
from .order import split
from .team import Team
from .trainer import Trainer

_COMPARED_SAMPLES = 64


def _token_counts(source: Source, samples: Sequence[int], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for number in samples:
        ids, mask = source.tokens(number)
        counts.index_add_(0, ids, mask.long())
    return counts


def _load_rounded(draft: Draft, weights: dict[str, Tensor], dtype: torch.dtype) -> Draft:
    draft.load_state_dict(
        {k: w.to(dtype) if w.is_floating_point() else w for k, w in weights.items()}
    )
    return draft


@torch.no_grad()
def _write_held_out(
    path: Path, draft: Draft, source: Source, samples: Sequence[int], team: Team, job: Job
) -> None:
    answers: list[held_out.HeldOut] = []
    draft.to(team.device)
    with team.accelerator.autocast():
        for number in samples[:_COMPARED_SAMPLES]:
            answers += first_answers(draft, Batch.of(source.read([number])).to(team.device))
            job.progress.update()
    draft.cpu()
    held_out.write_held_out(path, answers)


def run(options: TrainOptions, job: Job, algorithm_name: str) -> None:
    algorithm, training = ALGORITHMS[algorithm_name], options.training
    data = open_input(options, algorithm)
    source, target = data.source, data.target
    samples = split(source.index, options.data.held_out_share)

    torch.manual_seed(training.seed)
    taught = source if training.answer_only_loss else EveryToken(source)
    counts = _token_counts(taught, samples[0], target.shape.vocab_size)
    group = getattr(options, algorithm.option_group)
    create = partial(algorithm.module().create, group, data.weights, data.layers, counts)
    draft = create()

    named = {"algorithm": algorithm.name, "model": target.name}
    facts = {
        "training_samples": len(samples[0]),
        "held_out_samples": len(samples[1]),
        "supervised_tokens": int(counts.sum()),
        "supervised_tokens_truncated": data.truncated_tokens,
    }
    output, export = Path(training.output_dir), Path(training.export_dir)
    settings = options.marked(Content) | named | data.settings
    trained = claim(output, Manifest("training", settings, facts=facts))
    exported = Manifest("draft", named | {"training": trained.digest})
    check_export_is_free(export, exported)

    team = Team(training)
    team.say(", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in facts.items()))
    for note in data.notes:
        team.say(note)
    team.accelerator.init_trackers("draftline")
    trainer = Trainer(draft, source, samples, training, team, job)
    trainer.run()
    if team.leads and not has_manifest(export):
        step = trainer.position.best_step
        best = _load_rounded(create(), trainer.checkpoints.weights(step), team.dtype)
        _write_held_out(output / held_out.FILE, best, source, samples[1], team, job)
        history = (line for line in trainer.position.history if line["step"] == step)
        exported.facts["held_out"] = next(line for line in history if "acceptance_length" in line)
        exported.facts["held_out_file"] = os.path.relpath(output / held_out.FILE, export)
        export_draft(
            export,
            exported,
            module=algorithm.module(),
            draft=best,
            target=data.weights,
            verifier=Verifier(target.name, target.stored_config().get("architectures") or []),
            dtype=team.dtype,
            keys=[source.index.keys[number] for number in samples[0]],
        )
        print(f"exported step {step} to {export}")
    team.accelerator.end_training()
