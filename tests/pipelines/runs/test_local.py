"""Runs of shell tasks on the local executor."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import states, wait_for
from tests.support.processes import processes_of

GATED = """\
pipeline:
  task_0: {inline: echo first >> /scratchspace/trace}
  task_1:
    inline: |
      touch /scratchspace/waiting
      timeout 100 bash -c 'trap "" TERM; until test -e "$0"; do sleep 0.05; done' /scratchspace/gate
  task_2: {inline: echo last >> /scratchspace/trace}
"""


def start_gated(launcher, **settings):
    process = launcher.start("--yaml", launcher.recipe(GATED), "--executor", "local", **settings)
    run = launcher.run_folder()
    wait_for((run / "scratch/waiting").exists, "the second task")
    return process, run


def test_ctrl_c_stops_every_process_and_leaves_a_run_that_resumes(launcher):
    process, run = start_gated(launcher)
    process.send_signal(signal.SIGINT)
    assert "resume" in process.communicate()[0]
    assert process.returncode == 130
    wait_for(lambda: not processes_of(run), "the processes to end", seconds=5)
    assert states(launcher.json("status", expect=1)) == ["succeeded", "cancelled", "cancelled"]
    (run / "scratch/gate").touch()
    assert launcher.json("resume")["state"] == "succeeded"
    assert (run / "scratch/trace").read_text() == "first\nlast\n"


def test_the_chain_outlives_its_launcher_and_is_never_started_twice(launcher):
    process, run = start_gated(launcher)
    assert "another launcher" in launcher.text("resume", expect=2)
    process.kill()
    process.communicate()
    assert states(launcher.json("status")) == ["succeeded", "running", "pending"]
    assert "still alive" in launcher.text("resume", "pipeline.note=x", expect=2)
    (run / "scratch/gate").touch()
    assert [task["attempts"] for task in launcher.json("resume")["tasks"]] == [1, 1, 1]
    assert (run / "scratch/trace").read_text() == "first\nlast\n"


def test_a_terminal_gets_a_live_table_and_a_pipe_gets_plain_lines(launcher):
    recipe = launcher.recipe("pipeline: {task_0: {inline: sleep 1}}")
    launcher.environment["TERM"] = "xterm"
    reader, terminal = pty.openpty()
    assert launcher.start("--yaml", recipe, "--executor", "local", stdout=terminal).wait() == 0
    assert b"\x1b[" in os.read(reader, 2**16)
    text = launcher.text("--yaml", recipe, "--executor", "local")
    assert "\x1b" not in text
    assert text.index("running") < text.index("succeeded")


ARRAY = """\
pipeline:
  task_0:
    inline: |
      echo "$DRAFTLINE_INDEX is $DRAFTLINE_ELEMENT of $DRAFTLINE_ELEMENTS" |
        tee -a /scratchspace/trace
      test "$DRAFTLINE_INDEX" != "$BAD"
    environment: {BAD: 3}
    slurm_config: {array: "1-5:2"}
  task_1: {inline: "false", skip: true}
  task_2: {inline: echo done}
"""


def test_a_failed_element_stops_the_chain_and_resume_runs_only_that(launcher):
    said = launcher.local(launcher.recipe(ARRAY), expect=1)
    assert states(said) == ["failed", "skipped", "cancelled"]
    assert "3 is 1 of 3" in launcher.text("status", expect=1)
    said = launcher.json("resume", "pipeline.task_0.environment.BAD=none")
    assert states(said) == ["succeeded", "skipped", "succeeded"]
    trace = Path(said["run"], "scratch/trace").read_text().splitlines()
    assert trace == ["1 is 0 of 3", "3 is 1 of 3", "5 is 2 of 3", "3 is 1 of 3"]
    assert launcher.json("logs", "task_2")["text"] == "done\n"
    assert launcher.text("logs", said["run"], "0", "--all").count("3 is 1") == 2
    assert "did you mean task_2" in launcher.text("logs", "task2", expect=2)


def test_what_follows_a_changed_script_is_redone_even_if_it_was_skipped_meanwhile(launcher):
    recipe = launcher.recipe("""\
pipeline:
  task_0: {inline: echo $V > /scratchspace/x, environment: {V: one}}
  task_1: {inline: cp /scratchspace/x /scratchspace/y}
  task_2: {inline: "false"}
""")
    copy = Path(launcher.local(recipe, expect=1)["run"], "scratch/y")
    assert launcher.json("resume", "pipeline.task_2.skip=true")["state"] == "succeeded"
    launcher.json(
        "resume", "--yes", "pipeline.task_0.environment.V=two", "pipeline.task_1.skip=true"
    )
    assert copy.read_text() == "one\n"
    said = launcher.json("resume", "pipeline.task_1.skip=false")
    assert (copy.read_text(), said["tasks"][0]["attempts"]) == ("two\n", 2)


def test_allow_to_fail_starts_the_next_task_anyway(launcher):
    said = launcher.local(launcher.recipe(ARRAY), "pipeline.allow_to_fail=true", expect=1)
    assert states(said) == ["failed", "skipped", "succeeded"]


def test_a_run_keeps_its_own_scripts_until_told_to_update_them(launcher):
    (launcher.folder / "mine.py").write_text(
        "from beside import STATUS\nraise SystemExit(STATUS)\n"
    )
    (launcher.folder / "beside.py").write_text("STATUS = 3\n")
    said = launcher.local(launcher.recipe("pipeline: {task_0: {script: mine.py}}"), expect=1)
    assert said["tasks"][0]["reason"] == "exit status 3"
    (launcher.folder / "beside.py").write_text("STATUS = 0  # mended\n")
    launcher.json("resume", expect=1)
    assert subprocess.run([Path(said["run"], "jobs/task_0.sh")], check=False).returncode == 3
    assert launcher.json("resume", "--update-code")["state"] == "succeeded"


def test_the_latest_run_is_found_in_another_job_dir_and_a_newer_format_is_refused(launcher):
    assert "no run" in launcher.text("status", expect=2)
    recipe = launcher.recipe("pipeline: {task_0: {inline: 'true'}}")
    run = launcher.local(recipe, f"job_dir={launcher.folder / 'elsewhere'}")["run"]
    assert launcher.json("status")["run"] == run
    record = Path(run, "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99}))
    assert "version 99" in launcher.json("resume", expect=2)["error"]


@pytest.mark.parametrize("words", [["stats"], [], ["status", "a", "b"], ["--yaml", "none.yaml"]])
def test_a_wrong_command_exits_2_and_writes_nothing(launcher, words):
    assert "error" in launcher.text(*words, expect=2)
    assert not list(launcher.folder.iterdir())


@pytest.mark.network
def test_reqs_are_installed_for_that_task_alone(launcher):
    recipe = launcher.recipe("""\
pipeline:
  task_0: {inline: python -c "import cowsay", reqs: cowsay==6.1}
  task_1: {inline: python -c "import cowsay"}
""")
    assert states(launcher.local(recipe, expect=1)) == ["succeeded", "failed"]
