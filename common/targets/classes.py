"""Which transformers class stands for a config, and where its text decoder lies."""

from typing import Any

import transformers
from torch import nn

from ..errors import StepError
from .tensor_names import NORM_NAMES

# From the least that can generate text, to the whole checkpoint.
_AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}


def auto_classes(config: Any, remote: bool) -> list[str]:
    """The names of the auto classes that take this config, natively or through its own code."""
    own: dict[str, str] = {}
    if remote:
        own = config.to_dict().get("auto_map") or {}
    native = [
        n for n, table in _AUTO_CLASSES.items() if type(config) in getattr(transformers, table)
    ]
    found = native or [name for name in _AUTO_CLASSES if name in own]
    if found:
        return found
    raise StepError(
        "unsupported-model",
        f"transformers has no class that generates text for {config.model_type}. If the checkpoint "
        "ships its own code, set trust_remote_code.",
    )


def without_speech(config: Any) -> Any:
    """Omni models would also load a talker, which no draft needs."""
    if config.to_dict().get("enable_audio_output"):
        config.enable_audio_output = False
    return config


def text_generator(model: Any) -> Any:
    return dict(model.named_children()).get("thinker", model)


def decoder(model: Any) -> Any:
    """The stack of layers without the head. Some classes answer `get_decoder` with themselves."""
    found = model.get_decoder()
    if found is model:
        return dict(model.named_children()).get("model", found)
    return found


def decoder_layers(model: Any) -> nn.ModuleList:
    stacks = [part for part in decoder(model).children() if isinstance(part, nn.ModuleList)]
    if not stacks:
        raise StepError("unsupported-model", f"the decoder of {type(model).__name__} has no layers")
    return max(stacks, key=len)


def final_norm(model: Any) -> nn.Module:
    parts: dict[str, nn.Module] = dict(decoder(model).named_children())
    for name in NORM_NAMES:
        if name in parts:
            return parts[name]
    raise StepError("unsupported-model", f"the decoder of {type(model).__name__} has no final norm")
