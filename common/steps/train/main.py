"""Training: hidden states in, an exported draft out."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...data.manifest import Manifest, claim, has_manifest
from ...data.names import FINAL, layer_name
from ...data.parts import PartFolder, finished_share
from ...data.samples import Sample, Source
from ...data.states import StoredSamples
from ...drafts.table import ALGORITHMS
from ...errors import StepError
from ...options.declaration import Content
from ...targets.target import Target
from ...targets.teacher import normalised
from ...targets.weights import TargetWeights
from ..job import Job
from ..probes import first_probes, verify_teacher
from .export import check_export_is_free, export_draft
from .options import TrainingGroup, TrainOptions
from .order import split
from .team import Team
from .trainer import Trainer


def _open_samples(dump: PartFolder, parts: list[int], options: TrainingGroup) -> StoredSamples:
    states = [*map(layer_name, dump.manifest.settings["layers"]), FINAL]
    source = StoredSamples(dump, parts, states, options.training_seq_len, options.answer_only_loss)
    if not source.index.lengths:
        lost = source.truncated_tokens + dump.counts(parts)["supervised_tokens_truncated"]
        advice = "training.training_seq_len and the dump's --max-seq-len"
        raise StepError(
            "no-supervised-tokens",
            f"{dump.root} gives no supervised token to train on"
            + (f": all {lost} are lost to truncation. Raise {advice}." if lost else ""),
        )
    return source


def _token_counts(source: Source, samples: Sequence[int], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for number in samples:
        ids = source.supervised_ids(number)
        counts.index_add_(0, ids, torch.ones_like(ids))
    return counts


class _Normed:
    """A source whose final states are from before the final norm, with that norm applied."""

    def __init__(self, source: Source, target: TargetWeights, kind: str) -> None:
        self._source, self._target, self._kind = source, target, kind
        self.index = source.index

    def supervised_ids(self, number: int) -> Tensor:
        return self._source.supervised_ids(number)

    def read(self, number: int) -> Sample:
        sample = self._source.read(number)
        final = normalised(sample.tensors[FINAL], self._target, self._kind)
        return Sample(sample.tensors | {FINAL: final}, sample.extras)


def run(options: TrainOptions, job: Job, algorithm_name: str) -> None:
    algorithm, training = ALGORITHMS[algorithm_name], options.training
    dump = PartFolder.open(Path(options.data.offline_data_path), "hidden-states")
    parts, made = dump.published(), dump.manifest.settings
    source = _open_samples(dump, parts, training)
    samples = split(source.index, options.data.held_out_share)
    target = Target(
        options.model.model_name_or_path or made["model"], options.model.trust_remote_code
    )
    weights = TargetWeights.load(target, algorithm.target_weights)
    norm = verify_teacher(first_probes(dump, parts), weights, made)

    torch.manual_seed(training.seed)
    counts = _token_counts(source, samples[0], target.shape.vocab_size)
    group = getattr(options, algorithm.option_group)
    create = partial(algorithm.module().create, group, weights, made["layers"], counts)
    draft = create()

    settings = options.marked(Content) | {"algorithm": algorithm.name, "model": target.name}
    settings |= {"hidden_states": dump.manifest.digest, "parts_used": parts}
    facts = {
        "training_samples": len(samples[0]),
        "held_out_samples": len(samples[1]),
        "supervised_tokens": int(counts.sum()),
        "supervised_tokens_truncated": source.truncated_tokens,
    }
    trained = claim(Path(training.output_dir), Manifest("training", settings, facts=facts))
    export = Path(training.export_dir)
    exported = Manifest(
        "draft", {"algorithm": algorithm.name, "model": target.name, "training": trained.digest}
    )
    check_export_is_free(export, exported)

    team = Team(training)
    team.say(", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in facts.items()))
    if (share := finished_share(dump.manifest, parts)) < 1:
        team.say(f"warning: the dump holds {share:.0%} of its planned conversations")
    team.accelerator.init_trackers("draftline")
    normed = _Normed(source, weights, norm) if norm else source
    trainer = Trainer(draft, normed, samples, training, team, job)
    trainer.run()
    if team.leads and not has_manifest(export):
        best = trainer.position.best_step
        history = (line for line in trainer.position.history if line["step"] == best)
        exported.facts["held_out"] = next(line for line in history if "acceptance_length" in line)
        export_draft(
            export,
            exported,
            module=algorithm.module(),
            draft=create(),
            weights=trainer.checkpoints.weights(best),
            target=weights,
            dtype=team.dtype,
            keys=[source.index.keys[number] for number in samples[0]],
        )
        print(f"exported step {best} to {export}")
    team.accelerator.end_training()
