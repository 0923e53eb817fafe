"""What the export of an MTP draft must preserve."""

import torch
from torch import Tensor

from ...formats.names import FINAL, INPUT_IDS
from ...samples.batch import Batch
from ..chain.draft import ChainDraft
from ..chain.unroll import Anchors

_TOKENS = 16


def export_checks(draft: ChainDraft) -> dict[str, Tensor]:
    """The draft's logits for a few random tokens, and all of its tensors.

    The logits alone would not do, because a few tokens reach few experts and few centroids.
    """
    model, generator = draft.model, torch.Generator().manual_seed(0)
    vocabulary, hidden = model.embedding.shape
    tensors = {
        name: torch.randn(_TOKENS, hidden, generator=generator) for name in (*draft.reads, FINAL)
    }
    tensors[INPUT_IDS] = torch.randint(vocabulary, (_TOKENS,), generator=generator)
    batch = Batch(tensors, [_TOKENS], torch.ones(_TOKENS, dtype=torch.bool), [{}])
    [outputs] = draft.unrolled(batch, Anchors.of(batch, 1))
    named = {f"its tensor {name}": tensor for name, tensor in model.state_dict().items()}
    return named | {"its logits": model.logits(outputs[-1:])}
