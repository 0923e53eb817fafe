"""Decode images with Pillow, and video and sound with PyAV."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy

from ..errors import BrokenRowError, StepError
from .content import Part
from .media import label, read_media

MAX_IMAGE_PIXELS = 2**26
MAX_VIDEO_PIXELS = 2**30
MAX_AUDIO_SECONDS = 3600
MEDIA_EXTRA = "install draftline's extra `media`, or add it to the task's `reqs`"
# Not the playlists, which would have FFmpeg open further files and addresses.
_CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,flv,asf,ogg,wav,mp3,flac,aac,aiff,au,amr"


def _package(name: str, needed_for: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        package = {"PIL": "pillow"}.get(name.partition(".")[0], name)
        message = f"{needed_for} needs the package {package}: {MEDIA_EXTRA}"
        raise StepError("missing-package", message) from None


def image(part: Part) -> Any:
    """Decode an image as vLLM does: in RGB, upright, and on white where it is transparent."""
    images, operations = (_package(f"PIL.{name}", "an image") for name in ("Image", "ImageOps"))
    try:
        opened = images.open(io.BytesIO(read_media(part)))
        if opened.width * opened.height > MAX_IMAGE_PIXELS:
            raise images.DecompressionBombError
        upright = operations.exif_transpose(opened).convert("RGBA")
    except images.DecompressionBombError:
        raise BrokenRowError(f"{label(part)} has more than {MAX_IMAGE_PIXELS:,} pixels") from None
    except images.UnidentifiedImageError:
        raise BrokenRowError(f"{label(part)} is broken: its format is unknown") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BrokenRowError(f"{label(part)} is broken: {error}") from None
    return images.alpha_composite(images.new("RGBA", upright.size, "white"), upright).convert("RGB")


@contextmanager
def _stream(part: Part, kind: str) -> Iterator[Any]:
    av = _package("av", kind)
    try:
        data = io.BytesIO(read_media(part))
        with av.open(data, options={"format_whitelist": _CONTAINERS}) as container:
            streams = getattr(container.streams, kind)
            if not streams:
                raise BrokenRowError(f"{label(part)} holds no {kind}")
            yield streams[0]
    except av.FFmpegError as error:
        raise BrokenRowError(f"{label(part)} is broken: {error.strerror}") from None


@dataclass(frozen=True)
class Video:
    frames: Any
    """[chosen, height, width, 3]"""
    chosen: list[int]
    total: int
    fps: float


def video(part: Part, choose: Callable[[int, float], Sequence[int]]) -> Video:
    """Decode a video. `choose` picks the frames to keep, from their count and the frame rate."""
    with _stream(part, "video") as stream:
        total = sum(bool(packet.size) for packet in stream.container.demux(stream))
        fps = float(stream.average_rate or 24)
        size = {"width": stream.codec_context.width, "height": stream.codec_context.height}
    chosen = []
    if total:
        chosen = list(choose(total, fps))
    if len(chosen) * size["width"] * size["height"] > MAX_VIDEO_PIXELS:
        raise BrokenRowError(
            f"the frames of {label(part)} have more than {MAX_VIDEO_PIXELS:,} pixels"
        )
    with _stream(part, "video") as stream:
        numbered, wanted = enumerate(stream.container.decode(stream)), set(chosen)
        kept = {n: frame.to_ndarray(format="rgb24", **size) for n, frame in numbered if n in wanted}
    chosen = [number for number in chosen if number in kept]
    if not chosen:
        raise BrokenRowError(f"{label(part)} has no frames")
    return Video(numpy.stack([kept[number] for number in chosen]), chosen, total, fps)


def audio(part: Part, rate: int) -> Any:
    """Decode sound to mono [samples], at `rate` samples a second."""
    resampler = _package("av", "audio").AudioResampler("fltp", rate=rate)
    pieces, samples = [], 0
    with _stream(part, "audio") as stream:
        for frame in stream.container.decode(stream):
            pieces += resampler.resample(frame)
            samples += frame.samples
            if samples > MAX_AUDIO_SECONDS * frame.sample_rate:
                raise BrokenRowError(f"{label(part)} is longer than {MAX_AUDIO_SECONDS} s")
        pieces += resampler.resample(None)
    if not pieces:
        raise BrokenRowError(f"{label(part)} has no sound")
    return numpy.concatenate([piece.to_ndarray().mean(0) for piece in pieces])
