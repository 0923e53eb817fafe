import json

import pytest

from common.errors import StepError
from common.steps.bench.results import Measured, enforce_gate, method_figures
from tests.support.commands import BENCH, TRAIN, run_step


@pytest.fixture(scope="module")
def draft(tmp_path_factory, dumped):
    folder = tmp_path_factory.mktemp("draft")
    run_step(
        TRAIN,
        f"data.offline_data_path={dumped / 'states'}",
        f"training.output_dir={folder / 'train'}",
        f"training.export_dir={folder / 'export'}",
        *("training.max_steps=100", "training.lr=3e-3", "training.training_seq_len=128"),
        "data.held_out_share=0.2",
    )
    return folder / "export"


@pytest.fixture
def bench(tmp_path, tiny_model, dumped, draft):
    def bench(*words, name="a"):
        given = ["--model", tiny_model, "--draft_model_dir", draft, "--output_length", 24]
        run_step(
            BENCH,
            *given,
            "--mtbench",
            dumped / "prompts.jsonl",
            "--save_dir",
            tmp_path / name,
            *words,
        )
        return json.loads((tmp_path / name / "results.json").read_text())

    return bench


def test_decoding_delivers_what_training_measured_on_the_prompts_it_never_saw(bench, draft):
    results = bench()
    assert (results["prompts"], results["trained_prompts_left_out"]) == (8, 32)
    methods = results["methods"]
    assert {name: m["identical_to_target"] for name, m in methods.items()} == {
        "none": 1,
        "ngram": 1,
        "draft": 1,
    }
    assert methods["none"]["acceptance_length"] == methods["none"]["speedup"] == 1
    held_out = json.loads((draft / "manifest.json").read_text())["facts"]["held_out"]
    assert held_out["acceptance_length"] > 1.5
    assert methods["draft"]["acceptance_length"] == pytest.approx(
        held_out["acceptance_length"], rel=0.25
    )
    assert results["held_out"]["acceptance_length"] == pytest.approx(
        results["held_out"]["in_training"], rel=0.01
    )
    assert not results["warnings"]
    batched = bench("--concurrency", 8, name="b")["methods"]["draft"]
    assert batched["acceptance_by_position"] == methods["draft"]["acceptance_by_position"]


def test_it_warns_when_the_engine_delivers_far_less_than_training_measured(
    bench, stand_ins, tmp_path, capsys
):
    stand_ins.misbehave(useless=True)
    [warning] = bench("--engine", "VLLM", "--baselines", "false")["warnings"]
    assert "same 8 held-out prompts, acceptance length is 1.00 in vLLM and was" in warning
    assert f"warning: {warning}" in capsys.readouterr().out
    assert warning in (tmp_path / "a/README.md").read_text()


def test_a_failed_gate_keeps_the_results(bench, tmp_path):
    with pytest.raises(StepError, match="wholly below"):
        bench("--min-acceptance-length", 4.5)
    assert json.loads((tmp_path / "a/results.json").read_text()) == bench()


def test_figures_are_tokens_per_step_and_the_gate_looks_at_the_whole_interval():
    plain = [Measured(tokens=10, seconds=1, gains=[1] * 9)] * 4
    drafted = [Measured(10, 2, gains) for gains in ([1] * 4, [4, 4], [1, 2, 3], [1])]
    figures = method_figures(drafted, plain, draft_length=3)
    assert figures["acceptance_length"] == 1.9
    assert figures["acceptance_by_position"] == [0.4, 0.3, 0.2]
    for rate, (low, high) in zip(
        [0.4, 0.3, 0.2], figures["acceptance_by_position_ci95"], strict=True
    ):
        assert 0 <= low < rate < high <= 1
    assert figures["speedup"] == 0.5
    low, high = figures["acceptance_length_ci95"]
    assert low < 1.9 < 2.2 < high
    enforce_gate(figures, 2.2)
    with pytest.raises(StepError):
        enforce_gate(figures, high + 0.01)
