"""Input of an absurd size gets an answer, and takes work in proportion to it."""

import json
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from common import errors
from common.failures import verdict
from pipelines.runs.history import MOST_POINTS, thinned_history
from pipelines.runs.run import open_run
from pipelines.triage import evidence
from slurm_factory.sites import LocalSite
from tests.support.commands import ROOT
from tests.support.recipes import EAGLE3, dry_run, only_error


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"task_2": {"args": {".".join("a" * 501): 1}}}, "32 deep"),
        ({"task_0": {"args": ["--seed " + "x" * 900_000]}}, "131,071 bytes"),
        ({"task_0": {"args": {"seed": "é" * 70_000}}}, "131,071 bytes"),
        ({"task_4": {"inline": "x " * 450_000}}, "131,071 bytes"),
        ({"engine_args": {f"flag-{n}": n for n in range(3000)}}, "300 options"),
    ],
)
def test_a_key_or_an_argument_past_its_limit_is_refused_at_its_line(tmp_path, more, words):
    [(key, value)] = more.items()
    finding = only_error(dry_run(tmp_path, f"{EAGLE3}  {key}: {json.dumps(value)}\n"))
    assert (finding["code"], finding["line"]) == ("too-large", 7)
    assert words in finding["message"]


def test_only_the_first_of_thousands_of_misspelt_variables_get_a_suggestion(tmp_path, monkeypatch):
    calls, real = [], errors.get_close_matches
    monkeypatch.setattr(
        errors, "get_close_matches", lambda *a, **k: calls.append(1) or real(*a, **k)
    )
    text = EAGLE3 + "".join(f"    value_{n}: 1\n" for n in range(500)) + "  environment:\n"
    text += "".join(f"    V{n}: <<global_vars.valeu_{n}>>\n" for n in range(500))
    findings = dry_run(tmp_path, text)["findings"]
    assert "did you mean value_0?" in findings[0]["fix"]
    assert len(calls) < 20


@pytest.mark.parametrize("closing", [">&-", "| true", ">/dev/full"])
def test_a_closed_output_gives_no_traceback(closing):
    command = f"{sys.executable} launch.py --yaml examples/Qwen/Qwen3-8B.yaml --dryrun -v {closing}"
    said = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True).stderr
    assert "Traceback" not in said
    assert "Exception" not in said


def prose(lines):
    draw, words = (
        random.Random(0),
        ["you", "must", "not", "fail", "to", "see", "why", "no", "error", "is", "missing", "here"],
    )
    return "".join(f"{' '.join(draw.choices(words, k=30))}\n" for _ in range(lines)).encode()


@pytest.mark.parametrize(
    ("before", "failure", "after", "cause"),
    [
        (20_000, b"torch.OutOfMemoryError: CUDA out of memory.\n", 20_000, "cuda-oom"),
        (40_000, b"cp: No space left on device\n", 0, "disk-full"),
    ],
)
def test_few_lines_of_a_log_of_prose_get_a_close_look(monkeypatch, before, failure, after, cause):
    looks, real = [], verdict.clue_in
    monkeypatch.setattr(verdict, "clue_in", lambda *each: looks.append(1) or real(*each))
    assert verdict.read_log([prose(before), failure, prose(after)]).cause == cause
    assert len(looks) < 2500


def test_the_verdict_on_a_large_log_is_kept_until_the_log_grows(launcher, monkeypatch):
    recipe = "pipeline: {task_0: {inline: seq 99999; echo CUDA out of memory.; exit 1}}"
    run = open_run(launcher.local(launcher.recipe(recipe), expect=1)["run"])
    log = "logs/task_0.1.0.log"
    read, whole = [], verdict.read_log([(run.home / log).read_bytes()])
    monkeypatch.setattr(evidence, "_ranges", lambda *each: read.append(each) or [])
    assert (evidence.verdicts(run, [log])[log], read) == (whole, [])
    with (run.home / log).open("a") as stream:
        stream.write("more\n")
    evidence.verdicts(run, [log])
    assert len(read) == 1


def test_a_chart_keeps_a_bounded_even_sample_of_the_steps_with_the_last(tmp_path):
    lines = [{"step": step, "loss": 1 / step} for step in range(1, 50_001)]
    lines.insert(777, {"step": 777, "held_out_loss": 1})
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    history = thinned_history(SimpleNamespace(site=LocalSite()), str(tmp_path))
    steps = [line["step"] for line in history if "loss" in line]
    assert steps == [*range(1, 50_000, 64), 50_000]
    assert len(steps) <= MOST_POINTS
    assert lines[777] in history
