"""EAGLE3 as the trainer and the bench see it: its loss, and its acceptance on stored samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...data.samples import Batch, send
from ...targets.weights import TargetWeights
from ..distillation import distil, losses_and_slopes
from ..taught import TaughtDraft, in_chunks
from ..vocabulary import most_frequent
from .config import Eagle3Config
from .export import read_draft, write_draft
from .model import Eagle3Model
from .options import Eagle3Options
from .proposer import Eagle3Proposer
from .unroll import Anchors, check_alignment, unroll


def create(
    options: Eagle3Options, target: TargetWeights, layers: Sequence[int], token_counts: Tensor
) -> "Eagle3Draft":
    check_alignment()
    config = Eagle3Config.for_target(target.shape, layers, options)
    model = Eagle3Model(config, target.tensors["embedding"])
    kept = most_frequent(token_counts, config.draft_vocab_size)
    with torch.no_grad():
        model.d2t.copy_(kept - torch.arange(len(kept)))
        if options.eagle_head_init == "target":
            model.lm_head.weight.copy_(target.tensors["head"][kept])
    return Eagle3Draft(model, target, options)


def load(folder: Path, target: TargetWeights) -> "Eagle3Draft":
    return Eagle3Draft(read_draft(folder, target), target, Eagle3Options())


def reopen(options: Eagle3Options, target: TargetWeights, folder: Path) -> "Eagle3Draft":
    check_alignment()
    model = read_draft(folder, target)
    # Exports ship no embedding, so train with the one that the engine will use.
    model.embedding = target.tensors["embedding"]
    return Eagle3Draft(model, target, options)


class Eagle3Draft(TaughtDraft):
    model: Eagle3Model

    def __init__(self, model: Eagle3Model, target: TargetWeights, options: Eagle3Options) -> None:
        super().__init__(model, target, options.cross_entropy_share)
        self.length, self._options = options.eagle_ttt_steps, options
        model.lm_head.weight.requires_grad_(not options.eagle_freeze_head)
        if options.eagle_use_torch_compile:
            model.midlayer.mlp.compile(dynamic=True)
            self._measure = torch.compile(losses_and_slopes, dynamic=True)

    def loss(self, batch: Batch) -> Tensor:
        options, device = self._options, self.draft_ids.device
        anchors = Anchors.of(batch, options.eagle_ttt_steps)
        tokens, guessers, guessed = anchors.by_token()
        steps = zip(unroll(self.model, batch, anchors), send(guessers, device), strict=True)
        hidden = self.model.normed(torch.stack([h.index_select(0, which) for h, which in steps]))
        decay = options.eagle_loss_decay_factor ** torch.arange(options.eagle_ttt_steps)
        lesson = self.lesson(batch, tokens, guessed * (decay / decay.sum())[:, None])
        return distil(hidden, self.model.lm_head.weight, lesson)

    def accepted(self, batch: Batch, depth: int) -> Tensor:
        anchors = Anchors.of(batch, depth)
        steps = unroll(self.model, batch, anchors)
        drafted = torch.stack([in_chunks(self.model.best_tokens, hidden) for hidden in steps])
        return self.runs_accepted(
            batch, anchors.rows + 1, anchors.predicted, anchors.supervised, drafted
        )

    def fingerprint(self) -> dict[str, Tensor]:
        model = self.model
        tokens, states, positions = model.made_up_inputs()
        hidden = model.fuse(states)
        inputs = model.attention_input(tokens, hidden)
        queries = model.queries(inputs[-1:], positions[-1:])
        attended = functional.scaled_dot_product_attention(
            queries, *model.keys_and_values(inputs, positions), enable_gqa=True
        )
        return self._fingerprint(tokens, model.logits(model.finish(hidden[-1:], attended)))

    def proposer(self) -> Eagle3Proposer:
        return Eagle3Proposer(self.model)

    def export(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        own = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        write_draft(folder, self.model.config, own, dtype)

    def speculators_keys(self, dtype: torch.dtype) -> dict[str, Any]:
        return self.model.config.speculators_keys(str(dtype).removeprefix("torch."))
