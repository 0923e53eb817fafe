"""EAGLE3 as the trainer and the bench see it: its loss, and its acceptance on stored samples."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from ...data.names import FINAL, INPUT_IDS
from ...data.samples import Batch, send
from ...targets.weights import TargetWeights, target_logits
from ..protocol import Draft
from ..vocabulary import most_frequent
from .config import Eagle3Config
from .export import read_draft, write_draft
from .model import Eagle3Model
from .options import Eagle3Options
from .proposer import Eagle3Proposer
from .unroll import Anchors, unroll

_OUTSIDE = -100
_ROWS_AT_ONCE = 512


def create(
    options: Eagle3Options, target: TargetWeights, layers: Sequence[int], token_counts: Tensor
) -> "Eagle3Draft":
    config = Eagle3Config.for_target(target.shape, layers, options)
    model = Eagle3Model(config, target.tensors["embedding"])
    kept = most_frequent(token_counts, config.draft_vocab_size)
    with torch.no_grad():
        model.d2t.copy_(kept - torch.arange(len(kept)))
        model.lm_head.weight.copy_(target.tensors["head"][kept])
    return Eagle3Draft(model, target, options)


def load(folder: Path, target: TargetWeights) -> "Eagle3Draft":
    return Eagle3Draft(read_draft(folder, target), target, Eagle3Options())


def token_losses(logits: Tensor, teacher: Tensor, labels: Tensor, ce_share: float) -> Tensor:
    """logits, teacher (log-probabilities) [rows, draft vocabulary], labels [rows] -> [rows]."""
    student = logits.float().log_softmax(-1)
    losses = (teacher.exp() * (teacher - student)).sum(-1)
    if ce_share:
        entropy = functional.nll_loss(student, labels, reduction="none", ignore_index=_OUTSIDE)
        losses = (1 - ce_share) * losses + ce_share * entropy
    return losses


class Eagle3Draft(Draft):
    target_head: Tensor
    reduced_head: Tensor
    draft_ids: Tensor

    def __init__(self, model: Eagle3Model, target: TargetWeights, options: Eagle3Options) -> None:
        super().__init__()
        self.model = model
        self._options = options
        self._target = target.shape
        self._token_losses = token_losses
        kept = torch.arange(len(model.d2t)) + model.d2t
        draft_ids = torch.full((target.shape.vocab_size,), _OUTSIDE)
        draft_ids[kept] = torch.arange(len(kept))
        self.register_buffer("draft_ids", draft_ids, persistent=False)
        self.register_buffer("target_head", target.tensors["head"], persistent=False)
        self.register_buffer("reduced_head", target.tensors["head"][kept], persistent=False)
        if options.eagle_use_torch_compile and torch.cuda.is_available():
            model.midlayer.mlp.compile(dynamic=True)
            self._token_losses = torch.compile(token_losses, dynamic=True)

    def _states_before(self, batch: Batch, anchors: Anchors) -> tuple[Tensor, Tensor]:
        """The target's final state before each predicted token, once however many steps want it.

        Also gives [steps, anchors]: which of those states belongs to each prediction.
        """
        final = batch.tensors[FINAL]
        rows, which = (anchors.predicted - 1).unique(return_inverse=True)
        return final[send(rows, final.device)], send(which, final.device)

    def loss(self, batch: Batch) -> Tensor:
        options, device = self._options, self.draft_ids.device
        anchors = Anchors.of(batch, options.eagle_ttt_steps)
        final, which = self._states_before(batch, anchors)
        teacher = target_logits(final, self.reduced_head, self._target).log_softmax(-1)
        labels = self.draft_ids[batch.tensors[INPUT_IDS][send(anchors.predicted, device)]]
        decay = options.eagle_loss_decay_factor ** torch.arange(options.eagle_ttt_steps)
        weights = send(anchors.supervised * (decay / decay.sum())[:, None], device)
        total = torch.zeros((), device=device)
        for step, hidden in enumerate(unroll(self.model, batch, anchors)):
            losses = self._token_losses(
                self.model.logits(hidden),
                teacher[which[step]],
                labels[step],
                options.cross_entropy_share,
            )
            total = total + (losses * weights[step]).sum()
        return total

    def acceptance(self, batch: Batch) -> Tensor:
        """Against the target's greedy token in its whole vocabulary, as a server verifies."""
        anchors = Anchors.of(batch, self._options.eagle_ttt_steps)
        final, which = self._states_before(batch, anchors)
        greedy = torch.cat(
            [
                target_logits(rows, self.target_head, self._target).argmax(-1)
                for rows in final.split(_ROWS_AT_ONCE)
            ]
        )
        drafted = torch.stack(
            [self.model.best_tokens(h) for h in unroll(self.model, batch, anchors)]
        )
        # A server drafts only after a token that the target generated.
        chains = anchors.supervised.cumprod(0) * batch.loss_mask[anchors.rows + 1]
        reached = send(chains, drafted.device)
        right = (drafted == greedy[which]).cumprod(0) * reached
        return torch.stack([right.sum(1), reached.sum(1)])

    def proposer(self) -> Eagle3Proposer:
        return Eagle3Proposer(self.model)

    def export(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        own = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        write_draft(folder, self.model.config, own, dtype)
