"""Write images.jsonl and media.jsonl: model-written questions about generated pictures and tones.

Needs the extra `media`. Everything is held in data URIs, so each file travels alone.
"""

import base64
import io
import json
import math
import random
import wave
from pathlib import Path

import av
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "black", "pink")
QUESTIONS = (
    "Describe this image.",
    "Describe the shapes and their colours.",
    "What do you see in this picture? Give details.",
    "Write a short caption for this image, then explain it.",
    "How many shapes are there, and where is each one?",
    "Explain this drawing to someone who cannot see it.",
)
SIDE = 96


def picture(draw: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), draw.choice(("white", "lightgray", "lightblue")))
    pen = ImageDraw.Draw(image)
    corners = [(x, y) for x in (0.25, 0.75) for y in (0.25, 0.75)]
    for x, y in draw.sample(corners, draw.randint(1, 3)):
        circle = (x * SIDE, y * SIDE, draw.randint(SIDE // 7, SIDE // 4 - 2))
        pen.regular_polygon(circle, draw.choice((3, 4, 6, 48)), fill=draw.choice(COLOURS))
    return image


def image_file(draw: random.Random) -> bytes:
    picture(draw).quantize(4).save(stream := io.BytesIO(), "PNG", optimize=True)
    return stream.getvalue()


def video_file(draw: random.Random) -> bytes:
    """Two seconds in which a picture turns."""
    first, stream = picture(draw).resize((64, 64)), io.BytesIO()
    with av.open(stream, "w", "mp4") as container:
        track = container.add_stream("mpeg4", rate=2, width=64, height=64)
        for turn in range(4):
            container.mux(track.encode(av.VideoFrame.from_image(first.rotate(90 * turn))))
        container.mux(track.encode())
    return stream.getvalue()


def audio_file(draw: random.Random) -> bytes:
    rate, pitch, stream = 8000, draw.randint(200, 900), io.BytesIO()
    levels = (128 + 100 * math.sin(2 * math.pi * pitch * at / rate) for at in range(rate // 4))
    with wave.open(stream, "wb") as file:
        file.setparams((1, 1, rate, 0, "NONE", ""))
        file.writeframes(bytes(map(int, levels)))
    return stream.getvalue()


def row(media_type: str, data: bytes, question: str) -> str:
    key = f"{media_type.partition('/')[0]}_url"
    uri = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    content = [{"type": key, key: {"url": uri}}, {"type": "text", "text": question}]
    return json.dumps({"messages": [{"role": "user", "content": content}]}) + "\n"


if __name__ == "__main__":
    draw, folder = random.Random(0), Path(__file__).parent
    images = [row("image/png", image_file(draw), draw.choice(QUESTIONS)) for _ in range(160)]
    (folder / "images.jsonl").write_text("".join(images))
    videos = [row("video/mp4", video_file(draw), "What happens in this clip?") for _ in range(3)]
    sounds = [row("audio/wav", audio_file(draw), "What do you hear?") for _ in range(3)]
    (folder / "media.jsonl").write_text("".join(images[:4] + videos + sounds))
