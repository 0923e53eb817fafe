"""Small multimodal targets of the real classes, and rows with media for them."""

import json

from common.targets.twin.build import build_twin
from tests.support.commands import ROOT
from tests.support.tiny import write_jsonl

EXAMPLES = (ROOT / "examples/prompts/media.jsonl").read_text().splitlines()
IMAGES, VIDEOS, SOUNDS = (
    [json.loads(row)["messages"][0]["content"][0] for row in EXAMPLES if f"{kind}_url" in row]
    for kind in ("image", "video", "audio")
)
TAKES = {
    "qwen3_5": [IMAGES, VIDEOS],
    "qwen3_omni_moe": [IMAGES, VIDEOS, SOUNDS],
    "qwen3_vl": [IMAGES, VIDEOS],
    "idefics3": [IMAGES],
}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def save_target(folder, model_type):
    """Holds model/ and prompts.jsonl: text, each kind alone, all at once, and an image later."""
    build_twin(folder / "model", None, model_type, with_media=True)
    kinds = TAKES[model_type]
    rows = [[user("Say hello")], *([user(kind[0], "What is it?")] for kind in kinds)]
    rows += [[user("These:", *(kind[1] for kind in kinds), "and", IMAGES[2], "Well?")]]
    rows += [[user("Hi"), user("Look", IMAGES[3])], [user("Say more than that")]]
    write_jsonl(folder / "prompts.jsonl", ({"messages": row} for row in rows))
    return folder
