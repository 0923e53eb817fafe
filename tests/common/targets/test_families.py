"""Every family, on its twin: against the model's own forward pass."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from common.drafts.config import write_config
from common.drafts.eagle3.config import Eagle3Config
from common.drafts.eagle3.options import Eagle3Options
from common.drafts.rotary import Rotary
from common.engines.hf.engine import HfEngine
from common.engines.protocol import Request, Sampling, Speculation
from common.errors import StepError
from common.states.options import DumpOptions
from common.targets.config import TargetShape
from common.targets.target import Target
from common.targets.teacher import NORM_KINDS, TargetHead, normalised
from common.targets.tensor_names import tensor_names
from common.targets.twin.build import build_twin
from common.targets.weights import TargetWeights
from tests.support.tiny import SHAPE, save_tiny_model

PREFIXES = {
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "minimax_m2", "gpt_oss", "qwen3"), "model"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "gemma4"), "model.language_model"),
    **dict.fromkeys(("mistral3", "kimi_k25"), "language_model.model"),
    "qwen3_omni_moe": "thinker.model",
}
STRANGERS = ["cohere2", "gemma2", "granite", "phi", "gpt_neox", "lfm2", "qwen3_next", "llama4"]
STRANGERS += ["nemotron_h", "falcon_h1", "deepseek_v4", "glm5_next", "minicpm3", "inkling_text"]
WITH_DEFAULTS = ["step3p5", "granitemoehybrid", "hunyuan_v1_moe", "gemma3n", "glm4v_moe", "dots1"]
WITH_DEFAULTS += ["lfm2_moe", "deepseek_v2", "bamba", "nemotron", "qwen2_vl"]
CONFIGS = [
    "deepseek-ai--DeepSeek-V3.2",
    "zai-org--GLM-5",
    "MiniMaxAI--MiniMax-M2.5",
    "moonshotai--Kimi-K2.5",
    "nvidia--Kimi-K2.5-NVFP4",
    "openai--gpt-oss-20b",
    "Qwen--Qwen3-8B",
    "Qwen--Qwen3.5-27B",
    "Qwen--Qwen3.5-35B-A3B",
    "Qwen--Qwen3.6-35B-A3B",
    "Qwen--Qwen3-Omni-30B-A3B-Instruct",
    "google--gemma-4-31B-it",
]
PUBLISHED = [pytest.param(name, marks=pytest.mark.shared) for name in CONFIGS]


class Spoiler:
    """Proposes the known answer, with every third token wrong."""

    layers, reads_final = (1,), True

    def __init__(self, sequence):
        self.sequence = sequence

    def propose(self, verified, count):
        ahead = list(enumerate(self.sequence))[len(verified.tokens[0]) :][:count]
        return [[token ^ (at % 3 == 0) for at, token in ahead]]


def config_folder(shared, name, folder):
    folder.mkdir()
    shutil.copy(shared / f"models/configs/{name}.json", folder / "config.json")
    return Target(str(folder))


@pytest.mark.parametrize("family", [*PREFIXES, *WITH_DEFAULTS, *STRANGERS, *PUBLISHED])
@torch.no_grad()
def test_dumps_teacher_and_speculation_agree_with_the_model_itself(family, shared, tmp_path):
    source = config_folder(shared, family, tmp_path / "real") if family in CONFIGS else None
    build_twin(tmp_path / "twin", source, family)
    target = Target(str(tmp_path / "twin"))
    if family in PREFIXES:
        assert f"{PREFIXES[family]}.embed_tokens.weight" in load_file(
            tmp_path / "twin/model.safetensors"
        )
    model, depth = target.load_model(dtype=torch.float32), target.shape.layers
    engine = HfEngine(model)
    # Longer than the twin's windows, and than what its sparse attention selects.
    samples = [torch.randint(2, 250, (length,)).tolist() for length in (60, 9, 33)]
    batched, alone = (dict(engine.extract(samples, [1, depth], tokens)) for tokens in (999, 1))
    torch.testing.assert_close(batched, alone, atol=2e-3, rtol=1e-3)
    assert {state.shape for state in batched[0].values()} == {(60, target.shape.hidden_size)}
    _, entering = engine.reference(samples[0])
    torch.testing.assert_close(batched[0]["layer_1"][-1], entering[1], atol=5e-4, rtol=1e-3)

    weights = TargetWeights.load(target, ["embedding", "final_norm", "head"])
    assert weights.tensors["final_norm"].std() > 0.1
    own, head = model(input_ids=torch.tensor(samples[:1])).logits[0], TargetHead(weights)
    torch.testing.assert_close(head(batched[0]["final"]), own, atol=5e-4, rtol=1e-3)
    rebuilt = [head(normalised(batched[0][f"layer_{depth}"], weights, k)) for k in NORM_KINDS]
    assert sum(torch.allclose(logits, own, atol=5e-4, rtol=1e-3) for logits in rebuilt) == 1

    sequence = list(samples[0])
    for _ in range(10):
        sequence.append(int(model(input_ids=torch.tensor([sequence])).logits[0, -1].argmax()))
    greedy, requests = Sampling(frozenset()), [Request(sample, 10) for sample in samples]
    assert engine.generate(requests, greedy, 3)[0].tokens == sequence[60:]
    speculation = Speculation("spoiler", 3, lambda: Spoiler(sequence))
    [answer] = engine.generate(requests[:1], greedy, 1, speculation)
    assert (answer.tokens, answer.gains) == (sequence[60:], [3, 3, 3])


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_draft_of_a_real_target_is_a_valid_llama_with_the_targets_rope(name, shared, tmp_path):
    shape = config_folder(shared, name, tmp_path / "real").shape
    config = Eagle3Config.for_target(shape, [1, 2, 3], Eagle3Options())
    write_config(tmp_path, config.native_keys("bfloat16"))
    llama = LlamaConfig.from_pretrained(tmp_path)
    assert llama.rope_parameters["rope_theta"] in shape.rope_bases
    assert not {"mrope_section", "mscale"} & set(llama.rope_parameters)
    assert config.num_attention_heads % config.num_key_value_heads == 0
    assert config.num_key_value_heads <= 16
    assert config.intermediate_size >= 1.5 * config.hidden_size
    rotary = Rotary(config.rope_parameters, config.head_dim, config.max_position_embeddings)
    assert 2 * len(rotary.frequencies) == config.head_dim * shape.rope.get(
        "partial_rotary_factor", 1
    )


def test_a_twin_that_fails_on_a_classs_defaults_asks_for_the_real_config(tmp_path, monkeypatch):
    monkeypatch.setattr("common.targets.twin.build.MAX_PARAMETERS", 1)
    with pytest.raises(StepError, match=r"too large.*put the real config\.json in reach"):
        build_twin(tmp_path / "twin", None, "llama")
    with pytest.raises(StepError, match="too large") as caught:
        build_twin(tmp_path / "twin", Target(str(save_tiny_model(tmp_path / "real"))), None)
    assert "config.json" not in str(caught.value)


def test_every_part_of_the_geometry_can_be_overridden():
    sizes = {"intermediate_size": 40, "num_attention_heads": 8, "num_key_value_heads": 1}
    sizes |= {"head_dim": 16, "max_position_embeddings": 99}
    rope = {"rope_theta": 7.0, "partial_rotary_factor": 0.5}
    given = sizes | rope | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    options = Eagle3Options(eagle_architecture_config=given)
    config = Eagle3Config.for_target(TargetShape.of(SHAPE | {"rope_theta": 1e6}), [1], options)
    assert {name: getattr(config, name) for name in sizes} == sizes
    assert config.rope_parameters == rope | given["rope_scaling"]


def test_default_layers_avoid_those_that_deepstack_changes():
    text = SHAPE | {"num_hidden_layers": 48}
    shape = TargetShape.of(
        {"text_config": text, "vision_config": {"deepstack_visual_indexes": [8, 16, 24]}}
    )
    options = DumpOptions(model="m", input_data="i", output_dir="o")
    assert options.layers_of(shape) == [4, 24, 45]
    assert options.layers_of(TargetShape.of(text)) == [2, 24, 45]


def test_a_talkers_and_a_vision_towers_tensors_are_never_taken():
    wanted = {"embedding": "thinker.model.embed_tokens.weight", "head": "thinker.lm_head.weight"}
    decoys = ["talker.embed_tokens.weight", "talker.lm_head.weight", "visual.embeddings.weight"]
    assert tensor_names([*decoys, *wanted.values(), "mtp.embed_tokens.weight"], False) == wanted


def test_only_the_needed_shards_are_read_and_an_fp8_head_is_scaled(tmp_path):
    model = save_tiny_model(tmp_path)
    tensors = {k: v.clone() for k, v in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    head = tensors["lm_head.weight"]
    scale = torch.tensor([[0.001], [0.004], [0.002]])
    small = (head / scale.repeat_interleave(128, 0)[: len(head)]).to(torch.float8_e4m3fn)
    save_file({"lm_head.weight": small, "lm_head.weight_scale_inv": scale}, model / "b.safetensors")
    files = dict.fromkeys(tensors, "absent.safetensors") | dict.fromkeys(
        load_file(model / "b.safetensors"), "b.safetensors"
    )
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    loaded = TargetWeights.load(Target(str(model)), ["head"]).tensors["head"]
    torch.testing.assert_close(loaded.float(), head, rtol=0.07, atol=1e-4)


OWN_CODE = """\
from transformers import LlamaConfig, LlamaForCausalLM

open({marker!r}, "w").close()

class AcmeConfig(LlamaConfig):
    model_type = "acme"

class AcmeForCausalLM(LlamaForCausalLM):
    config_class = AcmeConfig
"""


def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, marker = save_tiny_model(tmp_path / "acme"), tmp_path / "ran"
    (model / "acme.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "acme.AcmeConfig", "AutoModelForCausalLM": "acme.AcmeForCausalLM"}
    config = json.loads((model / "config.json").read_text()) | {
        "model_type": "acme",
        "auto_map": classes,
    }
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(StepError, match="trust_remote_code"):
        build_twin(tmp_path / "twin", Target(str(model)), None)
    assert not marker.exists()
    twin = build_twin(tmp_path / "twin", Target(str(model), trust_remote_code=True), None)
    assert (twin.model_class, twin.real) == (
        "AcmeForCausalLM",
        ["config", "tokenizer", "chat template"],
    )
    assert type(Target(str(tmp_path / "twin"), True).load_model()).__name__ == "AcmeForCausalLM"
