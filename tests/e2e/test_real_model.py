"""The steps on a real checkpoint and chat template, in a few tokens."""

import json

import pytest

from tests.support.commands import BENCH, DUMP, QUERY, ROOT, TRAIN, conversations, run_step
from tests.support.tiny import write_jsonl

MODEL = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.network
def test_smollm2_goes_through_every_step_and_keeps_its_output(tmp_path):
    turns = ["What is the capital of France? Answer in one word.", "And of Italy?"]
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"turns": turns}, {"prompt": "Count to five."}])
    run_step(
        QUERY, *MODEL, "--", "--data", prompts, "--save", tmp_path / "data", "--max-tokens", 12
    )
    first = conversations(tmp_path / "data")[0]
    assert "Paris" in first["messages"][1]["content"]
    assert "Rome" in first["messages"][3]["content"]
    assert len(first["samples"]) == 1
    run_step(DUMP, *MODEL, "--input-data", tmp_path / "data", "--output-dir", tmp_path / "states")
    folders = [f"training.{name}_dir={tmp_path / name}" for name in ("output", "export")]
    run_step(
        TRAIN,
        f"data.offline_data_path={tmp_path / 'states'}",
        *folders,
        "eagle.draft_vocab_size=512",
    )
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 15, 27]
    assert config["rope_parameters"]["rope_theta"] == 100_000
    sizes = ["--num-requests", 2, "--concurrency", 2, "--output-length", 6]
    given = [
        "--draft-model-dir",
        tmp_path / "export",
        "--data",
        ROOT / "examples/prompts/bench.jsonl",
    ]
    run_step(BENCH, *MODEL, *given, *sizes, "--save-dir", tmp_path / "bench")
    methods = json.loads((tmp_path / "bench/results.json").read_text())["methods"]
    assert methods["draft"]["identical_to_target"] == 1
