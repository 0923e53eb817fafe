"""Failures provoked on real Slurm, diagnosed, and mended by the command that is printed."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import slurm
from tests.support.commands import states, wait_for
from tests.support.tiny import tiny_recipe

pytestmark = pytest.mark.slurm

PORT = "OSError: [Errno 98] Address already in use"
WAIT = "touch /scratchspace/up.${SLURM_RESTART_COUNT:-0}; test -e /scratchspace/gate || sleep 1000"


def launch(cluster, command, *words, **slurm_config):
    tasks = {"task_0": {"inline": command, "slurm_config": slurm_config}, "task_1": {"inline": ":"}}
    recipe = cluster.recipe(json.dumps({"pipeline": tasks}))
    said = cluster.json("--yaml", recipe, "--yes", "detach=true", *words)
    return Path(said["run"], "scratch"), said["tasks"][0]["job_id"]


def diagnosis(cluster):
    cluster.text("status", "--watch", expect=1)
    return cluster.json("triage")


def run_printed_command(cluster, said):
    words = shlex.split(said["command"])
    return cluster.json(*words[words.index("resume") :], "--yes")


def test_a_time_limit_is_mended_by_more_time(cluster):
    stop = 'until test -e "$DRAFTLINE_STOP_FILE"; do sleep 0.1; done; exit 75'
    long_enough = "test $(squeue -h -j $SLURM_JOB_ID -o %l) != 5:00"
    command = f"if ! {long_enough}; then touch /scratchspace/up; {stop}; fi"
    scratch, job = launch(cluster, command, time="00:05:00")
    wait_for((scratch / "up").exists, "the task")
    slurm("scancel", "--batch", "--signal=USR2", job)
    said = diagnosis(cluster)
    assert (said["cause"], said["retry"], said["consequences"]) == ("time-limit", False, ["task_1"])
    assert run_printed_command(cluster, said)["state"] == "succeeded"


def test_a_memory_kill_is_not_retried_and_is_mended_by_the_whole_node(cluster):
    hog = f"{sys.executable} -c 'import time; held = b\"x\" * 2**28; time.sleep(5)'"
    scratch, _ = launch(cluster, f"echo >> /scratchspace/starts; {hog}", mem="100M")
    said = diagnosis(cluster)
    assert (said["cause"], said["sure"]) == ("host-oom", True)
    assert said["overrides"] == ["pipeline.task_0.slurm_config.mem=0"]
    assert (scratch / "starts").read_text() == "\n"
    assert run_printed_command(cluster, said)["state"] == "succeeded"


def test_a_cancel_is_told_from_the_tasks_that_it_takes_along(cluster):
    scratch, job = launch(cluster, WAIT)
    wait_for((scratch / "up.0").exists, "the task")
    slurm("scancel", job)
    said = diagnosis(cluster)
    assert (said["cause"], said["task"], said["overrides"]) == ("cancelled", "task_0", [])
    (scratch / "gate").touch()
    assert run_printed_command(cluster, said)["state"] == "succeeded"


def query(cluster, model, *words):
    """Launch the first of the four tasks, and wait for it to fail."""
    skipped = [f"pipeline.task_{n}.skip=true" for n in (1, 2, 3)]
    recipe = tiny_recipe(cluster.folder, model)
    return cluster.json("--yaml", recipe, "--yes", *skipped, *words, expect=1)


def test_a_misspelt_model_is_mended_by_the_one_beside_it(cluster, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "models/owl-7b-chat")
    query(cluster, tmp_path / "models/olw-7b-chat", "--force")
    said = cluster.json("triage")
    assert said["cause"] == "model-not-found"
    assert "succeeded" in states(run_printed_command(cluster, said))


def test_a_full_disk_is_named_even_if_it_takes_no_log(cluster):
    disk = Path(os.environ["SLURM_CONF"]).parents[1] / "small-disk"
    fill = "test -e /scratchspace/gate || cat /dev/zero > /scratchspace/large"
    scratch, _ = launch(cluster, fill, f"job_dir={disk}")
    try:
        said = diagnosis(cluster)
    finally:
        (scratch / "large").rename(scratch / "gate").write_text("")
    assert (said["cause"], said["retry"], said["command"]) == ("disk-full", False, None)
    assert cluster.json("resume", scratch.parent, "--yes")["state"] == "succeeded"


def test_a_folder_that_only_the_login_node_has_is_named(cluster, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], check=True)
    try:
        launch(cluster, ":", f"job_dir={disk}")
        assert diagnosis(cluster)["cause"] == "run-folder-unreachable"
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_dead_server_is_named_and_resumed(cluster, stand_ins, tiny_model):
    stand_ins.misbehave(dies_after=20)
    cluster.environment |= {k: os.environ[k] for k in ("PATH", "PYTHONPATH", "STAND_IN_NOTES")}
    cluster.environment["STAND_IN_FAULTS"] = os.environ["STAND_IN_FAULTS"]
    query(cluster, tiny_model, "pipeline.global_vars.engine=vllm")
    said = cluster.json("triage")
    assert (said["cause"], said["task"]) == ("server-died", "task_0")
    cluster.environment["STAND_IN_FAULTS"] = "{}"
    assert "succeeded" in states(run_printed_command(cluster, said))


def test_transient_failures_are_retried_with_no_launcher_and_the_first_to_fail_is_named(cluster):
    # Element 0 never gets its port, 1 gets it at its second start, and 2 fails for good at once.
    command = f"""echo $DRAFTLINE_INDEX >> /scratchspace/starts
        case $DRAFTLINE_INDEX.${{SLURM_RESTART_COUNT:-0}} in
        1.1) exit 0 ;; 2.*) echo 'CUDA out of memory. Tried' ;; *) echo '{PORT}' ;; esac; exit 1"""
    scratch, job = launch(cluster, command, array="0-2", max_retries=1)
    wait_for(lambda: not slurm("squeue", "-h", "-j", job), "the array to end", pause=0.5)
    assert sorted((scratch / "starts").read_text().split()) == list("00112")
    assert diagnosis(cluster)["groups"] == [
        {"cause": "cuda-oom", "elements": "2"},
        {"cause": "port-in-use", "elements": "0"},
    ]


def test_slurms_own_requeues_are_bounded_too(cluster):
    scratch, job = launch(cluster, WAIT, max_requeues=0)
    wait_for((scratch / "up.0").exists, "the task")
    slurm("scontrol", "requeue", job)
    assert diagnosis(cluster)["cause"] == "job-requeued"
    assert not (scratch / "up.1").exists()
