"""The benchmark alone, on a stranger's draft, against stand-ins for the servers and the Hub."""

import base64
import itertools
import json
import os
import re
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import yaml
from huggingface_hub import constants

from common.errors import StepError, StopRequestedError
from common.runtime.context import JobContext
from tests.support.commands import BENCH, run_step
from tests.support.loopback import serving
from tests.support.tiny import write_jsonl

ODD = "a|b <script>*c*"


@pytest.fixture
def bench(stand_ins, tmp_path, tiny_model):
    (draft := tmp_path / "draft").mkdir()
    (draft / "config.json").write_text('{"architectures": ["OneThatWeCannotLoad"]}')
    (draft / "model.safetensors").write_text("weights")
    rows = ({"turns": [f"Say {n}", "Again"], "category": ["math", ODD][n % 2]} for n in range(10))
    given = ["--model", tiny_model, "--draft_model_dir", draft, "--save_dir", tmp_path / "bench"]
    given += ["--specbench", write_jsonl(tmp_path / "prompts.jsonl", rows), "--engine", "VLLM"]

    def bench(*words, flags=(), job=None):
        run_step(
            BENCH, *flags, "--", *given, "--output_length", 12, "--search", "false", *words, job=job
        )
        return json.loads((tmp_path / "bench/results.json").read_text())

    return bench


def settings(stand_ins):
    """How each vLLM that was started drafts."""
    started = (dict(itertools.pairwise(words)) for words in stand_ins.noted("words"))
    return [json.loads(flags.get("--speculative-config", "{}")) for flags in started]


def test_a_sweep_starts_one_server_for_each_way_to_draft(bench, stand_ins, tmp_path):
    own = ["--speculative-config", '{"draft_tensor_parallel_size": 1, "method": "x"}']
    lists = ["--draft_length", "3,1", "--concurrency", "[1, 4]", "--trust_remote_code"]
    results = bench(*lists, flags=own)
    assert [
        (setting.get("method"), setting.get("num_speculative_tokens"))
        for setting in settings(stand_ins)
    ] == [
        (None, None),
        *((method, length) for method in ("ngram", "eagle3") for length in (3, 1)),
        (None, None),
    ]
    assert settings(stand_ins)[-2]["model"] == str(tmp_path / "draft")
    assert ["draft_tensor_parallel_size" in setting for setting in settings(stand_ins)] == [
        0,
        0,
        0,
        1,
        1,
        0,
    ]
    for flag in ("--trust-remote-code", "--no-enable-prefix-caching"):
        assert all(flag in command for command in stand_ins.commands)
    points = {(p["draft_length"], p["concurrency"]): p["methods"] for p in results["sweep"]}
    assert list(points) == [(3, 1), (1, 1), (3, 4), (1, 4)]
    assert results["methods"] == points[3, 1]
    long, short = points[3, 4]["draft"], points[1, 4]["draft"]
    assert 1.4 < short["acceptance_length"] < 2 < long["acceptance_length"]
    assert long["acceptance_length"] == pytest.approx(1 + sum(long["acceptance_by_position"]))
    assert {n: c["prompts"] for n, c in long["acceptance_by_category"].items()} == {
        ODD: 5,
        "math": 5,
    }
    assert long["time_to_first_token_ms"]["p90"] >= long["time_to_first_token_ms"]["median"] > 0
    assert long["time_per_token_ms"]["median"] > 0
    timed = [str(body["prompt"]) for body in stand_ins.noted("body") if body["max_tokens"] == 12]
    assert (len(timed), len(set(timed))) == (12 * 20, 20)
    assert len(stand_ins.noted("body")) - len(timed) == 6 * (1 + 4)
    assert not stand_ins.processes


def test_a_server_runs_as_many_requests_at_once_as_the_benchmark_sends(bench, stand_ins):
    bench("--speculative_algorithm", "NONE", "--concurrency", "1,96")
    assert all("--max-num-seqs 96 " in command for command in stand_ins.commands)


