"""A target's processor: from a chat's text and media to token ids and its encoders' inputs."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from ..errors import BrokenRowError, StepError
from ..prompts import decoding
from ..prompts.content import Part, kind_of
from .classes import text_generator
from .target import Target

# As vLLM takes them, where the processor does not choose.
_FRAMES = 32
_RATES = ("fps", "num_frames")
_LARGEST_METADATA = 1024


@dataclass(frozen=True)
class Processed:
    ids: list[int]
    per_token: dict[str, Tensor]
    """Each [tokens], such as the kind of each token."""
    tensors: dict[str, Tensor]
    """Each has the media along its first axis."""

    def per_token_of(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """For ids with the same placeholders, and other text."""
        tables = {
            k: dict(zip(self.ids, v.tolist(), strict=True)) for k, v in self.per_token.items()
        }
        return {
            k: torch.tensor([table.get(token, 0) for token in ids]) for k, table in tables.items()
        }

    @property
    def metadata(self) -> dict[str, Tensor]:
        """Grids, sizes and lengths, without the pixels and the sound."""
        heard = self.tensors.get("feature_attention_mask")
        small = {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor.dim() <= 2 and tensor.numel() <= _LARGEST_METADATA and tensor is not heard
        }
        return small | ({} if heard is None else {"audio_seqlens": heard.sum(-1)})


class Processor:
    def __init__(self, target: Target, arguments: Mapping[str, Any]) -> None:
        self._name, self._is_twin, self.arguments = target.name, target.is_twin, arguments
        self._processor = copy.copy(target.processor)
        # As in vLLM, they also replace the processor's own settings, which a call may not read.
        for name in arguments.keys() & vars(self._processor):
            setattr(self._processor, name, arguments[name])

    def _part(self, *names: str) -> Any:
        found = (getattr(self._processor, name, None) for name in names)
        part = next((each for each in found if each is not None), None)
        if part is None:
            raise StepError(
                "unsupported-model", f"{self._name} has no {names[0].replace('_', ' ')}"
            )
        return part

    def _choose_frames(self, total: int, fps: float) -> list[int]:
        from transformers.video_utils import VideoMetadata

        own = self._part("video_processor")
        asked = {key: self.arguments[key] for key in _RATES if key in self.arguments}
        rates = asked or {key: getattr(own, key, None) for key in _RATES if own.do_sample_frames}
        if not any(rates.values()):
            count = min(total, _FRAMES, getattr(own, "max_frames", None) or total)
            return list(numpy.linspace(0, total - 1, count, dtype=int).tolist())
        metadata = VideoMetadata(total_num_frames=total, fps=fps, duration=total / fps)
        in_a_patch = getattr(own, "temporal_patch_size", None)
        return list(map(int, own.sample_frames(metadata, **rates, temporal_patch_size=in_a_patch)))

    def _decoded(self, media: Sequence[Part]) -> dict[str, Any]:
        def of(kind: str) -> list[Part]:
            return [part for part in media if kind_of(part) == kind]

        inputs: dict[str, Any] = {}
        images = of("image")
        if images:
            inputs["images"] = list(map(decoding.image, images))
        videos = [decoding.video(part, self._choose_frames) for part in of("video")]
        if videos:
            inputs["videos"], inputs["do_sample_frames"] = [each.frames for each in videos], False
            inputs["video_metadata"] = [
                {"total_num_frames": each.total, "fps": each.fps, "frames_indices": each.chosen}
                for each in videos
            ]
            if self._is_twin:
                # Some classes put a size of their own over the saved one.
                inputs["videos_kwargs"] = {"size": dict(self._part("video_processor").size)}
        sounds = of("audio")
        if sounds:
            rate = self._part("feature_extractor", "audio_processor").sampling_rate
            inputs["audio"] = [decoding.audio(part, rate) for part in sounds]
        return inputs

    def __call__(self, text: str, media: Sequence[Part]) -> Processed:
        """`text` holds one placeholder for each of `media`."""
        fixed = {"text": [text], "add_special_tokens": False, "return_tensors": "pt"}
        try:
            output = dict(self._processor(**{**self.arguments, **self._decoded(media), **fixed}))
        except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
            raise BrokenRowError(f"the processor refuses it: {error!s:.300}") from None
        ids = output.pop("input_ids")
        output.pop("attention_mask", None)
        tensors = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        per_token = {k: tensors.pop(k)[0] for k in list(tensors) if k.endswith("type_ids")}
        return Processed(ids[0].tolist(), per_token, tensors)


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
