"""Our side of a serving engine, against a stand-in server that can be made to misbehave."""

import json
import os
import subprocess
from contextlib import ExitStack
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from common.engines.processes.server import free_port
from common.engines.server import client
from common.engines.server.replies import gains_of
from common.errors import RETRY_STATUS, StepError, StopRequestedError
from common.runtime.context import JobContext
from tests.support.commands import ROOT, conversations, run_step, wait_for
from tests.support.loopback import serving
from tests.support.recipes import value_after
from tests.support.stand_in_server import Server, answer_to
from tests.support.tiny import write_jsonl

VLLM, SGLANG, TRTLLM = (f"common/{name}/query.sh" for name in ("vllm", "sglang", "tensorrt_llm"))
PROMPTS, MOST = 24, 12


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.0005)


@pytest.fixture
def words(tmp_path, tiny_model):
    rows = ({"turns": [f"Say {n} " + "x" * 100 * (n == 5), "Again"]} for n in range(PROMPTS))
    own = ["--data", write_jsonl(tmp_path / "prompts.jsonl", rows), "--save", tmp_path / "data"]
    own += ["--max-tokens", MOST, "--part-size", 2]
    return lambda *flags, more=(): list(
        map(str, ["--model", tiny_model, *flags, "--", *own, *more])
    )


@pytest.fixture
def existing():
    servers = ExitStack()

    def start(form="vllm", **faults):
        server = servers.enter_context(serving(Server(form, faults=faults)))
        return server, ["--server-url", f"http://127.0.0.1:{server.server_port}/v1/"]

    with servers:
        yield start


def assert_answered(folder, ids=range(PROMPTS)):
    """Every turn holds the server's own ids for exactly the prompt that precedes it."""
    stored = conversations(folder / "data")
    assert [each["id"] for each in stored] == list(ids)
    for each in stored:
        turns = 0
        for sample in each["samples"]:
            tokens, mask = sample["input_ids"], sample["loss_mask"]
            for start in (at for at in range(1, len(mask)) if mask[at] > mask[at - 1]):
                expected = answer_to(tokens[:start], MOST)
                assert tokens[start : [*mask, 0].index(0, start)] == expected
                turns += 1
        assert turns == 2


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        (VLLM, ["--ep_size=2"], ["--tensor-parallel-size 2", "--enable-expert-parallel"]),
        (SGLANG, [], ["--tp-size 2", "--trust-remote-code"]),
        (SGLANG, ["--incremental-streaming-output"], ["--model-path"]),
        (TRTLLM, ["--ep_size", 2], ["--tp_size 2", "--ep_size 2", "--trust_remote_code"]),
    ],
)
def test_each_engine_gets_the_recipes_flags_and_its_token_ids_are_stored(
    stand_ins, words, tmp_path, script, flags, expected
):
    given = [
        "--tp",
        2,
        "--trust-remote-code",
        "--host",
        "0.0.0.0",
        "--port=8000",
        "--new",
        "$(a b)",
    ]
    run_step(script, *words(*given, *flags))
    assert_answered(tmp_path)
    [started], [command] = stand_ins.noted("words"), stand_ins.commands
    assert all(flag in command for flag in expected)
    assert started[started.index("--new") + 1] == "$(a b)"
    assert started[-4:-1] == ["--host", "127.0.0.1", "--port"]
    assert not {"0.0.0.0", "--port=8000"} & set(started)
    assert not stand_ins.processes
    run_step(script, *words(*given, *flags))
    assert len(stand_ins.commands) == 1


def test_sampling_and_a_seed_for_each_turn_reach_the_server(stand_ins, words):
    run_step(VLLM, *words(more=["--temperature", 0.7, "--top-k", 5, "--top-p", 0.9]))
    bodies = stand_ins.noted("body")
    assert {(b["temperature"], b["top_k"], b["top_p"]) for b in bodies} == {(0.7, 5, 0.9)}
    assert len({body["seed"] for body in bodies}) == 2 * PROMPTS


def test_the_engine_is_kept_full_across_parts_and_never_overfull(existing, words, tmp_path):
    server, url = existing(seconds=0.2)
    run_step(VLLM, *words(*url, more=["--num-proc", 9]))
    assert server.busiest == 9
    assert_answered(tmp_path)


def test_passing_errors_are_retried_and_a_prompt_that_is_too_long_is_counted(
    existing, words, tmp_path, capsys
):
    _, url = existing(
        status={"2": 503, "3": 429, "9": 500}, cut=[4], error_in_stream=[7], longest=90
    )
    run_step(VLLM, *words(*url))
    assert_answered(tmp_path, [n for n in range(PROMPTS) if n != 5])
    said = capsys.readouterr().out
    assert "prompts.jsonl:6: the server at" in said
    assert "1 prompts skipped" in said


