"""MTP through the dump, training and the benchmark."""

import json

import pytest

from common.errors import StepError
from tests.support.commands import BENCH, DUMP, QUERY, run_step
from tests.support.mtp import save_quiet_target
from tests.support.tiny import write_prompts


def prepare(folder, kind):
    model = save_quiet_target(folder / "model", kind)
    prompts = write_prompts(folder / "prompts.jsonl", 24)
    run_step(
        QUERY,
        "--model",
        model,
        "--",
        "--data",
        prompts,
        "--max-tokens",
        16,
        "--save",
        folder / "data",
    )
    paths = ["--input-data", folder / "data", "--output-dir", folder / "states"]
    run_step(DUMP, "--model", model, *paths, "--aux-layers", "mtp")


def train(folder, name, *options):
    run_step(
        "common/mtp/train_mtp.sh",
        f"data.offline_data_path={folder / 'states'}",
        f"training.output_dir={folder / name / 'train'}",
        f"training.export_dir={folder / name / 'export'}",
        *("data.held_out_share=0.4", "training.training_seq_len=256", "training.lr=5e-3"),
        *("training.ar_validate_steps=0", *options),
    )
    return folder / name / "export"


@pytest.mark.parametrize("kind", ["experts", "deepseek", "gemma"])
def test_training_raises_acceptance_and_the_benchmark_shows_before_and_after(tmp_path, kind):
    prepare(tmp_path, kind)
    start, before = [], []
    if kind == "gemma":
        sizes = ("num_centroids=17", "centroid_intermediate_top_k=4", "num_hidden_layers=2")
        geometry = [f"mtp.mtp_architecture_config.{size}" for size in sizes]
        published = train(tmp_path, "published", "training.max_steps=1", *geometry)
        start, before = [f"model.draft_name_or_path={published}"], ["--before-model-dir", published]
    export = train(tmp_path, "tuned", "training.max_steps=40", "mtp.cross_entropy_share=1", *start)
    run_step(
        BENCH,
        *("--model", tmp_path / "model", "--speculative-algorithm", "MTP", "--baselines", "false"),
        *("--draft-model-dir", export, "--data", tmp_path / "prompts.jsonl", *before),
        *("--output-length", 16, "--save-dir", tmp_path / "tuned/bench"),
    )
    results = json.loads((tmp_path / "tuned/bench/results.json").read_text())
    methods, held_out = results["methods"], results["held_out"]
    assert (
        methods["draft"]["acceptance_length_ci95"][0]
        > methods["before"]["acceptance_length_ci95"][1]
    )
    assert [each["identical_to_target"] for each in methods.values()] == [1, 1, 1]
    assert held_out["acceptance_length"] == pytest.approx(held_out["in_training"])
    layers = json.loads((tmp_path / "states/manifest.json").read_text())["settings"]["layers"]
    assert layers == ([2, 3] if kind == "gemma" else [])
    served = "vllm serve model " if kind == "gemma" else "vllm serve export "
    assert served in (export / "README.md").read_text()


def test_a_family_with_no_head_of_ours_is_refused(tmp_path, tiny_model):
    prompts = write_prompts(tmp_path / "prompts.jsonl", 4)
    with pytest.raises(StepError, match="the target is a llama"):
        run_step(
            BENCH,
            "--model",
            tiny_model,
            "--speculative-algorithm",
            "MTP",
            "--data",
            prompts,
            "--output-length",
            2,
            "--save-dir",
            tmp_path / "bench",
        )
