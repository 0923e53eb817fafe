"""The base of the drafts that learn the target's distribution, which all of ours do."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats.names import FINAL, INPUT_IDS
from ..samples.batch import Batch, to_device
from ..speculation import Proposer
from ..targets.teacher import TargetHead
from ..targets.weights import TargetWeights
from .distillation import OUTSIDE, DistillationTargets, losses_and_gradients
from .network import DraftNetwork
from .protocol import Draft

_CPU_ROWS, _GPU_ROWS = 128, 512


def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply `function`, which gives a token for each row, to a few rows at a time."""
    size = _GPU_ROWS if rows.is_cuda else _CPU_ROWS
    # Small results that were kept apart would stop malloc from reusing each chunk's logits.
    tokens = rows.new_empty(len(rows), dtype=torch.int64)
    for chunk, place in zip(rows.split(size), tokens.split(size), strict=True):
        place.copy_(function(chunk))
    return tokens


class DistilledDraft(Draft):
    """A draft that learns the target's distribution, which it rebuilds from the final states."""

    model: DraftNetwork
    draft_ids: Tensor

    def __init__(self, model: DraftNetwork, target: TargetWeights, ce_share: float) -> None:
        super().__init__()
        self.model, self.layers = model, model.read_layers
        self._ce_share, self._loss_function = ce_share, losses_and_gradients
        kept = torch.arange(len(model.d2t)) + model.d2t
        draft_ids = torch.full((target.shape.vocab_size,), OUTSIDE)
        draft_ids[kept] = torch.arange(len(kept))
        self.register_buffer("draft_ids", draft_ids, persistent=False)
        self.target_head = TargetHead(target)
        is_whole = len(kept) == len(draft_ids)
        self.reduced_head = self.target_head if is_whole else TargetHead(target, kept)
        if isinstance(model.lm_head, TargetHead):
            # One module, so that a GPU holds one copy.
            model.lm_head = self.target_head

    def packed_for_cpu(self) -> Callable[[], Proposer]:
        self.model.pack()
        return self.proposer

    def follow(self, target: TargetWeights) -> None:
        model = self.model
        model.embedding = target.tensors["embedding"]
        self.target_head.follow(target)
        if self.reduced_head is not self.target_head:
            kept = torch.arange(len(model.d2t), device=model.d2t.device) + model.d2t
            self.reduced_head.follow(target, kept)

    @staticmethod
    def own_weights(weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """From a state of the draft: its model's, by their names within it."""
        return {
            name.removeprefix("model."): w.to(dtype).contiguous() if w.is_floating_point() else w
            for name, w in weights.items()
        }

    def distillation_targets(
        self, batch: Batch, tokens: Tensor, weights: Tensor
    ) -> DistillationTargets:
        """Gather what the loss needs for some tokens of `batch`.

        `tokens` [tokens] holds their rows, and `weights` [guesses, tokens] those of their losses.
        Both lie on the host.
        """
        device = self.draft_ids.device
        rows = to_device(tokens, device)
        return DistillationTargets(
            self.reduced_head,
            batch.tensors[FINAL][rows - 1],
            self.draft_ids[batch.tensors[INPUT_IDS][rows]],
            to_device(weights, device),
            self._ce_share,
            self._loss_function,
        )

    def runs_accepted(
        self, batch: Batch, after: Tensor, predicted: Tensor, counted: Tensor, drafted: Tensor
    ) -> Tensor:
        """As `accepted`, against the target's greedy token in its whole vocabulary.

        Drafts follow the tokens at the rows `after` [drafts]. The others are [depth, drafts]: the
        row that each guess is for, whether it counts, and the guess itself, on the device.
        """
        device = self.draft_ids.device
        rows, which = (predicted - 1).unique(return_inverse=True)
        final = batch.tensors[FINAL][to_device(rows, device)].to(next(self.parameters()).dtype)
        greedy = in_chunks(lambda states: self.target_head(states).max(-1).indices, final)
        # A server drafts only after a token that the target generated.
        chains = counted.cumprod(0) * batch.loss_mask[after]
        right = (drafted == greedy[to_device(which, device)]).cumprod(0) * to_device(chains, device)
        runs = right.new_zeros(len(batch.loss_mask))
        return runs.index_copy(0, to_device(after, device), right.sum(0))
