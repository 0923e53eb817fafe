"""A run's copy of its prompts from the Hub, with the real clients and a mock Hub."""

import datetime
import io
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace

import pyarrow
import pytest
from pyarrow import parquet

from common.errors import TransientError
from common.generation.hub_copy import rows_for_run
from common.prompts.prompt_set import PromptSet

# An element of an array: it surveys the prompts, and then reads them again.
ELEMENT = """
import sys, time
from common.generation import hub_copy
from common.prompts.prompt_set import PromptSet
from common.runtime.context import JobContext
from common.runtime.lifecycle import exit_status_of

def work():
    prompts = PromptSet(sys.argv[1], read_rows=hub_copy.rows_for_run)
    print(prompts.survey(0).digest, len(list(prompts.read())))

def short_sleep(seconds, sleep=time.sleep):
    print("waiting", flush=True)
    sleep(0.02)

time.sleep = short_sleep
sys.exit(exit_status_of(JobContext(), work))
"""


def lines(first, last, word="Question"):
    return "".join(
        json.dumps({"prompt": f"{word} {n}"}) + "\n" for n in range(first, last)
    ).encode()


def push_shards(hub, word="Question"):
    shards = {f"train-{n}.jsonl": lines(300 * n, 300 * (n + 1), word) for n in range(3)}
    hub.push("acme/chat", {"README.md": b"# Chat\n", **shards})


def asked(source, **settings):
    prompts = PromptSet(source, read_rows=rows_for_run, **settings)
    return [prompt.messages[0]["content"] for prompt in prompts.read()]


def run_array(hub, source, fault=None, elements=3):
    """The Hub holds its first answer back until the other elements are waiting."""
    is_asked, may_answer = threading.Event(), threading.Event()

    def hold(request):
        is_asked.set()
        may_answer.wait()
        return fault

    def start():
        command, environment = [sys.executable, "-c", ELEMENT, source], os.environ | hub.environment
        return subprocess.Popen(
            command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    hub.fault = hold
    processes = [start()]
    try:
        assert is_asked.wait(300)
        processes += [start() for _ in range(elements - 1)]
        assert all(process.stdout.readline() == "waiting\n" for process in processes[1:])
    finally:
        may_answer.set()
    return [(each.communicate()[0].splitlines()[-1], each.returncode) for each in processes]


def test_an_array_asks_the_hub_no_more_than_a_single_pass_does(hub):
    push_shards(hub)
    endings = run_array(hub, "acme/chat")
    by_the_array = Counter(request for request in hub.requests if "train-" in request)
    hub.requests.clear()
    digest = PromptSet("acme/chat").survey(0).digest
    assert endings == [(f"{digest} 900", 0)] * 3
    assert by_the_array == Counter(request for request in hub.requests if "train-" in request)


def test_elements_fail_with_the_one_that_they_wait_for_and_do_not_ask_in_turn(hub):
    push_shards(hub)
    source = "acme/chat/train-0.jsonl"
    alone = run_array(hub, source, fault=429, elements=1)
    requests = len(hub.requests)
    assert alone[0][1] == 75
    assert run_array(hub, source, fault=429) == alone * 3
    assert len(hub.requests) == 2 * requests


def test_the_copy_gives_the_prompts_of_the_stream_with_media_and_broken_rows(hub):
    image = {"bytes": b"\x89PNG\x00\xff", "path": "a.png"}
    rows = [
        {"prompt": "What is <image>?", "images": [image], "category": "vision"},
        {"prompt": None, "images": [], "category": "broken"},
        {"prompt": "Größe\u2028?\n", "images": [], "category": None},
    ]
    rows = [row | {"answer": datetime.date(2024, 2, 1)} for row in rows]
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    hub.push("acme/chat", {"train.parquet": file.getvalue()})
    for source in ("acme/chat", "acme/chat/train.parquet"):
        streamed = PromptSet(source)
        copied = replace(streamed, read_rows=rows_for_run)
        assert copied.survey(0.5) == streamed.survey(0.5)
        assert copied.survey(0.5).media == ["image"]
        assert list(copied.read()) == list(streamed.read())


def test_only_the_rows_in_use_are_downloaded_and_more_come_from_the_same_commit(hub):
    push_shards(hub)
    assert len(asked("acme/chat", limit=10)) == 10
    assert not any("train-2" in request for request in hub.requests if "resolve" in request)
    push_shards(hub, word="Changed")
    assert asked("acme/chat") == [f"Question {n}" for n in range(900)]
    hub.requests.clear()
    assert len(asked("acme/chat")) == 900
    assert not hub.requests


def test_a_file_keeps_its_commit_too(hub):
    push_shards(hub)
    asked("acme/chat/train-0.jsonl", limit=1)
    push_shards(hub, word="Changed")
    assert asked("acme/chat/train-0.jsonl") == [f"Question {n}" for n in range(300)]


def test_a_retry_goes_on_after_the_rows_that_came_before_a_failure(hub):
    push_shards(hub)
    hub.fault = lambda request: 503 if request.endswith("train-1.jsonl") else None
    assert len(asked("acme/chat", limit=300)) == 300
    with pytest.raises(TransientError, match="answered 503"):
        asked("acme/chat")
    hub.fault = lambda request: None
    assert asked("acme/chat") == [f"Question {n}" for n in range(900)]


def test_each_split_has_its_own_copy(hub):
    hub.push("acme/chat", {"train.jsonl": lines(0, 2), "test.jsonl": lines(2, 3)})
    assert asked("acme/chat") == ["Question 0", "Question 1"]
    assert asked("acme/chat", split="test") == ["Question 2"]
