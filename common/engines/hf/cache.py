"""The target's KV cache for one batch, with roll-back."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .cache_layer import InPlaceCacheLayer
from .media import MediaInputs
from .runner import Capture, ModelRunner
from .tree import visible_columns

PREFILL_COLUMNS = 1024
"""Prompts are fed in chunks of this width. The attention mask of a padded batch has an entry for
each pair of a new and a cached column, so in one piece it would grow with the length squared."""
# More tokens at once gain a CPU nothing, and their activations outgrow its cache.
_CPU_PREFILL_TOKENS, _LEAST_COLUMNS = 512, 8


@dataclass(frozen=True)
class Fed:
    """What the target computed for new columns."""

    logits: Tensor
    """[batch, wanted, vocabulary], of the last columns."""
    states: dict[str, Tensor]
    """Each [batch, new, hidden]."""
    positions: Tensor
    """[batch, new]"""
    target_positions: Tensor | None
    """[batch, new, 3]: those of an M-RoPE target, once media set them apart from `positions`."""


class CachedTarget:
    """Feeds columns of tokens to the target. `mask` tells which columns count for each row."""

    def __init__(self, network: ModelRunner, rows: int, capture: Capture) -> None:
        self._network, self._capture = network, capture
        self._cache = network.new_cache()
        # Where transformers cannot undo a recurrence, go back to a copy and feed the kept tokens.
        self._replays = False
        self._before: tuple[Any, Tensor] | None = None
        self.mask = torch.zeros(rows, 0, dtype=torch.bool, device=network.device)
        # After media, an M-RoPE target's positions lag behind the count of its tokens.
        self._lags = torch.zeros(rows, 1, dtype=torch.int64, device=network.device)
        self._has_lags = False

    def prefill(self, tokens: Tensor, real: Tensor, media: MediaInputs | None) -> Fed:
        """tokens, real [batch, width], padded on the left. The logits are the last column's."""
        width = PREFILL_COLUMNS
        if tokens.is_cpu:
            width = max(_CPU_PREFILL_TOKENS // len(tokens), _LEAST_COLUMNS)
        if media or self._network.is_recurrent or tokens.shape[1] <= width:
            return self.feed(tokens, real, 1, media)
        chunks = zip(tokens.split(width, 1), real.split(width, 1), strict=True)
        fed = [self.feed(*chunk, wanted=1) for chunk in chunks]
        states = {name: torch.cat([each.states[name] for each in fed], 1) for name in fed[0].states}
        return Fed(fed[-1].logits, states, torch.cat([each.positions for each in fed], 1), None)

    def feed(
        self,
        tokens: Tensor,
        real: Tensor,
        wanted: int,
        media: MediaInputs | None = None,
        depths: Tensor | None = None,
    ) -> Fed:
        """tokens, real [batch, new]. The logits are those of the last `wanted` columns.

        With `depths` [batch, new], the columns are a draft tree.
        """
        if self._replays:
            self._before = (copy.deepcopy(self._cache), tokens)
        self.mask = torch.cat([self.mask, real], dim=1)
        positions = (self.mask.cumsum(1)[:, -tokens.shape[1] :] - 1).clamp_(min=0)
        visible = None
        if depths is not None:
            new, positions = tokens.shape[1], positions[:, :1] + depths
            visible = self.mask[:, None, None].repeat(1, 1, new, 1)
            visible[:, 0, :, -new:] &= visible_columns(depths)
        arguments = {"position_ids": positions - self._lags}
        target_positions = None
        if media:
            arguments |= media.for_model()
        if media and media.positions is not None:
            target_positions, self._has_lags = media.positions, True
            self._lags = positions[:, -1:] - media.positions[:, -1].amax(-1, keepdim=True)
        elif self._has_lags:
            target_positions = arguments["position_ids"][..., None].expand(-1, -1, 3)
        logits, states = self._network.forward(
            tokens, self.mask, arguments, self._cache, wanted, self._capture, visible
        )
        return Fed(logits, states, positions, target_positions)

    def move_column(self, fed: Fed, row: int, source: int, to: int) -> None:
        """Put one of the columns that were just fed in the place of another of its position."""
        new = fed.positions.shape[1]
        for layer in self._cache.layers:
            if layer.is_initialized:
                for tensor in (layer.keys, layer.values):
                    tensor[row, ..., to - new, :] = tensor[row, ..., source - new, :]
        for state in fed.states.values():
            state[row, to] = state[row, source]

    def prepare_roll_back(self, depth: int) -> None:
        """Have windows and recurrences remember enough to undo `depth` tokens."""
        activate = self._cache.activate_past_recording
        if inspect.signature(activate).parameters:
            activate(recurrent_states_to_keep=depth)
        elif self._network.is_recurrent:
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
        if max(rejected) > shared:
            ends = columns - torch.tensor(rejected, device=self.mask.device)
            self.mask = self.mask & (torch.arange(columns, device=ends.device) < ends[:, None])
        self.mask = self.mask[:, : columns - shared]
        self._cache.crop(-shared)

    def keep(self, rows: list[int]) -> None:
        moves = [(to, row) for to, row in enumerate(rows) if to != row]
        kept = torch.tensor(rows, device=self.mask.device)
        holes, fillers = kept.new_tensor(moves).reshape(-1, 2).T
        for layer in self._cache.layers:
            if not isinstance(layer, InPlaceCacheLayer):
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
