"""Keep the inputs of a few decoder layers, rather than of all as `output_hidden_states` does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...formats.names import FINAL, layer_name
from ...targets.classes import decoder_layers, final_norm


def last_logits(model: Any, count: int, width: int) -> int | Tensor:
    """A value for `logits_to_keep`. Given a number, layers that share KV skip all other tokens."""
    if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
        return torch.arange(width - count, width, device=model.device)
    return count


def one_stream(model: Any, state: Tensor) -> Tensor:
    """The one state [batch, tokens, hidden] of a model that keeps several residual streams.

    Of hyper-connections, vLLM hands a draft the mean. Of Gemma 3n's AltUp streams, only the active
    one passes through the layers.
    """
    if state.dim() < 4:
        return state
    config = model.config.get_text_config()
    if hasattr(config, "hc_mult"):
        return state.mean(2)
    if hasattr(config, "altup_active_idx"):
        return state[config.altup_active_idx]
    return state


@contextmanager
def capturing(
    model: Any, layers: Sequence[int], final: bool = False
) -> Iterator[dict[str, Tensor]]:
    """A mapping that each forward pass fills with [batch, tokens, hidden] states."""
    states: dict[str, Tensor] = {}

    def keep(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A copy, because some layers add to the residual stream in place.
        states[name] = one_stream(model, args[0] if args else kwargs["hidden_states"]).clone()

    with ExitStack() as hooks:
        for layer in layers:
            stack = decoder_layers(model)
            if layer == len(stack):
                module = final_norm(model)
            else:
                module = stack[layer]
            hook = partial(keep, layer_name(layer))
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        if final:
            norm = final_norm(model)
            hooks.enter_context(norm.register_forward_hook(lambda *x: states.update({FINAL: x[2]})))
        yield states
