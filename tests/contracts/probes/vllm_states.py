"""Run the `forward` that vLLM would use on CUDA, over stub layers, and say what it captures.

Reads a JSON object of cases, each with an `architecture` and perhaps a `text` architecture for its
language model and an `override`. The residual stream after n layers holds the number n, so a right
class gives the ids that it was asked for.
"""

import inspect
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import torch
from absent import make_up
from exchange import answer_each

LAYERS = 6
ASKED = (1, 3, LAYERS)
TOKENS, WIDTH = 2, 4


def pretend_cuda():
    """vLLM picks a class by `is_cuda` as it imports the family's package."""
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    platforms._current_platform = CpuPlatform()
    # The layers that all families share would reach for a GPU, so they load first.
    import_module("vllm.model_executor.models.deepseek_v2")
    import_module("vllm.model_executor.models.qwen3_next")
    make_up("triton", "flashinfer", "cutlass", "cuda", "torchvision", "vllm._C")
    CpuPlatform.is_cuda = lambda self: True


def stream(value):
    return torch.full((TOKENS, WIDTH), float(value))


class Layer(torch.nn.Module):
    """As vLLM's layers do, it gives its output in two parts, whose sum is the stream."""

    use_attn_reduce_scatter_for_moe = use_sequence_parallel_moe = False

    def __init__(self, number, is_split=True):
        super().__init__()
        self.number, self.is_split = number, is_split

    def forward(self, *_, **__):
        if self.is_split:
            return stream(0.25), stream(self.number + 0.75)
        return stream(self.number + 1)


def captures(each):
    forward = getattr(each, "forward", None)
    names = inspect.unwrap(forward).__code__.co_names if inspect.isfunction(forward) else ()
    return "layers" in names and any("hidden_state" in name for name in names)


def decoder_of(outer):
    """The class that loops over the layers: the first such that `outer` builds, at any depth."""
    waiting = [outer]
    for each in waiting:
        if captures(each):
            return each
        named = [getattr(each, "model_cls", None)]
        for base in each.__mro__:
            module = vars(sys.modules[base.__module__])
            for method in filter(inspect.isfunction, vars(base).values()):
                named += [module.get(name) for name in inspect.unwrap(method).__code__.co_names]
        for found in named:
            is_model = inspect.isclass(found) and issubclass(found, torch.nn.Module)
            if is_model and re.search("Model|ForCausalLM", found.__name__) and found not in waiting:
                waiting.append(found)
    raise LookupError(f"found no decoder in {outer.__name__}")


def hollow(real, **attributes):
    """An instance that was never built. Each feature that it is asked about is off."""
    kind = type(real.__name__, (real,), {"__getattr__": lambda self, name: None})
    instance = object.__new__(kind)
    vars(instance).update(attributes)
    return instance


def by_forward(outer):
    decoder = decoder_of(outer)
    one_rank = SimpleNamespace(is_first_rank=True, is_last_rank=True, world_size=1)
    inspect.unwrap(decoder.forward).__globals__.update(
        get_pp_group=lambda: one_rank,
        fused_allreduce_rms_norm=lambda hidden, residual, *_, **__: (hidden + residual, None),
    )
    model = hollow(
        decoder,
        layers=[Layer(number) for number in range(LAYERS)],
        start_layer=0,
        end_layer=LAYERS,
        aux_hidden_state_layers=ASKED,
        config=SimpleNamespace(num_hidden_layers=LAYERS, hidden_size=WIDTH),
        hidden_size=WIDTH,
        norm=lambda hidden, *residual: (hidden, None),
        project_per_layer_inputs=lambda *_: None,
    )
    return model.forward(None, torch.arange(TOKENS), None, stream(0))[1]


def by_hooks(outer):
    """vLLM's Transformers backend hooks the layers of transformers' own model."""
    layers = torch.nn.Sequential(*(Layer(number, is_split=False) for number in range(LAYERS)))
    names = {number: str(number) for number in range(LAYERS)}
    model = hollow(outer, model=layers, _layer_names=names, _aux_hidden_states=[])
    model.set_aux_hidden_state_layers(ASKED)
    layers(stream(0))
    return model._aux_hidden_states


def examine(case):
    from vllm.model_executor.models.interfaces import supports_eagle3
    from vllm.model_executor.models.registry import ModelRegistry

    [architecture, *_] = [name for name in case["architectures"] if name in ModelRegistry.models]
    outer = ModelRegistry.models[architecture].load_model_cls()
    if case.get("override"):
        module, name = case["override"].split(":")
        outer = getattr(import_module(module), name)
    if not supports_eagle3(outer):
        return {"supports_eagle3": False}
    if case.get("text"):
        outer = ModelRegistry.models[case["text"]].load_model_cls()
    if ".models.transformers" in outer.__module__:
        states = by_hooks(outer)
    else:
        states = by_forward(outer)
    return {"supports_eagle3": True, "asked": ASKED, "got": [each.mean().item() for each in states]}


pretend_cuda()
answer_each(examine)
