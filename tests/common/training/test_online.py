"""Training with no dump, or with a part of one."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from common.errors import StepError, StopRequestedError
from common.runtime.context import JobContext
from tests.support.commands import DUMP, ROOT, TRAIN, conversations, run_step, states
from tests.support.processes import processes_of
from tests.support.tiny import save_tiny_model, tiny_recipe, write_jsonl, write_prompts
from tests.support.training import metrics
from tests.support.vllm import ON_A_CPU

NO_DUMP = "data.offline_data_path="
FOLDERS = {"output": "train", "export": "export"}


def assert_same_losses(tmp_path, rel=1e-4):
    for figure in ("loss", "held_out_loss"):
        expected = metrics(tmp_path / "a", figure)
        assert 12 in expected
        assert metrics(tmp_path / "b", figure) == pytest.approx(expected, rel=rel)


@pytest.fixture
def script(tmp_path, dumped):
    """Through the entry script, as what happens before the ranks start needs it."""

    def script(*words, **variables):
        own = [f"training.{name}_dir={tmp_path}/b/{to}" for name, to in FOLDERS.items()]
        own += ["training.max_steps=12", "training.lr=3e-3", "training.training_seq_len=128"]
        ours = {"DRAFTLINE_PYTHON": sys.executable, "OF_THIS_TEST": str(tmp_path)}
        command = ["bash", ROOT / TRAIN, f"data.data_path={dumped / 'data'}", *own, *words]
        subprocess.run(command, env=os.environ | ours | variables, check=True)

    return script


def test_online_and_offline_training_give_the_same_loss_also_across_a_stop(train, dumped, tmp_path):
    train()
    online, job = (
        [NO_DUMP, f"data.data_path={dumped / 'data'}"],
        JobContext(stop_file=tmp_path / "stop"),
    )
    job.request_stop()
    with pytest.raises(StopRequestedError):
        train(*online, name="b", job=job)
    train(*online, name="b")
    assert_same_losses(tmp_path)
    assert sum(p.stat().st_size for p in tmp_path.glob("b/train/tokens-*/part-*")) < 50_000


def test_conversations_from_elsewhere_train_as_their_dump_does(train, dumped, tiny_model, tmp_path):
    rows = ({"messages": each["messages"]} for each in conversations(dumped / "data"))
    chats = write_jsonl(tmp_path / "chats.jsonl", rows)
    run_step(DUMP, "--model", tiny_model, "--input-data", chats, "--output-dir", tmp_path / "dump")
    train(f"data.offline_data_path={tmp_path / 'dump'}")
    with pytest.raises(StepError, match="does not name its model"):
        train(NO_DUMP, f"data.data_path={chats}", name="b")
    train(NO_DUMP, f"data.data_path={chats}", f"model.model_name_or_path={tiny_model}", name="b")
    assert_same_losses(tmp_path)


def test_the_states_are_those_of_the_model_that_training_names(train, dumped, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    train()
    train(
        NO_DUMP, f"data.data_path={dumped / 'data'}", f"model.model_name_or_path={other}", name="b"
    )
    assert metrics(tmp_path / "b", "loss") != pytest.approx(metrics(tmp_path / "a", "loss"), 0.01)


@pytest.mark.parametrize("kept", [0, 7])
def test_what_a_dump_lacks_is_made_and_kept(script, train, dumped, tmp_path, kept):
    partial = tmp_path / "partial"
    if kept:
        shutil.copytree(dumped / "states", partial)
    for part in sorted(partial.glob("part-*"))[kept:]:
        part.unlink()
    before = {part: part.stat().st_mtime_ns for part in partial.glob("part-*")}
    script(f"data.offline_data_path={partial}", "data.on_missing=generate")
    assert {part: part.stat().st_mtime_ns for part in before} == before
    for part in dumped.glob("states/part-*"):
        torch.testing.assert_close(load_file(partial / part.name), load_file(part))
    train()
    assert_same_losses(tmp_path)


@pytest.mark.vllm
def test_two_ranks_train_from_one_vllm_server_as_from_a_dump(script, train, vllm, tmp_path):
    (tmp_path / "vllm").symlink_to(vllm / "vllm")
    flags = json.dumps({"dtype": "float32", "enforce-eager": True})
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DRAFTLINE_TASKS_PER_NODE": "2"}
    script("data.engine=vllm", f"data.engine_args={flags}", **ON_A_CPU | variables)
    assert not processes_of(tmp_path)
    train("training.per_device_train_batch_size=2")
    assert_same_losses(tmp_path, rel=1e-3)


@pytest.mark.usefixtures("warm")
def test_the_online_template_makes_a_draft_from_no_data_set(launcher, tiny_model, tmp_path):
    tiny_recipe(tmp_path, tiny_model)
    text = (tmp_path / "tiny.yaml").read_text().replace("eagle3", "eagle3-online")
    variables = "{data: null, write_prompts: 40, bench_data: /scratchspace/data}"
    said = launcher.local(launcher.recipe(text), f"pipeline.global_vars={variables}")
    assert states(said) == ["succeeded"] * 3
    scratch = launcher.run_folder() / "scratch"
    results = json.loads((scratch / "bench/results.json").read_text())
    answered = len(conversations(scratch / "data"))
    assert 30 < results["prompts"] + results["trained_prompts_left_out"] == answered
    assert 2 < results["prompts"] < 5
    assert results["methods"]["draft"]["acceptance_length"] > 1.2
    assert not (scratch / "offline_hidden_states").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("algorithm", ["dspark", "dflash2"])
def test_a_block_draft_trains_online_and_keeps_the_targets_output(
    launcher, tiny_model, tmp_path, algorithm
):
    prompts = write_prompts(tmp_path / "prompts.jsonl", 24)
    variables = {"hf_model": str(tiny_model), "engine": "hf", "data": str(prompts)}
    variables |= {"max_tokens": 16, "max_seq_len": 128, "draft_layers": 1, "block_size": 4}
    variables |= {"epochs": 3, "learning_rate": 5e-3}
    recipe = {"extends": f"{algorithm}-online", "pipeline": {"global_vars": variables}}
    assert states(launcher.local(launcher.recipe(json.dumps(recipe)))) == ["succeeded"] * 3
    results = json.loads((launcher.run_folder() / "scratch/bench/results.json").read_text())
    assert results["drafts"]["draft"]["algorithm"] == algorithm
    assert results["methods"]["draft"]["identical_to_target"] == 1
    assert results["held_out"]["acceptance_length"] == results["held_out"]["in_training"] > 1
