"""The class that vLLM picks on CUDA gives the hidden states that a dump asks for."""

import pytest

from common.targets.families import FAMILIES
from tests.support.releases import probe, releases

pytestmark = pytest.mark.contract

# By family: its architectures, of which a release has at least one. A class that builds its
# language model by name needs that one's architecture too.
CLASSES = {
    "deepseek_v3": (["DeepseekV3ForCausalLM"], None),
    "deepseek_v32": (["DeepseekV32ForCausalLM"], None),
    "gemma3n": (["Gemma3nForConditionalGeneration"], None),
    "gemma4": (["Gemma4ForConditionalGeneration"], "Gemma4ForCausalLM"),
    "glm_moe_dsa": (["GlmMoeDsaForCausalLM"], None),
    "gpt_oss": (["GptOssForCausalLM"], None),
    "idefics3": (["Idefics3ForConditionalGeneration"], None),
    "kimi_k25": (["KimiK25ForConditionalGeneration"], "DeepseekV2ForCausalLM"),
    "llama": (["LlamaForCausalLM"], None),
    "minimax_m2": (["MiniMaxM2ForCausalLM"], None),
    "mistral3": (["Mistral3ForConditionalGeneration"], "Ministral3ForCausalLM"),
    "qwen2_5_vl": (["Qwen2_5_VLForConditionalGeneration"], "Qwen2ForCausalLM"),
    "qwen3": (["Qwen3ForCausalLM"], None),
    "qwen3_5": (["Qwen3_5ForConditionalGeneration"], None),
    "qwen3_5_moe": (["Qwen3_5MoeForConditionalGeneration"], None),
    "qwen3_omni_moe": (
        ["Qwen3OmniMoeForConditionalGeneration", "Qwen3OmniMoeThinkerForConditionalGeneration"],
        None,
    ),
    "qwen3_vl": (["Qwen3VLForConditionalGeneration"], None),
    "smolvlm": (["SmolVLMForConditionalGeneration"], None),
    "step3p5": (["Step3p5ForCausalLM"], None),
}


@pytest.fixture(scope="module", params=releases("vllm"))
def said(request, vllm, tmp_path_factory):
    cases = {}
    for name, (architectures, text) in CLASSES.items():
        cases[name] = {"architectures": architectures, "text": text}
        for override in FAMILIES[name].vllm_class_overrides.values():
            cases[f"{name} overridden"] = cases[name] | {"override": override}
    return probe("vllm_states.py", request.param, cases, vllm, tmp_path_factory.mktemp("states"))


def test_each_family_of_which_we_claim_anything_is_tried():
    claimed = {name for name, family in FAMILIES.items() if family.eagle3_in_vllm is not None}
    assert claimed == CLASSES.keys()


def test_the_families_that_we_refuse_are_those_without_eagle3(said):
    found = {name: said[name].get("supports_eagle3", said[name]) for name in CLASSES}
    assert found == {name: FAMILIES[name].eagle3_in_vllm for name in CLASSES}


def test_a_class_is_overridden_exactly_where_it_gives_other_states(said):
    wrong = {name for name, answer in said.items() if answer.get("got") != answer.get("asked")}
    assert wrong == {name for name, family in FAMILIES.items() if family.vllm_class_overrides}
    for name in wrong:
        assert said[f"{name} overridden"]["got"] == said[name]["asked"]
