"""A dump never starts a class of vLLM that gives wrong states. tests/contracts runs the classes."""

import json
import shutil

import pytest
import torch
import yaml

from common.engines.flags import Flags
from common.engines.launch import Launch
from common.engines.protocol import Speculation
from common.engines.vllm.engine import decoding, serving_states
from common.errors import StepError
from common.targets.target import Target


@pytest.fixture(params=["DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"])
def target(request, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    file = shutil.copytree(tiny_model, tmp_path / "target") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": [request.param]}))
    return Target(str(file.parent))


def extract(target, flags):
    with serving_states(Launch(target, flags), [1]):
        pass


def test_a_dump_fails_before_it_starts_a_server_and_works_as_its_message_says(target, stand_ins):
    with pytest.raises(StepError, match="only one rank's share") as refused:
        extract(target, Flags())
    assert not stand_ins.commands
    engine_args = yaml.safe_load(str(refused.value).split("`")[1])
    extract(target, Flags.of(engine_args))
    assert "vllm.model_executor.models.deepseek_v2:" in stand_ins.commands[0]


@pytest.mark.parametrize(
    "words",
    [
        ["--hf-overrides", '{"index_topk": 1024}'],
        ["--model-class-overrides", '{"LlamaForCausalLM": "patched:Llama"}'],
        ["--model-class-overrides.ARCHITECTURE", "vllm.models.deepseek_v32:ARCHITECTURE"],
    ],
)
def test_overrides_that_leave_the_class_as_it_is_do_not_count(target, stand_ins, words):
    words = [word.replace("ARCHITECTURE", target.config.architectures[0]) for word in words]
    with pytest.raises(StepError, match="no hidden state after its last layer"):
        extract(target, Flags.parse(words))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_benchmark_warns_where_a_draft_gets_partial_states(target, stand_ins, capsys, ranks):
    with decoding(Launch(target, tensor_parallel=ranks, measures=True)) as engine:
        engine.prepare(Speculation("eagle3", 3, folder="draft", reads_aux_states=True))
    assert ("only one rank's share" in capsys.readouterr().out) == (ranks > 1)