def test_suffix_decoding_is_measured_where_installed_and_never_on_answers_that_it_knows(
    bench, stand_ins
):
    stand_ins.add("vllm_packages/vllm/__init__.py", "")
    stand_ins.add("vllm_packages/arctic_inference.py", "")
    packages = str(stand_ins.programs / "vllm_packages")
    stand_ins.add("python3", f"import sys\nsys.path.append({packages!r})\nexec(sys.argv[-1])")
    assert list(bench("--concurrency", "1,2")["methods"]) == ["none", "ngram", "suffix", "draft"]
    started = [setting.get("method") for setting in settings(stand_ins)]
    assert started == [None, "ngram", "suffix", "suffix", "eagle3", None]


def test_a_resume_measures_only_what_is_left_and_never_mixes_two_drafts(bench, stand_ins, tmp_path):
    (stop := tmp_path / "stop").touch()
    for _ in range(3):
        with pytest.raises(StopRequestedError):
            bench(job=JobContext(stop_file=stop))
    assert bench()["methods"]["draft"]["identical_to_target"] == 1
    assert sum(body["max_tokens"] == 12 for body in stand_ins.noted("body")) == 4 * 20
    (tmp_path / "draft/model.safetensors").write_text("retrained")
    with pytest.raises(StepError, match="draft was"):
        bench()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "EAGLE3 --speculative-num-steps 3 --speculative-num-draft-tokens 4"),
        (["--eagle-topk", 4, "--num-draft-tokens", 8], "tokens 8 .* --speculative-eagle-topk 4"),
        (
            ["--speculative_algorithm", "EAGLE", "--multi-layer-eagle"],
            "EAGLE --speculative-num-steps 3 .* --enable-multi-layer-eagle",
        ),
    ],
)
def test_sglang_gets_its_tree_and_its_statistics_give_the_acceptance(
    bench, stand_ins, words, expected
):
    on_sglang = bench("--engine", "SGLANG", "--baselines", "false", *words)["methods"]["draft"]
    assert re.search(expected, stand_ins.commands[-2])
    assert "speculative" not in stand_ins.commands[0]
    shutil.rmtree(stand_ins.folder / "bench")
    on_vllm = bench("--baselines", "false")["methods"]["draft"]
    assert on_sglang["acceptance_length"] == on_vllm["acceptance_length"] > 2


@pytest.mark.parametrize(
    ("algorithm", "config", "reason"),
    [
        (
            "DFLASH",
            {"architectures": ["DFlashDraftModel"], "draft_vocab_size": 64},
            "reduced vocabulary",
        ),
        ("EAGLE3", {"norm_before_residual": True}, "ignores norm_before_residual"),
        ("EAGLE3", {"eagle_config": {"norm_before_residual": True}}, "norm_before_residual"),
        ("EAGLE3", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "the whole head"),
    ],
)
def test_a_draft_that_sglang_would_compute_wrongly_starts_no_server(
    bench, stand_ins, tmp_path, algorithm, config, reason
):
    (tmp_path / "draft/config.json").write_text(json.dumps(config))
    with pytest.raises(StepError, match=reason):
        bench("--engine", "SGLANG", "--speculative_algorithm", algorithm)
    assert not stand_ins.commands


