"""EAGLE3 as the trainer and the bench see it: its loss, and its acceptance on stored samples."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...data.names import FINAL, INPUT_IDS, layer_name
from ...data.samples import Batch, send
from ...targets.teacher import TargetHead
from ...targets.weights import TargetWeights
from ..distillation import OUTSIDE, Lesson, distil, losses_and_slopes
from ..protocol import Draft
from ..vocabulary import most_frequent
from .config import Eagle3Config
from .export import read_draft, write_draft
from .model import Eagle3Model
from .options import Eagle3Options
from .proposer import Eagle3Proposer
from .unroll import Anchors, check_alignment, unroll

_CPU_ROWS, _GPU_ROWS = 128, 512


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


def _in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    chunks = rows.split(_GPU_ROWS if rows.is_cuda else _CPU_ROWS)
    return torch.cat([function(chunk) for chunk in chunks])


class Eagle3Draft(Draft):
    draft_ids: Tensor

    def __init__(self, model: Eagle3Model, target: TargetWeights, options: Eagle3Options) -> None:
        super().__init__()
        self.model = model
        self.length = options.eagle_ttt_steps
        self.reads = [layer_name(i) for i in model.config.eagle_aux_hidden_state_layer_ids]
        self._options = options
        model.lm_head.weight.requires_grad_(not options.eagle_freeze_head)
        self._measure = losses_and_slopes
        kept = torch.arange(len(model.d2t)) + model.d2t
        draft_ids = torch.full((target.shape.vocab_size,), OUTSIDE)
        draft_ids[kept] = torch.arange(len(kept))
        self.register_buffer("draft_ids", draft_ids, persistent=False)
        self.target_head, self.reduced_head = TargetHead(target), TargetHead(target, kept)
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
        rows = send(tokens, device)
        lesson = Lesson(
            self.reduced_head,
            batch.tensors[FINAL][rows - 1],
            self.draft_ids[batch.tensors[INPUT_IDS][rows]],
            send(guessed * (decay / decay.sum())[:, None], device),
            options.cross_entropy_share,
            self._measure,
        )
        return distil(hidden, self.model.lm_head.weight, lesson)

    def accepted(self, batch: Batch, depth: int) -> Tensor:
        """Against the target's greedy token in its whole vocabulary, as a server verifies."""
        anchors, device = Anchors.of(batch, depth), self.draft_ids.device
        rows, which = (anchors.predicted - 1).unique(return_inverse=True)
        final = batch.tensors[FINAL][send(rows, device)].to(self.model.norm.weight.dtype)
        greedy = _in_chunks(lambda states: self.target_head(states).max(-1).indices, final)
        steps = unroll(self.model, batch, anchors)
        drafted = torch.stack([_in_chunks(self.model.best_tokens, hidden) for hidden in steps])
        # A server drafts only after a token that the target generated.
        chains = anchors.supervised.cumprod(0) * batch.loss_mask[anchors.rows + 1]
        right = (drafted == greedy[send(which, device)]).cumprod(0) * send(chains, device)
        after = send(anchors.rows + 1, device)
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
