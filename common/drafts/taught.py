"""What drafts that learn from the target's head share."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.names import FINAL, INPUT_IDS
from ..data.samples import Batch, send
from ..speculation import Proposer
from ..targets.teacher import TargetHead
from ..targets.weights import TargetWeights
from .distillation import OUTSIDE, Lesson, losses_and_slopes
from .network import Predictor
from .protocol import Draft

_CPU_ROWS, _GPU_ROWS = 128, 512


def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`function` gives a token for each row."""
    size = _GPU_ROWS if rows.is_cuda else _CPU_ROWS
    # Small results that were kept apart would stop malloc from reusing each chunk's logits.
    tokens = rows.new_empty(len(rows), dtype=torch.int64)
    for chunk, place in zip(rows.split(size), tokens.split(size), strict=True):
        place.copy_(function(chunk))
    return tokens


class TaughtDraft(Draft):
    model: Predictor
    draft_ids: Tensor

    def __init__(self, model: Predictor, target: TargetWeights, ce_share: float) -> None:
        super().__init__()
        self.model, self.layers = model, model.read_layers
        self._ce_share, self._measure = ce_share, losses_and_slopes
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

    def lesson(self, batch: Batch, tokens: Tensor, weights: Tensor) -> Lesson:
        """On the host: the rows of the tokens to learn [tokens], and weights [guesses, tokens]."""
        device = self.draft_ids.device
        rows = send(tokens, device)
        return Lesson(
            self.reduced_head,
            batch.tensors[FINAL][rows - 1],
            self.draft_ids[batch.tensors[INPUT_IDS][rows]],
            send(weights, device),
            self._ce_share,
            self._measure,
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
        final = batch.tensors[FINAL][send(rows, device)].to(next(self.parameters()).dtype)
        greedy = in_chunks(lambda states: self.target_head(states).max(-1).indices, final)
        # A server drafts only after a token that the target generated.
        chains = counted.cumprod(0) * batch.loss_mask[after]
        right = (drafted == greedy[send(which, device)]).cumprod(0) * send(chains, device)
        runs = right.new_zeros(len(batch.loss_mask))
        return runs.index_copy(0, send(after, device), right.sum(0))
