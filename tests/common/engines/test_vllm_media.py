"""Prompts with media on a real vLLM, which renders them itself."""

import os

import pytest
import torch
from safetensors.torch import load_file

from common.targets.classes import final_norm
from common.targets.target import Target
from tests.support.commands import DUMP, QUERY, ROOT, conversations, run_step
from tests.support.media import save_target
from tests.support.vllm import ON_A_CPU

pytestmark = [pytest.mark.vllm, pytest.mark.media]

FLAGS = ["--dtype", "float32", "--enforce-eager", "--skip-mm-profiling"]


def test_vllm_answers_and_dumps_images_and_video_as_transformers_does(vllm, tmp_path, monkeypatch):
    model = save_target(tmp_path, "qwen3_vl") / "model"
    (programs := tmp_path / "programs").mkdir()
    (programs / "vllm").symlink_to(vllm / "vllm")
    packages = ":".join(filter(None, [str(ROOT), os.environ.get("DRAFTLINE_TEST_MEDIA")]))
    paths = {"PATH": programs, "PYTHONPATH": packages}
    for name, value in ON_A_CPU.items():
        monkeypatch.setenv(name, value)
    for name, value in paths.items():
        monkeypatch.setenv(name, str(value), prepend=":")
    served = ("common/vllm/query.sh", "common/eagle3/dump_offline_data_vllm.sh", FLAGS)
    for name, (query, dump, flags) in {"vllm": served, "hf": (QUERY, DUMP, [])}.items():
        own = ["--data", tmp_path / "prompts.jsonl", "--save", tmp_path / name, "--max-tokens", 8]
        run_step(query, "--model", model, *flags, "--", *own, "--max-total-length", 512)
        own = ["--input-data", tmp_path / "vllm", "--output-dir", tmp_path / f"{name}-states"]
        run_step(dump, "--model", model, *flags, "--", *own, "--max-seq-len", 512)

    # Releases of transformers frame a video differently, and vLLM brings its own.
    answered = (
        [c for c in conversations(tmp_path / n) if "video" not in str(c)] for n in ("vllm", "hf")
    )
    assert next(answered) == next(answered)
    found, expected = (load_file(next(tmp_path.glob(f"{n}-states/part-*"))) for n in ("vllm", "hf"))
    assert {"extras/1/image_grid_thw", "extras/2/video_grid_thw", "position_ids"} <= set(found)
    found["final"] = final_norm(Target(str(model)).load_model())(found["final"]).detach()
    del found["checksums"], expected["checksums"]
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)
