"""The target, made ready for decoding once: the forward pass that suits it and its device."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ...cpu.weights import pack_linear_layers
from .cache_layer import InPlaceCacheLayer
from .capture import capturing, last_logits
from .llama import PackedLlama, is_llama


def allows_gaps(model: Any) -> bool:
    """Whether masked columns in mid-sequence do no harm. In a window or a recurrence they do."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


@dataclass(frozen=True)
class Capture:
    """The states that a forward pass hands back: the inputs of `layers`, and the `final` one."""

    layers: Sequence[int] = ()
    final: bool = False


class ModelRunner:
    """On a CPU every family gets packed weights, and the Llama kind also a leaner forward pass."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self._llama = None
        if is_llama(model) and allows_gaps(model):
            self._llama = PackedLlama(model)
        else:
            pack_linear_layers(model)
        layers = DynamicCache(config=model.config).layers
        self.is_recurrent = any(hasattr(layer, "recurrent_states") for layer in layers)
        # Other kernels take no mask of our own.
        kernel = model.config.get_text_config()._attn_implementation
        self.verifies_trees = allows_gaps(model) and kernel in ("sdpa", "eager")
        # transformers renamed the argument within the versions that we support.
        named = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in named else "past_key_values"

    def new_cache(self) -> Any:
        cache = DynamicCache(config=self.model.config)
        if self._llama:
            cache.layers = [InPlaceCacheLayer()]
        else:
            cache.layers = [
                InPlaceCacheLayer() if type(layer) is DynamicLayer else layer
                for layer in cache.layers
            ]
        return cache

    def forward(
        self,
        tokens: Tensor,
        real: Tensor,
        arguments: dict[str, Tensor],
        cache: Any,
        wanted: int,
        capture: Capture,
        visible: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Logits [batch, wanted, vocabulary] of the last tokens, and states [batch, new, hidden].

        `tokens` are [batch, new]. `real` [batch, columns] marks the columns that count, the new
        ones included. `arguments` has `position_ids`, and the tensors of any media. `visible`
        [batch, 1, new, columns] takes the place of causal attention.
        """
        if self._llama:
            positions = arguments["position_ids"]
            [layers] = cache.layers
            return self._llama.forward(
                tokens, positions, real, layers, wanted, capture.layers, visible
            )
        mask = real.long()
        if visible is not None:
            mask = torch.where(visible, 0.0, torch.finfo(self.model.dtype).min).to(self.model.dtype)
        with capturing(self.model, capture.layers, capture.final) as states:
            output = self.model(
                input_ids=tokens,
                attention_mask=mask,
                use_cache=True,
                logits_to_keep=last_logits(self.model, wanted, tokens.shape[1]),
                **{self._cache_argument: cache},
                **arguments,
            )
        return output.logits[:, -wanted:], states
