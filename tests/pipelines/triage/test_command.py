"""`triage` on logs and on local runs, and the retries of the local executor."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support.logs import buried

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB."
PORT = "OSError: [Errno 98] Address already in use"
TOKEN = "hf_" + "s3cret" * 6


def shell_recipe(launcher, *commands, **slurm_config):
    tasks = {f"task_{n}": {"inline": command} for n, command in enumerate(commands)}
    return launcher.recipe(json.dumps({"pipeline": tasks | {"slurm_config": slurm_config}}))


def test_any_log_gets_its_cause_with_file_and_line_and_without_its_secrets(launcher):
    (launcher.folder / "server.log").write_text(buried(f"{OOM} HF_TOKEN={TOKEN}"))
    said = launcher.json("triage", "server.log")
    assert (said["cause"], said["task"], said["retry"]) == ("cuda-oom", None, False)
    assert said["evidence"] == [{"file": "server.log", "line": 1001, "text": f"{OOM} HF_TOKEN=***"}]
    assert "-:1\n" in launcher.text("triage", "-", answer=PORT)
    assert "shows no failure" in launcher.text("triage", "-", answer="all is well")


def test_what_cannot_be_read_is_refused_by_name(launcher):
    (launcher.folder / "cut.gz").write_bytes(b"\x1f\x8b\x08\x00")
    assert "cannot read cut.gz" in launcher.text("triage", "cut.gz", expect=2)
    assert "gone.log does not exist" in launcher.text("triage", "gone.log", expect=2)
    assert "takes a run" in launcher.text("triage", "cut.gz", "--record", expect=2)


def test_a_failed_run_explains_itself_and_groups_its_elements(launcher):
    fail = f"""case $DRAFTLINE_INDEX in
        0) exit 0 ;; 3) echo 'KeyError: 7' ;; *) echo '[rank6]: {OOM} <b>' ;; esac; exit 1"""
    recipe = shell_recipe(launcher, "true", fail, "true", array="0-4")
    shown = launcher.text("--yaml", recipe, "--executor", "local", expect=1)
    said = launcher.json("triage")
    assert (said["task"], said["element"], said["rank"]) == ("task_1", 1, 6)
    assert said["groups"] == [
        {"cause": "cuda-oom", "elements": "1-2,4"},
        {"cause": "unknown", "elements": "3"},
    ]
    assert said["consequences"] == ["task_2"]
    assert shown.endswith(launcher.text("triage").split("\n", 1)[1])
    report = Path(said["run"], "report.html").read_text()
    assert "cause[cuda-oom]" in report
    assert "GiB. &lt;b&gt;" in report


def test_an_element_that_says_nothing_is_unknown_and_a_good_run_has_no_cause(launcher):
    launcher.local(shell_recipe(launcher, "echo last words; test -e gate || exit 3"), expect=1)
    said = launcher.json("triage")
    assert said["cause"] == "unknown"
    shown = [(evidence["line"], evidence["text"]) for evidence in said["evidence"]]
    assert shown == [(None, "element 0 failed (exit status 3)"), (1, "last words")]
    (launcher.folder / "gate").touch()
    launcher.text(*shlex.split(said["command"])[-2:])
    said = launcher.json("triage")
    assert (said["cause"], said["task"], said["evidence"]) == ("unknown", None, [])


@pytest.mark.parametrize(
    ("failure", "settings", "starts"),
    [
        (f"echo '{PORT}'; exit 1", {"max_retries": 1}, 2),
        ("exit 75", {"max_retries": 1}, 2),
        (f"echo '{PORT}'; exit 1", {"requeue": False}, 1),
        (f"echo '{OOM}'; exit 1", {}, 1),
        ("python -c 'open(\"absent\")'", {}, 1),
    ],
)
def test_only_a_transient_failure_is_retried_and_not_for_ever(launcher, failure, settings, starts):
    launcher.local(shell_recipe(launcher, f"echo >> starts; {failure}", **settings), expect=1)
    assert (launcher.folder / "starts").read_text() == "\n" * starts