def test_results_keep_the_fewest_cores_of_any_start_and_warn_of_too_few(
    bench, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    (stop := tmp_path / "stop").touch()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    with pytest.raises(StopRequestedError):
        bench("--baselines", "false", job=JobContext(stop_file=stop))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    results = bench("--baselines", "false")
    assert results["cores"] == 1
    [warning] = results["warnings"]
    assert "1 CPU core for 2 ranks, and needs 5" in warning
    assert "with 1 core:" in (tmp_path / "bench/README.md").read_text()


def test_lengths_that_a_later_start_adds_are_followed_by_a_plain_run_too(bench, stand_ins):
    bench("--baselines", "false", "--concurrency", 1)
    bench("--baselines", "false", "--concurrency", 1, "--search", "true")
    lengths = [setting.get("num_speculative_tokens") for setting in settings(stand_ins)]
    assert lengths == [None, 3, None, 2, 1, 5, None]


def test_no_speed_up_is_given_when_the_plain_runs_before_and_after_disagree(bench, stand_ins):
    stand_ins.misbehave(first_seconds=0.1)
    results = bench("--baselines", "false")
    draft = results["methods"]["draft"]
    assert draft["speedup"] is None
    assert re.search(r"plain decoding gave \S+ tokens/s at first", draft["speedup_withheld"])
    assert results["verdict"]["text"].startswith("No speed-up can be given for vLLM")


def test_rounding_is_told_from_a_decoder_that_changes_the_output(bench, stand_ins, tmp_path):
    tied = dict.fromkeys(range(70, 90), -3.0)
    stand_ins.misbehave(drafted_start=99, scores=tied | {99: -3.0})
    draft = bench("--baselines", "false")["methods"]["draft"]
    assert (draft["identical_to_target"], draft["identical_or_near_tie"]) == (0, 1)
    shutil.rmtree(tmp_path / "bench")
    stand_ins.misbehave(drafted_start=99, scores=tied | {99: -5.0})
    with pytest.raises(StepError, match="100% of 10 answers leave the target's own"):
        bench("--baselines", "false")


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.asked[self.path.split("/")[-2]] = body
        home = f"http://127.0.0.1:{self.server.server_port}/team/draft"
        said = {"url": home, "commitUrl": f"{home}/commit/1", "commitOid": "1"}
        if "preupload" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            said = {"files": [file | plain for file in json.loads(body)["files"]]}
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(said).encode())


@pytest.fixture
def hub(monkeypatch):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Hub)) as server:
        server.asked, server.status = {}, 200
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "of-this-test")
        yield server


def uploaded(hub):
    lines = (json.loads(line)["value"] for line in hub.asked["commit"].splitlines()[1:])
    return {line["path"]: base64.b64decode(line["content"]).decode() for line in lines}


def test_the_card_has_the_figures_and_only_a_named_upload_of_a_passing_draft_happens(
    bench, hub, tmp_path
):
    (tmp_path / "draft/speculators").mkdir()
    verifier = {"speculators_config": {"verifier": {"name_or_path": "/lustre/team/target"}}}
    (tmp_path / "draft/speculators/config.json").write_text(json.dumps(verifier))
    (tmp_path / "draft/trained_prompts.txt").write_text("00000000000000ab\n")
    (tmp_path / "draft/training_args.bin").write_text("/lustre/team/run")
    draft = bench()["methods"]["draft"]
    card = (tmp_path / "bench/README.md").read_text()
    assert f"| draft | {draft['acceptance_length']:.2f} (" in card
    assert r"| a\|b \<script\>\*c\* | 5 |" in card
    assert "eagle3" in yaml.safe_load(card.split("---\n")[1])["tags"]
    assert str(tmp_path.parent) not in card
    assert not (tmp_path / "draft/README.md").exists()
    with pytest.raises(StepError, match="wholly below"):
        bench("--upload-to", "team/draft", "--min-acceptance-length", 4.5)
    assert not hub.asked

    hub.status = 403
    with pytest.raises(StepError, match="cannot upload to team/draft"):
        bench("--upload-to", "team/draft")
    hub.status = 200
    bench("--upload-to", "team/draft")
    created = json.loads(hub.asked["repos"])
    assert created.get("private") or created["visibility"] == "private"
    sent = uploaded(hub)
    assert not re.search(r"lustre|prompts\.jsonl|math", str(sent))
    assert sent.keys() == {
        "README.md",
        "config.json",
        "model.safetensors",
        "speculators/config.json",
    }
    assert '"name_or_path": "target"' in sent["speculators/config.json"]
    assert '"model": "team/draft"' in sent["README.md"]
    bench("--upload-to", "team/draft", "--upload-provenance")
    assert "trained_prompts.txt" in uploaded(hub)
    assert "prompts.jsonl" in uploaded(hub)["README.md"]
