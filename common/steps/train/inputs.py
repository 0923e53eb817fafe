"""What training reads: a dump of ours, one of Model-Optimizer's, or a live target."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...data.manifest import has_manifest
from ...data.modelopt import ModeloptSamples, dumped_files
from ...data.names import FINAL, INPUT_IDS, LOSS_MASK, layer_name
from ...data.parts import PartFolder, finished_share
from ...data.samples import Source
from ...data.states import StoredSamples
from ...drafts.table import Algorithm
from ...engines.table import ENGINES
from ...errors import StepError
from ...targets.target import Target
from ...targets.teacher import TargetHead
from ...targets.weights import TargetWeights
from ..probes import first_probes, verify_teacher
from .around import live_layers, live_target
from .live import LiveSamples, extractor_of, tokens_of
from .options import TrainOptions
from .team import Team

_JUDGED_SAMPLES, _JUDGED_TOKENS = 8, 64


@dataclass(frozen=True)
class TrainingInput:
    source: Source
    norm: str | None
    """The kind of final norm that its final states still need, if any."""
    layers: list[int]
    target: Target
    weights: TargetWeights
    settings: dict[str, Any]
    """What names the data in training's manifest."""
    truncated_tokens: int
    notes: list[str] = field(default_factory=list)
    live: bool = False
    has_prompt_keys: bool = True
    """Whether the keys of its samples are those that a benchmark gives its prompts."""


def _require_supervision(source: Source, folder: Path, lost: int) -> None:
    if not source.index.lengths:
        advice = "training.training_seq_len and the dump's --max-seq-len"
        raise StepError(
            "no-supervised-tokens",
            f"{folder} gives no supervised token to train on"
            + (f": all {lost} are lost to truncation. Raise {advice}." if lost else ""),
        )


def _from_dump(folder: Path, options: TrainOptions, algorithm: Algorithm) -> TrainingInput:
    dump = PartFolder.open(folder, "hidden-states")
    parts, made = dump.published(), dump.manifest.settings
    if (asked := options.asked_layers) not in (None, made["layers"]):
        raise StepError(
            "bad-argument",
            f"training asks for the inputs of layers {asked}, and {folder} holds {made['layers']}",
        )
    states = [*map(layer_name, made["layers"]), FINAL]
    source = StoredSamples(dump, parts, states, options.training.training_seq_len)
    lost = source.truncated_tokens + dump.counts(parts)["supervised_tokens_truncated"]
    _require_supervision(source, folder, lost)
    model = options.model
    target = Target(model.model_name_or_path or made["model"], model.trust_remote_code)
    weights = TargetWeights.load(target, algorithm.target_weights)
    norm = verify_teacher(first_probes(dump, parts), weights, made)
    share = finished_share(dump.manifest, parts)
    return TrainingInput(
        source,
        norm,
        made["layers"],
        target,
        weights,
        {"hidden_states": dump.manifest.digest, "parts_used": parts},
        source.truncated_tokens,
        [f"warning: the dump holds {share:.0%} of its planned conversations"] * (share < 1),
    )


def _head_predicts_the_text(source: Source, weights: TargetWeights) -> bool:
    """Whether most tokens are among its likeliest tenth. Without probes, no more can be told."""
    head, ranks = TargetHead(weights), []
    for sample in source.read(range(min(len(source.index.lengths), _JUDGED_SAMPLES))):
        rows = sample.tensors[LOSS_MASK][1:].nonzero()[-_JUDGED_TOKENS:, 0]
        logits = head(sample.tensors[FINAL][rows].float())
        following = logits.gather(1, sample.tensors[INPUT_IDS][rows + 1, None])
        ranks.append((logits > following).sum(1))
    return bool(torch.cat(ranks).median() < weights.shape.vocab_size / 10)


def _from_modelopt(
    folder: Path, files: list[Path], options: TrainOptions, algorithm: Algorithm
) -> TrainingInput:
    if not options.model.model_name_or_path:
        raise StepError(
            "bad-argument",
            f"the .pt files in {folder} do not name their model: set model.model_name_or_path",
        )
    target = Target(options.model.model_name_or_path, options.model.trust_remote_code)
    shape = target.shape
    layers = options.asked_layers or algorithm.layers(shape.layers, shape.kv_layers)
    length = options.training.training_seq_len
    source = ModeloptSamples(files, layers, shape.hidden_size, shape.vocab_size, length)
    _require_supervision(source, folder, source.truncated_tokens)
    weights = TargetWeights.load(target, algorithm.target_weights)
    if not _head_predicts_the_text(source, weights):
        raise StepError(
            "teacher-mismatch",
            f"from the states in {folder}, the head of {target.name} predicts their text "
            "hardly better than chance. Is that the model which made the dump?",
        )
    listing = "".join(f"{path.relative_to(folder)} {path.stat().st_size}\n" for path in files)
    settings = {"hidden_states": hashlib.sha256(listing.encode()).hexdigest()[:16]}
    note = f"taking the .pt files for the outputs of layers {[layer - 1 for layer in layers]}"
    lost = source.truncated_tokens
    return TrainingInput(
        source, None, layers, target, weights, settings, lost, [note], has_prompt_keys=False
    )


def _from_target(
    options: TrainOptions, algorithm: Algorithm, team: Team, stack: ExitStack
) -> TrainingInput:
    target, length = live_target(options), options.training.training_seq_len
    layers = live_layers(options, algorithm, target)
    folder, parts = tokens_of(options, target, team)
    tokens = StoredSamples(folder, parts, [], length)
    lost = folder.counts(parts)["supervised_tokens_truncated"]
    _require_supervision(tokens, Path(options.data.data_path or ""), lost)
    weights = TargetWeights.load(target, algorithm.target_weights)
    source = LiveSamples(tokens, extractor_of(options, target, layers, team, stack), layers, length)
    final_state = ENGINES[options.data.engine].final_state
    norm = source.verify(weights, {"model": target.name, "final_state": final_state})
    settings = {"conversations": folder.manifest.digest, "parts_used": parts}
    return TrainingInput(source, norm, layers, target, weights, settings, lost, live=True)


def open_input(
    options: TrainOptions, algorithm: Algorithm, team: Team, stack: ExitStack
) -> TrainingInput:
    """`stack` holds a live target until training ends."""
    if not options.data.offline_data_path:
        return _from_target(options, algorithm, team, stack)
    folder = Path(options.data.offline_data_path)
    if not has_manifest(folder) and (files := dumped_files(folder)):
        return _from_modelopt(folder, files, options, algorithm)
    return _from_dump(folder, options, algorithm)
