"""Sizes that are counted from a config, compared with the models that transformers builds."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from common.targets.facts import read_facts
from common.targets.recurrent import RecurrentState
from tests.support.recipes import checkpoint

NEMOTRON = {"layers_block_type": ["mamba", "moe", "mamba", "attention", "mlp", "moe"]}
# Each type is built with its class's default sizes, on the meta device, and with few layers.
TYPES = {
    "llama": {},
    "gpt_neox": {},
    "gemma4_text": {},
    "mixtral": {},
    "qwen2_moe": {"decoder_sparse_step": 2},
    "deepseek_v3": {},
    "deepseek_v4": {},
    "gpt_oss": {},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "qwen3_next": {},
    "qwen3_5_text": {},
    "nemotron_h": NEMOTRON,
    "falcon_h1": {},
    "jamba": {},
    "bamba": {"attn_layer_indices": [3]},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 2},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "minimax": {},
}


@pytest.mark.parametrize("model_type", TYPES)
def test_the_count_is_that_of_the_model_that_transformers_builds(tmp_path, model_type):
    keys = {"num_hidden_layers": 8, "vocab_size": 2000, "pad_token_id": 0} | TYPES[model_type]
    if model_type == "nemotron_h":
        del keys["num_hidden_layers"]
    config = AutoConfig.for_model(model_type, **keys)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config).num_parameters()
    stated = json.loads(config.to_json_string(use_diff=False)) | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    assert read_facts(tmp_path).counted_gb == pytest.approx(2 * built / 1e9, rel=0.05)


# The 7B Llama of `checkpoint`, in billions of weights.
ATTENTION, MLPS, TABLE = 32 * 4 * 4096**2 / 1e9, 32 * 3 * 4096 * 11008 / 1e9, 32000 * 4096 / 1e9
FOUR_BITS = 4.5 / 8
HALF_THE_MLPS = [f"model.layers.{layer}.mlp*" for layer in range(16)]
MIXED = {f"model.layers.{n}.self_attn.q_proj": {"quant_algo": "FP8"} for n in range(32)} | {
    f"model.layers.{n}.mlp.up_proj": {"quant_algo": "W4A16_NVFP4"} for n in range(32)
}


@pytest.mark.parametrize(
    ("scheme", "attention", "mlps"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.mlp.gate"]}, 1, 1),
        ({"quant_method": "awq", "bits": 4}, FOUR_BITS, FOUR_BITS),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, FOUR_BITS, FOUR_BITS),
        ({"quant_algo": "NVFP4", "ignore": ["re:.*self_attn.*"]}, 2, FOUR_BITS),
        ({"quant_algo": "FP8", "exclude_modules": HALF_THE_MLPS}, 1, 1.5),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, 1, FOUR_BITS),
    ],
)
def test_each_part_is_counted_in_its_own_format(tmp_path, scheme, attention, mlps):
    facts = read_facts(checkpoint(tmp_path / "m", quantization_config=scheme))
    assert facts.counted_gb == pytest.approx(ATTENTION * attention + MLPS * mlps + 4 * TABLE)


def test_experts_may_have_a_format_of_their_own(tmp_path):
    keys = {"n_routed_experts": 8, "quantization_config": {"quant_method": "fp8"}}
    facts = read_facts(checkpoint(tmp_path / "m", expert_dtype="fp4", **keys))
    assert facts.counted_gb == pytest.approx(ATTENTION + 8 * MLPS * 4.25 / 8 + 4 * TABLE)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_the_index_gives_the_size_without_the_weights(tmp_path, name):
    folder = checkpoint(tmp_path / "m", {f"{name}.index.json": {"metadata": {"total_size": 5e9}}})
    assert read_facts(folder, complete=False).gb == 5


def test_an_index_that_was_written_before_quantisation_gives_way_to_the_files(tmp_path):
    index = {"metadata": {"total_size": 13.5e9}, "weight_map": {"a": "one", "b": "two"}}
    files = {"model.safetensors.index.json": index, "one": "x" * 998}
    folder = checkpoint(tmp_path / "m", files, quantization_config={"quant_method": "fp8"})
    assert read_facts(folder).gb is None
    (folder / "two").write_bytes(bytes(3000))
    assert read_facts(folder).gb == 4000 / 1e9


@pytest.mark.shared
@pytest.mark.parametrize(("case", "gb"), [("nemotron-nano", 63), ("deepseek-v4-fp4", 160)])
def test_published_hybrid_and_fp4_configs_give_their_sizes(shared, case, gb):
    assert read_facts(shared / f"cases/models/size-{case}").counted_gb == pytest.approx(
        gb, rel=0.05
    )


@pytest.mark.shared
@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B"])
def test_the_state_that_a_block_implies_is_that_of_the_published_config(shared, tmp_path, name):
    (tmp_path / "config.json").write_bytes(
        (shared / f"models/configs/Qwen--{name}.json").read_bytes()
    )
    facts = read_facts(tmp_path)
    assert facts.recurrent == RecurrentState.of_qwen3_5(facts.layers, facts.attention_heads)
