"""Recurrent state and online training in the memory checks, and vLLM's classes on a GPU."""

import re

import pytest

from tests.support.commands import ROOT
from tests.support.recipes import advised, checkpoint, codes, dry_run, only_error, profile

E, W = "error", "warning"
QWEN_27B = (ROOT / "examples/Qwen/Qwen3.5-27B.yaml").read_text()
ONLINE = """\
extends: eagle3-online
model: {type: llama, layers: 32, hidden_size: 4096, attention_heads: 32, vocab_size: 32000}
pipeline:
  global_vars: {hf_model: acme/owl, gpus_per_node: 8, tensor_parallel: 8}
"""
SERVED = "pipeline.global_vars.train_engine=vllm"
DEFAULT_OF_VLLM = "pipeline.engine_args.max-num-seqs=1024"


@pytest.fixture
def on_h100(tmp_path):
    site = profile(tmp_path, gpu_type="h100", gpus_per_node=8)
    return lambda text, *overrides: dry_run(tmp_path, text, *overrides, cluster=site)


def test_vllm_needs_a_block_of_recurrent_state_for_each_sequence_to_start(on_h100):
    said = on_h100(QWEN_27B, DEFAULT_OF_VLLM)
    assert "recurrent state for max-num-seqs 1024" in only_error(said)["message"]
    assert advised(said) == ["pipeline.engine_args.max-num-seqs=256"]
    assert codes(on_h100(QWEN_27B)) == []
    assert codes(on_h100(QWEN_27B, "pipeline.task_0.args.batch-size=1024")) == [(E, "gpu-memory")]


@pytest.mark.parametrize(
    "overrides",
    [
        ["pipeline.engine_args.enforce-eager=true"],
        ["pipeline.engine_args.compilation-config={cudagraph_mode: PIECEWISE}"],
        ["pipeline.global_vars.tensor_parallel=2", "pipeline.global_vars.gpus_per_node=2"],
    ],
)
def test_the_blocks_are_sharded_and_needed_only_for_whole_cuda_graphs(on_h100, overrides):
    assert codes(on_h100(QWEN_27B, DEFAULT_OF_VLLM, *overrides)) == []


def test_the_blocks_that_fit_are_near_those_that_vllm_reported(on_h100):
    """vllm-project/recipes PR 551 reports 856 for Qwen3.5-27B-FP8, of 31 GB, on an H100."""

    def starts(sequences):
        weights = "model.weights={format: fp8, gb: 31}"
        return not codes(
            on_h100(QWEN_27B, weights, f"pipeline.engine_args.max-num-seqs={sequences}")
        )

    assert starts(830)
    assert not starts(880)


def test_any_hybrid_has_its_state_from_its_config_or_its_block(on_h100, tmp_path):
    mamba = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 256}
    folder = checkpoint(
        tmp_path / "m", model_type="nemotron_h", hybrid_override_pattern="M*-M" * 8, **mamba
    )
    recipe = f"extends: eagle3\npipeline: {{global_vars: {{hf_model: {folder}}}}}"
    many = "pipeline.engine_args.max-num-seqs=2048"
    assert codes(on_h100(recipe)) == []
    assert codes(on_h100(recipe, many)) == [(E, "gpu-memory")]
    block = ["pipeline.global_vars.hf_model=acme/owl", "model.weights.gb=10", many]
    state = "model.recurrent={layers: 16, attention_layers: 8, mb: 8.4}"
    assert codes(on_h100(recipe, *block)) == []
    assert codes(on_h100(recipe, *block, state)) == [(E, "gpu-memory")]


@pytest.mark.parametrize(("gb", "expected"), [(14, []), (80, [W]), (140, [E])])
def test_a_target_on_transformers_must_fit_beside_the_training(on_h100, gb, expected):
    said = on_h100(ONLINE, f"model.weights.gb={gb}")
    assert codes(said) == [(severity, "gpu-memory") for severity in expected]
    assert all("data.engine=vllm" in finding["fix"] for finding in said["findings"])


def test_the_size_of_the_weights_alone_is_enough_to_refuse_online_training(on_h100):
    recipe = re.sub("model: .*", "model: {weights: {gb: 140}}", ONLINE, count=1)
    assert codes(on_h100(recipe)) == [(E, "gpu-memory")]


def test_a_served_target_must_fit_on_the_gpus_that_training_leaves_it(on_h100):
    large = ["model.weights.gb=140", SERVED]
    said = on_h100(ONLINE, *large)
    assert codes(said) == [(E, "gpu-memory")]
    assert codes(on_h100(ONLINE, *large, *advised(said))) == []
    gpus, flags = "pipeline.task_2.args.data.engine_gpus", "pipeline.task_2.args.data.engine_args"
    half = f"{flags}.gpu-memory-utilization=0.3"
    assert codes(on_h100(ONLINE, *large, f"{gpus}=4", half)) == [(E, "gpu-memory")]
    assert codes(on_h100(ONLINE, *large, f"{gpus}=3")) == [(E, "bad-parallel-size")]
    assert codes(on_h100(ONLINE, *large, f"{gpus}=8")) == [(E, "gpus-too-few")]
    assert (E, "bad-argument") in codes(on_h100(ONLINE, f"{flags}={{dtyp: float32}}"))
    assert "dump first" in only_error(on_h100(ONLINE, "model.weights.gb=500", SERVED))["fix"]


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("template", ["eagle3", "dflash", "eagle3-online"])
def test_states_from_vllms_gpu_class_are_refused_with_a_fix_that_works(on_h100, family, template):
    recipe = ONLINE.replace("eagle3-online", template).replace("llama", family)
    overrides = ["pipeline.engine_args.tokenizer-mode=deepseek_v32"]
    if template == "eagle3-online":
        overrides.append(SERVED)
    said = on_h100(recipe, *overrides)
    assert codes(said) == [(E, "target-not-supported"), (W, "target-not-supported")]
    assert "no hidden state after its last layer" in only_error(said)["message"]
    assert codes(on_h100(recipe, *overrides, *advised(said))) == []


def test_vllms_gpu_class_is_no_fault_on_a_cpu_or_for_a_draft_on_one_rank(on_h100):
    recipe = ONLINE.replace("eagle3-online", "eagle3").replace("llama", "glm_moe_dsa")
    one_rank = "pipeline.global_vars.tensor_parallel=1"
    assert codes(on_h100(recipe, one_rank, "pipeline.global_vars.gpus_per_node=0")) == []
    assert codes(on_h100(recipe, one_rank, "pipeline.global_vars.dump_engine=hf")) == []
