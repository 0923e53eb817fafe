"""M-RoPE positions, by the rule of the target's own class, which takes none of its weights."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .classes import text_generator
from .processor import Processed


def text_positions(length: int) -> Tensor:
    return torch.arange(length)[:, None].expand(length, 3)


def position_rule(model: Any) -> Any:
    """None for a model that numbers its tokens one by one."""
    owners = (part for part in text_generator(model).modules() if hasattr(part, "get_rope_index"))
    return next((owner.get_rope_index for owner in owners), None)


def media_positions(rule: Any, ids: Sequence[int], processed: Processed) -> Tensor:
    """[tokens, 3]: time, height and width. In whole numbers, as vLLM has them."""
    tokens = torch.tensor([ids])
    known = processed.metadata | {k: v[None] for k, v in processed.per_token_of(ids).items()}
    known |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if "video_second_per_grid" in known:
        known["second_per_grids"] = known["video_second_per_grid"]
    wanted = inspect.signature(rule).parameters
    positions: Tensor = rule(**{name: known[name] for name in wanted if name in known})[0]
    return positions[-3:, 0].T.long()
