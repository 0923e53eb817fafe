"""The steps on a real vLLM."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.commands import (
    BENCH,
    DUMP,
    QUERY,
    ROOT,
    conversations,
    run_step,
    states,
    wait_for,
)
from tests.support.processes import kill, processes_of
from tests.support.tiny import tiny_recipe, write_jsonl
from tests.support.vllm import ON_A_CPU

pytestmark = pytest.mark.vllm

FP32 = ["--dtype", "float32", "--enforce-eager"]
# Far above what either takes, and far below any timeout that could end the wait instead.
PROMPTLY = 45


def assert_states_equal_those_of_transformers(model, scratch, tmp_path):
    paths = ["--input-data", scratch / "data", "--output-dir", tmp_path / "states"]
    run_step(DUMP, "--model", model, *paths, "--max-seq-len", 128)
    norm = AutoModelForCausalLM.from_pretrained(model).model.norm
    parts = sorted(scratch.glob("offline_hidden_states/part-*"))
    assert [part.name for part in parts] == sorted(p.name for p in tmp_path.glob("states/part-*"))
    for part in parts:
        found, expected = load_file(part), load_file(tmp_path / "states" / part.name)
        found["final"] = norm(found["final"]).detach()
        del found["checksums"], expected["checksums"]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.slurm
def test_a_recipe_runs_on_slurm_with_one_vllm_across_two_nodes(vllm, cluster, tiny_model, tmp_path):
    programs = tmp_path / "programs"
    programs.mkdir()
    (programs / "vllm").symlink_to(vllm / "vllm")
    cluster.environment |= ON_A_CPU | {"PATH": f"{programs}:{cluster.environment['PATH']}"}
    variables = "{engine: vllm, nodes: 2, tensor_parallel: 2}"
    said = cluster.json(
        *("--yaml", tiny_recipe(cluster.folder, tiny_model), "--yes"),
        f"pipeline.global_vars={variables}",
        "pipeline.engine_args={dtype: float32, enforce-eager: true}",
        "pipeline.task_0.args.batch-size=16",
        # Its four servers would double the time of this test.
        "pipeline.task_3={slurm_config: {nodes: 1}, engine_args: {tensor-parallel-size: 1}}",
        "pipeline.task_3.args={concurrency: 4, draft-length: 3}",
    )
    assert states(said) == ["succeeded"] * 4
    run = Path(said["folder"])
    scratch, logs = run / "scratch", "".join(log.read_text() for log in run.glob("logs/*"))
    assert logs.count("starting vLLM on 2 of 2 nodes") == 2
    assert not re.search("Traceback|ERROR", logs)
    assert not processes_of(run)

    paths = ["--data", tmp_path / "prompts.jsonl", "--save", tmp_path / "data"]
    run_step(QUERY, "--model", tiny_model, "--", *paths, "--max-tokens", 24)
    assert conversations(scratch / "data") == conversations(tmp_path / "data")
    assert_states_equal_those_of_transformers(tiny_model, scratch, tmp_path)

    given = ["--model", tiny_model, "--draft-model-dir", scratch / "export", *paths[:2]]
    run_step(BENCH, *given, "--output-length", 24, "--save-dir", tmp_path / "bench")
    ours = json.loads((tmp_path / "bench/results.json").read_text())["methods"]["draft"]
    results = json.loads((scratch / "bench/results.json").read_text())
    assert (results["engine"], results["warnings"]) == ("vLLM", [])
    methods = results["methods"]
    assert [m["identical_to_target"] for m in methods.values()] == [1, 1, 1]
    assert methods["ngram"]["acceptance_length"] > 1
    assert methods["draft"]["acceptance_by_position"] == ours["acceptance_by_position"]
    assert ours["acceptance_length"] > 1.5


@pytest.fixture
def query(vllm, tiny_model, tmp_path):
    """In vLLM's own Python, as in its container: that has no accelerate, and older transformers."""
    rows = ({"turns": [f"Say {n}", "Again"]} for n in range(400))
    write_jsonl(tmp_path / "prompts.jsonl", rows)
    own = ["--data", tmp_path / "prompts.jsonl", "--save", tmp_path / "data", "--part-size", "4"]
    own += ["--max-tokens", "16", "--num-proc", "4"]
    environment = os.environ | ON_A_CPU | {"DRAFTLINE_PYTHON": str(vllm / "python")}

    def query(*flags, model=tiny_model):
        with (tmp_path / "log").open("w") as log:
            return subprocess.Popen(
                ["bash", ROOT / "common/vllm/query.sh", "--model", model, *flags, "--", *own],
                env=environment | {"OF_THIS_TEST": str(tmp_path)},
                stdout=log,
                stderr=log,
            )

    yield query
    kill(processes_of(tmp_path))


def test_a_nan_weight_fails_the_query_although_vllm_reports_none(query, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.2.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert query(*FP32, model=model).wait(600) == 1
    assert (tmp_path / "log").read_text().splitlines()[-1].startswith("error[logits-not-finite]")
    assert not list(tmp_path.glob("data/part-*"))


def test_a_server_that_dies_while_starting_fails_the_task_with_its_own_error(query, tmp_path):
    step = query(*FP32, "--max-model-len", "100000")
    wait_for(lambda: "Traceback" in (tmp_path / "log").read_text(), "the server's error")
    assert step.wait(PROMPTLY) == 1
    last = (tmp_path / "log").read_text().splitlines()[-1]
    assert re.match(r"error\[server-died\].* while starting.*max_model_len \(100000\) is", last)
    assert not processes_of(tmp_path)


def test_the_jobs_server_refuses_others_also_on_routes_that_vllm_leaves_open(query, tmp_path):
    query(*FP32)
    wait_for(lambda: "server is ready" in (tmp_path / "log").read_text(), "the server")
    [server] = processes_of(tmp_path, "vllm.entrypoints")
    port = int(Path(f"/proc/{server}/cmdline").read_text().split("\0")[-2])
    statuses = []
    for route in ("/v1/completions", "/invocations", "/tokenize"):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(
                "POST", route, b'{"prompt": "Hi"}', {"Content-Type": "application/json"}
            )
            statuses.append(connection.getresponse().status)
    assert statuses == [401] * 3
    wait_for(lambda: list(tmp_path.glob("data/part-*")), "the step's own answers")


def test_a_server_that_dies_in_mid_run_costs_no_finished_part(query, tiny_model, tmp_path):
    step = query(*FP32, "--tokenizer-mode", "deepseek_v32")
    wait_for(lambda: len(list(tmp_path.glob("data/part-*"))) > 2, "some parts")
    before = {part: part.read_bytes() for part in tmp_path.glob("data/part-*")}
    [server] = processes_of(tmp_path, "vllm.entrypoints")
    children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    kill(int(pid) for pid in children if "EngineCore" in Path(f"/proc/{pid}/cmdline").read_text())
    began = time.monotonic()
    assert step.wait(PROMPTLY) == 1
    print(f"ended {time.monotonic() - began:.1f} s later")
    assert (tmp_path / "log").read_text().splitlines()[-1].startswith("error[server-died]")
    assert not processes_of(tmp_path)
    assert {part: part.read_bytes() for part in before} == before
    assert len(list(tmp_path.glob("data/part-*"))) < 100
    # The checkpoint's template has no such marker, so vLLM's encoder rendered the chat.
    first = conversations(tmp_path / "data")[0]["samples"][0]["input_ids"]
    assert "User" in AutoTokenizer.from_pretrained(tiny_model).decode(first)
