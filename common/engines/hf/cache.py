"""The target's KV cache for one batch, with roll-back."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from .capture import last_logits
from .layer import RoomyLayer
from .media import MediaInputs


def allows_gaps(model: Any) -> bool:
    """Whether masked columns in mid-sequence do no harm. In a window or a recurrence they do."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


class CachedTarget:
    """Feeds columns of tokens to the target. `mask` tells which columns count for each row."""

    def __init__(self, model: Any, rows: int) -> None:
        self._model = model
        self._cache = DynamicCache(config=model.config)
        self._cache.layers = [
            RoomyLayer() if type(layer) is DynamicLayer else layer for layer in self._cache.layers
        ]
        # transformers renamed the argument within the versions that we support.
        named = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in named else "past_key_values"
        # Where transformers cannot undo a recurrence, go back to a copy and feed the kept tokens.
        self._replays = False
        self._before: tuple[Any, Tensor] | None = None
        self.mask = torch.zeros(rows, 0, dtype=torch.bool, device=model.device)
        # After media, an M-RoPE target's positions lag behind the count of its tokens.
        self._lags = torch.zeros(rows, 1, dtype=torch.int64, device=model.device)
        self.positions: Tensor | None = None
        """[batch, new, 3]: the target's own for the last columns fed, if any row has that lag."""

    def feed(
        self, tokens: Tensor, real: Tensor, wanted: int, media: MediaInputs | None = None
    ) -> tuple[Tensor, Tensor]:
        """tokens, real [batch, new] -> logits [batch, wanted, vocabulary], positions."""
        if self._replays:
            self._before = (copy.deepcopy(self._cache), tokens)
        self.mask = torch.cat([self.mask, real], dim=1)
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        arguments = {"position_ids": positions - self._lags} | (media.for_model() if media else {})
        if media and media.positions is not None:
            self.positions = media.positions
            self._lags = positions[:, -1:] - media.positions[:, -1].amax(-1, keepdim=True)
        elif self.positions is not None:
            self.positions = arguments["position_ids"][..., None].expand(-1, -1, 3)
        output = self._model(
            input_ids=tokens,
            attention_mask=self.mask.long(),
            use_cache=True,
            logits_to_keep=last_logits(self._model, wanted, tokens.shape[1]),
            **{self._cache_argument: self._cache},
            **arguments,
        )
        return output.logits[:, -wanted:], positions

    def prepare_roll_back(self, depth: int) -> None:
        """Have windows and recurrences remember enough to undo `depth` tokens."""
        activate = self._cache.activate_past_recording
        if inspect.signature(activate).parameters:
            activate(recurrent_states_to_keep=depth)
        elif any(hasattr(layer, "recurrent_states") for layer in self._cache.layers):
            self._replays = True
        else:
            activate()

    def roll_back(self, rejected: list[int]) -> None:
        """Undo each row's last columns: crop those that all rows lose, and mask the others."""
        columns, shared = self.mask.shape[1], min(rejected)
        if self._before:
            if shared:
                self._cache, fed = self._before
                self.mask = self.mask[:, : -fed.shape[1]]
                self.feed(fed[:, :-shared], torch.ones_like(fed[:, :-shared], dtype=torch.bool), 1)
            return
        ends = columns - torch.tensor(rejected, device=self.mask.device)
        kept = torch.arange(columns, device=self.mask.device) < ends[:, None]
        self.mask = (self.mask & kept)[:, : columns - shared]
        self._cache.crop(-shared)

    def keep(self, rows: list[int]) -> None:
        moves = [(to, row) for to, row in enumerate(rows) if to != row]
        kept = torch.tensor(rows, device=self.mask.device)
        holes, fillers = kept.new_tensor(moves).reshape(-1, 2).T
        for layer in self._cache.layers:
            if not isinstance(layer, RoomyLayer):
                layer.reorder_cache(kept)
            elif layer.is_initialized:
                layer.keep(len(rows), holes, fillers)
        self.mask, self._lags = self.mask[kept], self._lags[kept]

    def absorb(self, other: "CachedTarget", own_columns: int) -> None:
        """Append its rows. Of this one's columns, only the last `own_columns` still count."""
        for layer, added in zip(self._cache.layers, other._cache.layers, strict=True):
            if layer.is_initialized:
                layer.drop_first(self.mask.shape[1] - own_columns)
                layer.absorb(added)
        self._lags = torch.cat([self._lags, other._lags])
        masks = (self.mask[:, -own_columns:], other.mask)
        width = max(mask.shape[1] for mask in masks)
        self.mask = torch.cat([functional.pad(mask, (width - mask.shape[1], 0)) for mask in masks])
