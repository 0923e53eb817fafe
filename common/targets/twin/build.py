"""A twin of a target: its class and features, shrunken, with random weights under its own names."""

import copy
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from ...errors import StepError
from ..classes import auto_classes, without_speech
from ..config import TargetShape
from ..families import FAMILIES, Family
from ..target import TWIN_MARK, Target, needing_media_packages
from . import processor as twin_processor
from .head import add_head
from .shrink import shrink, with_vocabulary
from .template import stand_in_template

MAX_PARAMETERS = 300_000_000
_STAND_IN_VOCABULARY = 512
# A processor may add some of its own.
_ADDED_TOKENS = 8


@dataclass
class Twin:
    """`real` and `stand_ins` say, in words, what was taken from the target and what was not."""

    model_class: str = ""
    parameters: int = 0
    real: list[str] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)


def _default_config(model_type: str, twin: Twin) -> Any:
    family = FAMILIES.get(model_type, Family())
    native = family.nearest_native
    if native:
        twin.stand_ins.append(f"the nearest native class, {native}, for code that is out of reach")
    try:
        return AutoConfig.for_model(native or model_type, **copy.deepcopy(family.published_config))
    except ValueError:
        raise StepError(
            "unsupported-model",
            f"transformers {transformers.__version__} has no model type {model_type}. "
            "Upgrade it, or put its config and code in reach, and set trust_remote_code.",
        ) from None


def _config(target: Target | None, model_type: str | None, twin: Twin) -> Any:
    if target is not None:
        # Native code first, so that a rehearsal runs no more of a stranger's than it must.
        for candidate in dict.fromkeys([Target(target.name), target]):
            if candidate.is_runnable():
                twin.real.append("config")
                return candidate.config
        model_type = target.stored_config().get("model_type", model_type)
    if not model_type:
        raise StepError(
            "model-not-found", "the checkpoint is out of reach, and the recipe gives no model.type"
        )
    twin.stand_ins.append(f"transformers' default config for {model_type}")
    return _default_config(model_type, twin)


def _tokenizer(target: Target | None, twin: Twin) -> Any:
    """The real one, or None."""
    try:
        tokenizer = None
        if target and target.file("tokenizer_config.json"):
            tokenizer = target.tokenizer
    except StepError:
        tokenizer = None
    # With its vocabulary file missing, transformers makes a tokenizer of special tokens alone.
    if tokenizer is None or not tokenizer.encode("a b", add_special_tokens=False):
        twin.stand_ins.append("a byte-level tokenizer and a plain chat template")
        return None
    twin.real.append("tokenizer")
    if target and target.chat_template:
        tokenizer.chat_template = target.chat_template
        twin.real.append("chat template")
    else:
        twin.stand_ins.append("a plain chat template, as the checkpoint has none")
        tokenizer.chat_template = TEMPLATE
    return tokenizer


def _small_config(config: Any, stand_in: Any) -> Any:
    small = shrink(config.to_dict())
    if stand_in is not None:
        known = twin_processor.token_ids(stand_in)
        small = with_vocabulary(small, _STAND_IN_VOCABULARY, len(stand_in) + _ADDED_TOKENS, known)
    if type(config).__module__.startswith("transformers."):
        small.pop("auto_map", None)
    return without_speech(type(config).from_dict(small))


def _random_model(config: Any, remote: bool) -> Any:
    # The last class holds the whole checkpoint, so its tensors get the real prefixes.
    auto_class = getattr(transformers, auto_classes(config, remote)[-1])
    with torch.device("meta"):
        planned = auto_class.from_config(config, trust_remote_code=remote)
    if planned.num_parameters() > MAX_PARAMETERS:
        name, largest = max(planned.named_parameters(), key=lambda item: item[1].numel())
        raise ValueError(f"it stays too large: {name} is {list(largest.shape)}")
    torch.manual_seed(0)
    model = auto_class.from_config(config, trust_remote_code=remote, dtype=torch.float32)
    for name, weight in model.named_parameters():
        # At its initial value, a norm that is skipped or misread would go unnoticed.
        if weight.dim() == 1 and ("norm" in name or "ln_" in name or "lm_head" in name):
            weight.data += torch.rand_like(weight) / 2
    return model


def _processor(target: Target | None, config: Any, stand_in: Any, twin: Twin) -> Any:
    if target and stand_in is None:
        twin.real.append("processor, at a small size")
        processor = target.processor
    else:
        twin.stand_ins.append("a processor with default settings")
        with needing_media_packages(config.model_type):
            processor = twin_processor.stand_in_processor(config, stand_in)
    twin_processor.shrink_processor(processor)
    return processor


def build_twin(
    folder: Path, target: Target | None, model_type: str | None, with_media: bool = False
) -> Twin:
    """`target` is None if it is out of reach. It needs only a config, and never weights."""
    twin = Twin()
    config, tokenizer = _config(target, model_type, twin), _tokenizer(target, twin)
    if FAMILIES.get(config.model_type, Family()).twin_is_text_only and not with_media:
        twin.stand_ins.append("the text model alone, without its towers")
        config = config.get_text_config()
    remote = not type(config).__module__.startswith("transformers.")
    stand_in: Any = None
    if tokenizer is None and with_media:
        stand_in = stand_in_tokenizer(twin_processor.TEMPLATE, twin_processor.SPECIAL_TOKENS)
    elif tokenizer is None:
        stand_in = stand_in_tokenizer()
    try:
        model = _random_model(_small_config(config, stand_in), remote)
    except StepError:
        raise
    except Exception as error:  # Each model class refuses a config in its own way.
        said = f"cannot build a small {config.model_type}: {type(error).__name__}: {error}"
        if "config" not in twin.real:
            said += ". Its class's defaults may be incomplete: put the real config.json in reach."
        raise StepError("no-twin", said) from error
    setattr(model.config, TWIN_MARK, True)
    model.save_pretrained(folder)
    add_head(folder, TargetShape.of(model.config.to_dict()))
    (tokenizer or stand_in).save_pretrained(folder)
    # With this file, transformers may choose another class of tokenizer, as for the target.
    tekken = None
    if target and tokenizer:
        tekken = target.file("tekken.json")
    if tekken:
        shutil.copyfile(tekken, folder / tekken.name)
    if with_media:
        _processor(target, model.config, stand_in, twin).save_pretrained(folder)
    twin.model_class, twin.parameters = type(model).__name__, model.num_parameters()
    return twin


TEMPLATE = stand_in_template("{{ message.content }}")


def stand_in_tokenizer(template: str = TEMPLATE, special: dict[str, str] | None = None) -> Any:
    tokens = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|start|>",
        eos_token="<|end|>",
        chat_template=template,
        **({"model_specific_special_tokens": special, "pad_token": "<|end|>"} if special else {}),
    )
