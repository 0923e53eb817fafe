"""EAGLE3 as the trainer and the bench see it: its loss, and its acceptance on stored samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...data.names import FINAL, INPUT_IDS, layer_name
from ...data.samples import Batch, send
from ...targets.teacher import TargetHead
from ...targets.weights import TargetWeights
from ..protocol import Draft
from ..vocabulary import most_frequent
from .config import Eagle3Config
from .export import read_draft, write_draft
from .model import Eagle3Model
from .options import Eagle3Options
from .proposer import Eagle3Proposer
from .unroll import Anchors, check_alignment, unroll

_OUTSIDE = -100
_ROWS_AT_ONCE = 512


def create(
    options: Eagle3Options, target: TargetWeights, layers: Sequence[int], token_counts: Tensor
) -> "Eagle3Draft":
    check_alignment()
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
    draft_ids: Tensor

    def __init__(self, model: Eagle3Model, target: TargetWeights, options: Eagle3Options) -> None:
        super().__init__()
        self.model = model
        self.length = options.eagle_ttt_steps
        self._options = options
        self._token_losses = token_losses
        kept = torch.arange(len(model.d2t)) + model.d2t
        draft_ids = torch.full((target.shape.vocab_size,), _OUTSIDE)
        draft_ids[kept] = torch.arange(len(kept))
        self.register_buffer("draft_ids", draft_ids, persistent=False)
        self.target_head, self.reduced_head = TargetHead(target), TargetHead(target, kept)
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
        teacher = self.reduced_head(final).log_softmax(-1)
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

    def accepted(self, batch: Batch, depth: int) -> Tensor:
        """Against the target's greedy token in its whole vocabulary, as a server verifies."""
        anchors = Anchors.of(batch, depth)
        final, which = self._states_before(batch, anchors)
        greedy = torch.cat(
            [self.target_head(rows).argmax(-1) for rows in final.split(_ROWS_AT_ONCE)]
        )
        drafted = torch.stack(
            [self.model.best_tokens(h) for h in unroll(self.model, batch, anchors)]
        )
        # A server drafts only after a token that the target generated.
        chains = anchors.supervised.cumprod(0) * batch.loss_mask[anchors.rows + 1]
        right = (drafted == greedy[which]).cumprod(0) * send(chains, drafted.device)
        after = send(anchors.rows + 1, drafted.device)
        return right.new_zeros(len(batch.loss_mask)).index_copy(0, after, right.sum(0))

    def fingerprint(self) -> dict[str, Tensor]:
        model, config = self.model, self.model.config
        layers, draw = config.eagle_aux_hidden_state_layer_ids, torch.Generator().manual_seed(0)
        # Far apart: attention sees only distances, and slow frequencies show only in long ones.
        positions = torch.linspace(0, config.max_position_embeddings - 1, 8).long()
        tokens = torch.randint(config.vocab_size, (8,), generator=draw)
        states = {layer_name(i): torch.randn(8, config.hidden_size, generator=draw) for i in layers}
        hidden = model.fuse(states)
        inputs = model.attention_input(tokens, hidden)
        queries = model.queries(inputs[-1:], positions[-1:])
        attended = functional.scaled_dot_product_attention(
            queries, *model.keys_and_values(inputs, positions), enable_gqa=True
        )
        return {
            "its layer ids": torch.tensor(layers),
            "its vocabulary map": model.d2t,
            "its rope frequencies": model.rotary.frequencies.log() * model.rotary.scale,
            "its embeddings": model.embedding[tokens].float(),
            "its logits at a late position": model.logits(model.finish(hidden[-1:], attended)),
        }

    def proposer(self) -> Eagle3Proposer:
        return Eagle3Proposer(self.model)

    def export(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        own = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        write_draft(folder, self.model.config, own, dtype)

    def speculators_keys(self, dtype: torch.dtype) -> dict[str, Any]:
        return self.model.config.speculators_keys(str(dtype).removeprefix("torch."))
