"""The TensorRT-LLM dump, against a stand-in with the API and the files that its source shows."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from common.options.parser import parse_or_fail
from common.steps.table import SCRIPTS, choose_engine
from tests.support.commands import DUMP, run_step
from tests.support.tiny import write_jsonl

SCRIPT = "common/eagle3/dump_offline_data.sh"


class StandInLlm:
    def __init__(self, model, speculative_config, **settings):
        self.model, self.config = AutoModelForCausalLM.from_pretrained(model), speculative_config
        self.settings, self.count, self.is_shut_down = settings, 0, False
        self.generate([0, 0], SimpleNamespace(), use_tqdm=False)

    @torch.no_grad()
    def generate(self, tokens, sampling, use_tqdm):
        output = self.model(torch.tensor([tokens]), output_hidden_states=True)
        outputs = [state[0] for state in output.hidden_states[1:]]
        chosen = sorted(self.config.eagle3_layers_to_capture, key=lambda n: (n < 0, n))
        saved = {"input_ids": torch.tensor(tokens), "hidden_state": outputs[-1]}
        saved["aux_hidden_states"] = torch.cat([outputs[n] for n in chosen], dim=-1)
        self.count += 1
        torch.save([saved], Path(self.config.output_directory, f"data_{self.count}.pt"))
        best = output.logits[0, -1].log_softmax(-1).topk(getattr(sampling, "logprobs", 0))
        known = {int(n): SimpleNamespace(logprob=float(p)) for p, n in zip(*best, strict=True)}
        return SimpleNamespace(outputs=[SimpleNamespace(logprobs=[known])])

    def shutdown(self):
        self.is_shut_down = True


def test_it_writes_the_same_store_as_transformers(tmp_path, tiny_model, monkeypatch):
    made = []
    api = dict.fromkeys(
        ("KvCacheConfig", "SamplingParams", "SaveHiddenStatesDecodingConfig"), SimpleNamespace
    )
    api["LLM"] = lambda **settings: made.append(StandInLlm(**settings)) or made[-1]
    monkeypatch.setitem(sys.modules, "tensorrt_llm.llmapi", SimpleNamespace(**api))
    chats = (
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "a"}]}
        for n in range(5)
    )
    given = ["--model", tiny_model, "--input-data", write_jsonl(tmp_path / "chats.jsonl", chats)]
    run_step(SCRIPT, *given, "--output-dir", tmp_path / "a", "--tp", 4, "--moe-ep", 2)
    run_step(DUMP, *given, "--output-dir", tmp_path / "b")
    found, expected = (load_file(tmp_path / name / "part-00000.safetensors") for name in "ab")
    torch.testing.assert_close(found, expected)
    [llm] = made
    assert (llm.settings["tensor_parallel_size"], llm.settings["moe_expert_parallel_size"]) == (
        4,
        2,
    )
    assert llm.is_shut_down
    assert not llm.settings["kv_cache_config"].enable_block_reuse


@pytest.mark.parametrize("installed", [True, False])
def test_without_tensorrt_llm_it_uses_vllm_and_says_so(stand_ins, monkeypatch, capsys, installed):
    (stand_ins.programs / "trtllm-serve").unlink()
    if installed:
        package = SimpleNamespace(__spec__=ModuleSpec("tensorrt_llm", None))
        monkeypatch.setitem(sys.modules, "tensorrt_llm", package)
    flags = ["--max_num_tokens", "9", "--dtype", "half"]
    words = ["--model", "m", *flags, "--", "--input-data", "a", "--output-dir", "b"]
    script = SCRIPTS[SCRIPT]
    options, engine = choose_engine(script, parse_or_fail(script.options, words, {}))
    expected = ("trtllm", flags) if installed else ("vllm", flags[2:])
    assert (engine, options.engine_flags) == expected
    said = "not installed here, so this dump uses vLLM, without the flags max_num_tokens"
    assert (said in capsys.readouterr().out) != installed
