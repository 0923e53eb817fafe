"""The processor of a twin: the target's own class, set to make a few tokens of each file."""

from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING

from ...errors import StepError
from ..config import nested_values
from .template import stand_in_template

# The attribute that processors read from a tokenizer, its text, and the config's key for its id.
# Some code has the text built in, so it is that of the families that do.
_TOKENS = (
    ("image_token", "<image>", "image_token_id"),
    ("video_token", "<|video_pad|>", "video_token_id"),
    ("audio_token", "<audio>", "audio_token_id"),
    ("vision_start_token", "<|vision_start|>", "vision_start_token_id"),
    ("vision_end_token", "<|vision_end|>", "vision_end_token_id"),
    ("vision_bos_token", "<|vision_start|>", "vision_start_token_id"),
    ("vision_eos_token", "<|vision_end|>", "vision_end_token_id"),
    ("audio_bos_token", "<sound>", "audio_start_token_id"),
    ("audio_eos_token", "</sound>", "audio_end_token_id"),
)
SPECIAL_TOKENS = {attribute: text for attribute, text, _ in _TOKENS}
TEMPLATE = stand_in_template(
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'audio' %}<sound><audio></sound>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}<|vision_start|><image><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}"
)
_SIDE_TOKENS, _FRAMES = 3, 4
# The same for images and video, as published checkpoints have them and as vLLM assumes.
_LEVELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_VISUAL = {"image_processor": IMAGE_PROCESSOR_MAPPING, "video_processor": VIDEO_PROCESSOR_MAPPING}


def token_ids(tokenizer: Any) -> dict[str, int]:
    added = tokenizer.get_added_vocab()
    return {key: added[text] for _, text, key in _TOKENS if text in added}


def stand_in_processor(config: Any, tokenizer: Any) -> Any:
    """With transformers' defaults for the model's type, but for the sizes that the config has."""
    own, stored = transformers.PROCESSOR_MAPPING.get(type(config), None), config.to_dict()
    if own is None:
        raise StepError("no-twin", f"transformers has no processor for {config.model_type}")
    vision: dict[str, Any] = next(nested_values(stored, "vision_config"), {})
    sizes = {k: size for k, size in vision.items() if k in ("patch_size", "temporal_patch_size")}
    if "spatial_merge_size" in vision:
        sizes["merge_size"] = vision["spatial_merge_size"]
    factor = stored.get("scale_factor")
    if factor:
        sizes = {"max_image_size": {"longest_edge": vision["image_size"]}}
    parts: dict[str, Any] = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if factor:
        parts["image_seq_len"] = (vision["image_size"] // vision["patch_size"] // factor) ** 2
    for name in own.get_attributes():
        if name in _VISUAL:
            found = _VISUAL[name][type(config)]
            if isinstance(found, dict):
                backends = found
            else:
                backends = {"torchvision": found}
            chosen = backends.get("pil") or backends.get("torchvision")
            if not chosen:
                raise ImportError("torchvision")
            parts[name] = chosen(**sizes, **_LEVELS)
        elif name != "tokenizer":
            bins = next(nested_values(stored, "num_mel_bins"))
            parts[name] = transformers.FEATURE_EXTRACTOR_MAPPING[type(config)](feature_size=bins)
    return own(**parts)


def shrink_processor(processor: Any) -> None:
    for name in _VISUAL:
        part: Any = getattr(processor, name, None)
        if hasattr(part, "do_image_splitting"):
            part.do_image_splitting = False
        if hasattr(part, "max_frames"):
            part.max_frames = _FRAMES
        if hasattr(part, "merge_size"):
            token = (part.patch_size * part.merge_size) ** 2
            most = token * _SIDE_TOKENS**2 * (_FRAMES if name == "video_processor" else 1)
            part.size = type(part.size)(shortest_edge=token, longest_edge=most)
