"""A target of the Llama kind on a CPU, run through packed layers and not transformers' modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...cpu.layer import PackedLayer, RmsNorm, rotation
from ...cpu.matmul import is_plain_linear
from ...cpu.weights import packed
from ...formats.names import FINAL, layer_name
from ...targets.families import FAMILIES
from .cache_layer import InPlaceCacheLayer

# The classes whose forward pass this module repeats. Tests compare each with transformers.
CLASSES = tuple(family.llama_class for family in FAMILIES.values() if family.llama_class)


def is_llama(model: Any) -> bool:
    """Whether `PackedLlama` computes what this model does, given that it has no sliding window."""
    kind = type(model)
    if kind.__name__ not in CLASSES or not kind.__module__.startswith("transformers."):
        return False
    if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters()):
        return False
    projections = [module for name, module in model.named_modules() if name.endswith("_proj")]
    return model.config.hidden_act == "silu" and all(map(is_plain_linear, projections))


def _norm(module: Any) -> RmsNorm:
    return RmsNorm(module.weight, module.variance_epsilon)


def _attention_mask(
    layer: PackedLayer, real: Tensor, new: int, visible: Tensor | None
) -> Tensor | None:
    """real [batch, columns] -> the mask for its last `new` columns, if they need one."""
    columns = real.shape[1]
    if visible is None:
        if new in (1, columns) and real.all():
            return None
        visible = real[:, None, None] & torch.ones(new, columns, dtype=torch.bool).tril_(
            columns - new
        )
    return layer.mask_of(visible)


class PackedLlama:
    def __init__(self, model: Any) -> None:
        stack = model.model
        self._embedding, self._rope = stack.embed_tokens.weight.detach(), stack.rotary_emb
        self._head_size = size = stack.layers[0].self_attn.head_dim
        self._layers = [
            (
                _norm(layer.input_layernorm),
                PackedLayer(layer.self_attn, layer.mlp, size, rotated_pairs=size // 2),
                _norm(layer.post_attention_layernorm),
            )
            for layer in stack.layers
        ]
        self._kv_heads = self._layers[0][1].kv_heads
        self._final_norm, self._head = _norm(stack.norm), packed(model.lm_head.weight)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        real: Tensor,
        cache: InPlaceCacheLayer,
        wanted: int,
        captured: Sequence[int],
        visible: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Logits [batch, wanted, vocabulary] of the last tokens, and states [batch, new, hidden].

        `tokens` and `positions` are [batch, new]. `real` [batch, columns] marks the columns that
        count, the new ones included. `cache` holds all layers, as [batch, layers, heads, columns,
        size]. The states are the inputs of the layers `captured`, and the final one.
        `visible` [batch, 1, new, columns] takes the place of causal attention.
        """
        batch, new = tokens.shape
        hidden = torch.embedding(self._embedding, tokens)
        cos, sin = (each[..., : self._head_size // 2] for each in self._rope(hidden, positions))
        rotations = rotation(cos, sin, self._head_size)
        mask = _attention_mask(self._layers[0][1], real, new, visible)

        if not cache.is_initialized:
            empty = hidden.new_empty(batch, len(self._layers), self._kv_heads, 0, self._head_size)
            cache.lazy_initialization(empty, empty)
        cache.add_columns(batch, new)
        keys, values = cache.keys.unbind(1), cache.values.unbind(1)
        new_keys = cache.keys[..., -new:, :].unbind(1)
        new_values = cache.values[..., -new:, :].unbind(1)

        states = {}
        for number, (attention_norm, layer, mlp_norm) in enumerate(self._layers):
            if number in captured:
                states[layer_name(number)] = hidden
            query, key, value = layer.project(attention_norm(hidden), rotations)
            new_keys[number].copy_(key)
            new_values[number].copy_(value)
            hidden = layer.attend(query, keys[number], values[number], mask).add_(hidden)
            hidden = layer.feed_forward(mlp_norm(hidden)).add_(hidden)
        if len(self._layers) in captured:
            states[layer_name(len(self._layers))] = hidden
        states[FINAL] = self._final_norm(hidden)
        return self._head(states[FINAL][:, -wanted:]), states