def test_a_server_that_gives_only_text_is_tokenised_and_said_to_be(
    existing, words, tiny_model, tmp_path, capsys
):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    _, url = existing("text_only", letters={n: tokenizer.decode([n]) for n in range(70, 90)})
    run_step(VLLM, *words(*url))
    assert_answered(tmp_path)
    assert "48 answers retokenised" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("faults", "code", "said"),
    [
        ({"always": 503}, "server-unreachable", "HTTP 503: not now"),
        ({"always": 422}, "server-refused", "HTTP 422: not now"),
        ({"key": "secret"}, "server-refused", "OPENAI_API_KEY"),
        ({"models": ["a", "b"]}, "server-refused", "has a, b, and not"),
        ({"tokens": [1, 2, 3]}, "wrong-input", "whose tokenizer is not"),
    ],
)
def test_a_server_that_cannot_do_the_job_fails_it_and_nothing_is_stored(
    existing, words, tmp_path, faults, code, said
):
    with pytest.raises(StepError, match=said) as raised:
        run_step(VLLM, *words(*existing(**faults)[1]))
    assert raised.value.code == code
    assert (raised.value.exit_status == RETRY_STATUS) == (code == "server-unreachable")
    assert not conversations(tmp_path / "data")


def test_a_key_and_a_model_name_reach_an_existing_server(existing, words, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    _, url = existing(key="secret", models=["a", "b"])
    run_step(VLLM, *words(*url, "--served-model-name", "b"))
    assert_answered(tmp_path)


def test_told_to_stop_it_finishes_the_parts_under_way_and_a_resume_does_the_rest(
    stand_ins, words, tmp_path
):
    (stop := tmp_path / "stop").touch()
    with pytest.raises(StopRequestedError):
        run_step(VLLM, *words(), job=JobContext(stop_file=stop))
    assert_answered(tmp_path, range(2))
    assert not stand_ins.processes
    run_step(VLLM, *words())
    assert_answered(tmp_path)
    assert len(stand_ins.noted("body")) == 2 * PROMPTS


@pytest.mark.parametrize(
    ("faults", "code", "said"),
    [
        ({"at_start": "vllm: error: unrecognized arguments: --x"}, "died", "starting.*ments: --x"),
        ({"at_start": "gone"}, "died", "status 1 while starting. Its last lines: gone"),
        ({"hangs": True}, "timeout", "not ready within 1 s"),
        ({"dies_after": 20}, "died", "Its first error: RuntimeError: CUDA error: x"),
        ({"always": 500}, "died", r"no longer answers \(HTTP 500: not now\)"),
    ],
)
def test_a_lost_server_fails_the_step_with_its_cause_and_leaves_no_process(
    stand_ins, words, tmp_path, faults, code, said
):
    stand_ins.misbehave(**faults)
    environment = {"VLLM_STARTUP_TIMEOUT": "1" if "hangs" in faults else ""}
    with pytest.raises(StepError, match=said) as raised:
        run_step(VLLM, *words(more=["--num-proc", 2]), environment=environment)
    assert raised.value.code == f"server-{code}"
    assert not stand_ins.processes
    assert bool(conversations(tmp_path / "data")) == ("dies_after" in faults)
    stand_ins.misbehave()
    run_step(VLLM, *words())
    assert_answered(tmp_path)


def start(script, words, **job):
    environment = os.environ | {f"DRAFTLINE_{name}": str(value) for name, value in job.items()}
    return subprocess.Popen(
        ["bash", ROOT / script, *words],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_a_step_that_is_killed_takes_its_server_along(stand_ins, words):
    stand_ins.misbehave(seconds=600)
    step = start(VLLM, words())
    wait_for(lambda: stand_ins.noted("body"), "a request")
    step.kill()
    step.communicate()
    wait_for(lambda: not stand_ins.processes, "the server's end", seconds=30)


def test_other_nodes_run_their_part_of_the_server_and_report_its_death(stand_ins, words, tmp_path):
    def on_three_nodes(**faults):
        stand_ins.misbehave(**faults)
        given = words("--tp", 2, "--distributed-executor-backend", "ray")
        job = {"NODES": 3, "PORT": free_port()}
        return [start(VLLM, given, NODE_RANK=rank, **job) for rank in range(3)]

    first, second, idle = on_three_nodes(worker_dies=True, hangs=True)
    assert "status 1 on node 1. Its first error: RuntimeError: no such" in second.communicate()[0]
    first.kill()
    assert (first.wait(), second.returncode, idle.wait()) == (-9, 1, 0)
    assert [node.wait() for node in on_three_nodes(seconds=0.2)] == [0, 0, 0]
    assert_answered(tmp_path)
    leader, worker = sorted(stand_ins.commands[-2:], key=lambda command: "--headless" in command)
    meeting = "--distributed-executor-backend mp --nnodes 2 --master-addr 127.0.0.1 --master-port"
    assert leader.partition(meeting)[2].split()[1:3] == ["--node-rank", "0"]
    assert worker.partition(meeting)[2].split()[1:4] == ["--node-rank", "1", "--headless"]
    assert not stand_ins.processes


@pytest.mark.parametrize(("script", "variable"), [(VLLM, "VLLM"), (SGLANG, "SGLANG")])
def test_each_node_gives_its_server_the_address_at_which_the_other_met_it(
    stand_ins, words, script, variable
):
    """Left alone, an engine takes the address of the default route, which a node may lack."""
    job = {"NODES": 2, "PORT": free_port(), "HEAD": "127.0.0.2"}
    stand_ins.misbehave(seconds=0.2)
    nodes = [start(script, words("--tp", 2), NODE_RANK=rank, **job) for rank in range(2)]
    assert [node.wait() for node in nodes] == [0, 0]
    started = zip(stand_ins.noted("words"), stand_ins.noted("environment"), strict=True)
    addresses = {
        value_after(w, "--node-rank"): given[f"{variable}_HOST_IP"] for w, given in started
    }
    # Linux reaches any loopback address from 127.0.0.1.
    assert addresses == {"0": "127.0.0.2", "1": "127.0.0.1"}


def test_vllms_own_limit_on_loading_is_left_to_the_job(stand_ins, words):
    run_step(VLLM, *words("-dp", 2))
    [environment] = stand_ins.noted("environment")
    assert int(environment["VLLM_ENGINE_READY_TIMEOUT_S"]) >= 12 * 3600


def test_one_task_hides_srun_so_that_tensorrt_llm_can_spawn_its_ranks(
    stand_ins, words, monkeypatch
):
    for name in ("SLURM_JOB_ID", "SLURM_NODELIST", "PMIX_RANK"):
        monkeypatch.setenv(name, "1")
    assert start(TRTLLM, words("--tp_size", 2)).wait() == 0
    [environment] = stand_ins.noted("environment")
    assert not [name for name in environment if name.startswith(("SLURM_", "PMIX_"))]


def test_several_mpi_ranks_go_through_tensorrt_llms_launcher(stand_ins, words, tmp_path):
    stand_ins.add(
        "trtllm-llmapi-launch",
        "import os, sys\nprint('launcher', flush=True)\n"
        "os.execve(sys.argv[1], sys.argv[1:], os.environ | {'TLLM_SPAWN_PROXY_PROCESS': '1'})",
    )
    said = start(TRTLLM, words("--tp_size", 2), PROCESSES=2).communicate()[0]
    assert said.count("launcher") == 1
    assert_answered(tmp_path)


@pytest.mark.parametrize(
    ("flags", "more", "expected"),
    [
        ((), (), ["256"]),
        ((), ("--batch-size", 48), ["48"]),
        (("-dp", 2), ("--batch-size", 800), ["400"]),
        (("--max-num-batched-tokens", 128), (), ["128"]),
        (("--max_num_seqs=8",), (), []),
        (("--config", "serving.yaml"), (), []),
    ],
)
def test_vllm_sets_memory_aside_only_for_the_requests_that_it_will_get(
    stand_ins, words, flags, more, expected
):
    """Its own default is 1024, for which a hybrid model's recurrent states may not fit."""
    run_step(VLLM, *words(*flags, more=more))
    [started] = stand_ins.noted("words")
    assert [value for flag, value in pairwise(started) if flag == "--max-num-seqs"] == expected


def test_another_type_never_adds_to_stored_conversations(stand_ins, words, tmp_path):
    run_step(VLLM, *words("--max-num-seqs", 8))
    run_step(VLLM, *words("--max-num-seqs", 16))
    with pytest.raises(StepError, match="dtype was"):
        run_step(VLLM, *words("--dtype", "half"))
    assert json.loads((tmp_path / "data/manifest.json").read_text())["settings"]["dtype"] == "auto"


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1), st.integers(0, 4))
def test_a_servers_counts_become_the_steps_that_made_the_answer(steps, overshoot):
    """It leaves out steps with no draft, or counts a last step's tokens past the end."""
    gains = [accepted + 1 for accepted, _ in steps]
    told = [accepted for accepted, drafted in steps if drafted or accepted]
    assert sorted(gains_of(told, 1 + sum(gains))) == sorted(gains)
    every = [*(gain - 1 for gain in gains[:-1]), gains[-1] - 1 + overshoot]
    assert gains_of(every, 1 + sum(gains)) == gains
