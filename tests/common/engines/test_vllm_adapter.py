"""A recipe with an adapter on a real vLLM, and logged requests on the server that it prints."""

import json
import os
import re
import shlex
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from common.engines.processes.server import free_port
from common.formats.parts import PartFolder
from tests.common.engines.test_vllm import assert_states_equal_those_of_transformers
from tests.support.adapters import LINEAR, RSLORA, rslora_rank_and_scale, save_adapter
from tests.support.commands import QUERY, Launcher, conversations, run_step, wait_for
from tests.support.processes import kill, processes_of
from tests.support.tiny import save_tiny_model, tiny_recipe, write_jsonl
from tests.support.tool_template import PARAMETERS, TEMPLATE, TOOLS
from tests.support.vllm import ON_A_CPU

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm-adapter")]

FLAGS = "--dtype float32 --enforce-eager --enable-auto-tool-choice --tool-call-parser hermes"


@pytest.fixture(scope="module")
def run(vllm, tmp_path_factory):
    """Its query and its dump ran on vLLM. Beside it lie `model`, `support` and `support-merged`."""
    launcher = Launcher(tmp_path_factory.mktemp("adapted"))
    folder = launcher.folder
    model = save_tiny_model(folder / "model", TEMPLATE)
    kinds = (*LINEAR, "lm_head")
    save_adapter(folder / "support", model, kinds, rslora_rank_and_scale, **RSLORA)
    (folder / "programs").mkdir()
    (folder / "programs/vllm").symlink_to(vllm / "vllm")
    launcher.environment |= ON_A_CPU | {"PATH": f"{folder}/programs:{os.environ['PATH']}"}
    said = launcher.local(
        tiny_recipe(folder, model, 16),
        "pipeline.global_vars={engine: vllm, bench_engine: hf, lora: support}",
        *(f"pipeline.task_{n}.engine_args={{dtype: float32, enforce-eager: true}}" for n in "01"),
        "pipeline.task_0.args={batch-size: 16, part-size: 16}",
        "pipeline.task_3.args={search: false, baselines: false}",
    )
    return launcher, Path(said["run"])


def ask(url, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


def ids_of_chats(url, chats):
    """Prompt and answer of each. They are sent at once, so that the server batches them."""

    def ids_of(chat):
        body = chat | {"model": "support", "return_token_ids": True}
        said = json.loads(ask(f"{url}/v1/chat/completions", body))
        return said["prompt_token_ids"] + said["choices"][0]["token_ids"]

    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(ids_of, chats))


@pytest.fixture(scope="module")
def url(run):
    """Of the server that the run's printed command starts."""
    launcher, port = run[0], free_port()
    [command] = [line for line in launcher.text("status").splitlines() if "vllm serve" in line]
    words = [*shlex.split(f"{command} {FLAGS}"), "--host=127.0.0.1", f"--port={port}"]
    environment = launcher.environment | {"OF_THIS_TEST": str(launcher.folder)}
    server = subprocess.Popen(words, env=environment)

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return ask(f"http://127.0.0.1:{port}/v1/models")

    try:
        wait_for(is_ready, "the server", 600, 0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        kill(processes_of(launcher.folder))
        server.wait()


def test_stored_answers_and_states_are_those_of_the_merged_model(run, tmp_path):
    folder, scratch = run[0].folder, run[1] / "scratch"
    for name in ("model", "support-merged"):
        paths = ["--data", folder / "prompts.jsonl", "--save", tmp_path / name]
        run_step(QUERY, "--model", folder / name, "--", *paths, "--max-tokens", 24)
    assert conversations(scratch / "data") == conversations(tmp_path / "support-merged")
    assert conversations(scratch / "data") != conversations(tmp_path / "model")
    assert_states_equal_those_of_transformers(folder / "support-merged", scratch, tmp_path)


def test_the_printed_command_serves_the_adapter_with_the_draft(run, url):
    stored = conversations(run[1] / "scratch/data")
    chats = [{"messages": each["messages"][:1], "max_tokens": 24} for each in stored]
    assert ids_of_chats(url, chats) == [each["samples"][0]["input_ids"] for each in stored]
    metrics = ask(f"{url}/metrics")
    steps, accepted = (
        float(re.search(rf"(?m)^vllm:spec_decode_num_{name}_total\S* (\S+)", metrics)[1])
        for name in ("drafts", "accepted_tokens")
    )
    assert accepted / steps > 0.5


def test_logged_requests_get_what_the_chat_endpoint_gives_them(run, url, tmp_path):
    wanted = {"type": "json_schema", "json_schema": {"name": "unit", "schema": PARAMETERS}}
    unknown = {"type": "function", "function": {"name": "unknown"}}
    settings = [
        {"response_format": wanted},
        {"response_format": wanted, "tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"tools": TOOLS, "tool_choice": "none"},
    ]
    asked = {"messages": [{"role": "user", "content": "Say a"}], "max_completion_tokens": 70}
    rows = [asked | each for each in settings]
    refused = asked | {"tools": TOOLS, "tool_choice": unknown}
    model, data = run[0].folder / "model", write_jsonl(tmp_path / "p.jsonl", [*rows, refused])
    run_step(
        "common/vllm/query.sh",
        *("--model", model, "--lora", run[0].folder / "support", "--server-url", url, "--"),
        *("--data", data, "--save", tmp_path / "data"),
    )
    stored = [each["samples"][0]["input_ids"] for each in conversations(tmp_path / "data")]
    assert stored[:-1] == ids_of_chats(url, rows)
    texts = AutoTokenizer.from_pretrained(model).batch_decode(stored)
    answers = [text.partition("assistant\n")[2] for text in texts]
    assert [answer[0] for answer in answers[:4]] == ["{", "{", "<", "<"]
    assert answers[4][0] not in "{<"
    folder = PartFolder.open(tmp_path / "data", "conversations")
    counts = folder.counts(folder.published())
    assert (counts["tool_choice_not_honoured"], counts["response_format_not_honoured"]) == (1, 0)
