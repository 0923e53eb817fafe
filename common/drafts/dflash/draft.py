"""DFlash as the trainer and the bench see it: its loss, and its acceptance on stored samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import StepError
from ...samples.batch import Batch, to_device
from ...speculation import Verified
from ...targets.teacher import TargetHead
from ...targets.weights import TargetWeights
from ..config import write_config
from ..distillation import distil
from ..distilled_draft import DistilledDraft, in_chunks
from ..files import read_network, with_vocabulary_map, write_weights
from .blocks import Blocks, run_blocks
from .config import DflashConfig
from .model import DflashModel
from .options import DflashOptions
from .proposer import DflashProposer


def _mask_token(options: DflashOptions, embedding: Tensor, token_counts: Tensor) -> int:
    """The id of the mask token: the user's, or else the last of the rarest text tokens.

    Its embedding stays the target's, so it must be one that no anchor is likely to have.
    """
    named = options.dflash_mask_token_id
    if named is None:
        unfit = (token_counts < 0) | ~embedding.any(-1)
        counts = token_counts.masked_fill(unfit, int(token_counts.max()) + 1)
        return len(counts) - 1 - int(counts.flip(0).argmin())
    if named >= len(embedding):
        message = (
            f"dflash.dflash_mask_token_id is {named}, and the target has {len(embedding)} tokens"
        )
        raise StepError("bad-argument", message)
    return named


def create(
    options: DflashOptions, target: TargetWeights, layers: Sequence[int], token_counts: Tensor
) -> "DflashDraft":
    embedding = target.tensors["embedding"]
    mask_token = _mask_token(options, embedding, token_counts)
    config = DflashConfig.for_target(target.shape, layers, options, mask_token)
    if config.draft_vocab_size == config.vocab_size:
        model = DflashModel(config, embedding, TargetHead(target))
    else:
        model = DflashModel(config, embedding, target_head=None)
        with torch.no_grad():
            model.head.copy_(target.tensors["head"][model.keep_most_frequent(token_counts)])
    return DflashDraft(model, target, options)


def _read(folder: Path, target: TargetWeights) -> DflashModel:
    config = DflashConfig.read(folder)

    def build(embedding: Tensor, tensors: dict[str, Tensor]) -> DflashModel:
        if "lm_head.weight" in tensors or config.draft_vocab_size < config.vocab_size:
            return DflashModel(config, embedding, target_head=None)
        return DflashModel(config, embedding, TargetHead(target))

    return read_network(folder, config, target, build)


def load(folder: Path, target: TargetWeights) -> "DflashDraft":
    return DflashDraft(_read(folder, target), target, DflashOptions())


def reopen(options: DflashOptions, target: TargetWeights, folder: Path) -> "DflashDraft":
    model = _read(folder, target)
    # Exports ship no embedding, so train with the one that the engine will use.
    model.embedding = target.tensors["embedding"]
    if "dflash_block_size" in options.model_fields_set:
        model.config = replace(model.config, block_size=options.dflash_block_size)
    return DflashDraft(model, target, options)


class DflashDraft(DistilledDraft):
    model: DflashModel

    def __init__(self, model: DflashModel, target: TargetWeights, options: DflashOptions) -> None:
        super().__init__(model, target, options.cross_entropy_share)
        self.length, self._options = model.config.block_size - 1, options

    def loss(self, batch: Batch) -> Tensor:
        """Draft blocks, and compare each guess with the target's distribution.

        The guess at depth d has a weight in proportion to exp(-d / `dflash_loss_decay_factor`).
        """
        options = self._options
        blocks = Blocks.of(batch, self.length, options.dflash_num_anchors)
        decay = (-torch.arange(self.length) / (options.dflash_loss_decay_factor or torch.inf)).exp()
        weights = (decay / decay.sum())[:, None] * blocks.weights  # [drafted, blocks]
        guesses = blocks.supervised.flatten().nonzero()[:, 0]
        hidden = run_blocks(self.model, batch, blocks).flatten(0, 1)
        hidden = hidden.index_select(0, to_device(guesses, hidden.device))
        tokens, weights = blocks.predicted.flatten()[guesses], weights.flatten()[guesses]
        return distil(
            hidden[None], self.model.head, self.distillation_targets(batch, tokens, weights[None])
        )

    def accepted(self, batch: Batch, depth: int) -> Tensor:
        """It drafts blocks of the size that it is trained on, which limits `depth`."""
        blocks = Blocks.of(batch, self.length)
        outputs = run_blocks(self.model, batch, blocks)[:depth]
        drafted = torch.stack([in_chunks(self.model.best_tokens, hidden) for hidden in outputs])
        return self.count_accepted(
            batch, blocks.anchors, blocks.predicted[:depth], blocks.supervised[:depth], drafted
        )

    def export_checks(self) -> dict[str, Tensor]:
        tokens, states, positions = self.model.synthetic_inputs()
        verified = Verified(
            states={name: state[None] for name, state in states.items()},
            following=tokens[None],
            positions=positions[None],
            mask=torch.ones(1, len(tokens), dtype=torch.bool),
            last=torch.tensor([len(tokens) - 1]),
            tokens=[],
        )
        logits = self.model.logits(self.proposer().hidden(verified, self.length))
        return self.model.export_checks(tokens, logits)

    def proposer(self) -> DflashProposer:
        return DflashProposer(self.model)

    def stored(self, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        return with_vocabulary_map(self.model.config, self.own_weights(weights, dtype))

    def export(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        write_weights(folder, self.stored(weights, dtype))
        write_config(folder, self.model.config.native_keys(str(dtype).removeprefix("torch.")))

    def speculators_keys(self, dtype: torch.dtype) -> dict[str, Any]:
        return self.model.config.speculators_keys(str(dtype).removeprefix("torch."))
