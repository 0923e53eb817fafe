"""Real Slurm, behind commands that time out, hang or belong to another cluster."""

import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from tests.support.cluster import shadow, slurm
from tests.support.commands import states, wait_for

SLEEPERS = """\
pipeline:
  allow_to_fail: true
  task_0: {inline: echo >> starts; sleep 90}
  task_1: {inline: sleep 90}
  task_2: {inline: sleep 90}
"""
QUICK = "pipeline: {task_0: {inline: echo >> starts}, task_1: {inline: 'true'}}"
TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
REAL_TEST = '[[ "$*" == *--test-only* ]] && exec $real "$@"'


def live_jobs(cluster):
    listed = slurm("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%Z")
    return [line for line in listed.splitlines() if f"{cluster.folder}/" in line]


@pytest.mark.parametrize(
    "answer",
    ["echo 'Slurmctld(primary) at ctl is DOWN'; exit 1", "echo 'Munge failed' >&2; exit 1"],
)
def test_no_work_starts_here_because_the_controller_is_down(launcher, answer):
    shadow(launcher, "scontrol", answer)
    assert "--executor local" in launcher.text("--yaml", launcher.recipe(QUICK), "-y", expect=1)
    assert not (launcher.folder / "runs").exists()


@pytest.mark.slurm
def test_a_job_whose_sbatch_timed_out_is_found_and_runs_once(cluster):
    shadow(cluster, "sbatch", f'{REAL_TEST}\n$real "$@" >/dev/null; {TIMED_OUT}')
    said = cluster.json("--yaml", cluster.recipe(QUICK), "--yes")
    assert states(said) == ["succeeded"] * 2
    assert (cluster.folder / "starts").read_text() == "\n"


@pytest.mark.slurm
def test_a_job_that_slurm_takes_after_the_launcher_gave_up_ends_itself(cluster):
    shadow(cluster, "sbatch", f"{REAL_TEST}\ncat > {cluster.folder}/late; {TIMED_OUT}")
    assert "cannot reach Slurm" in cluster.text("--yaml", cluster.recipe(QUICK), "-y", expect=1)
    slurm("sbatch", cluster.folder / "late")
    wait_for(lambda: list(cluster.folder.glob("runs/*/*/state/*.exit")), "the late job")
    wait_for(lambda: not live_jobs(cluster), "its end", pause=0.5)
    assert not (cluster.folder / "starts").exists()
    assert cluster.json("status", "--watch", expect=1)["state"] == "cancelled"


@pytest.mark.slurm
@pytest.mark.parametrize("ending", ["cancel", signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_submission_that_is_broken_off_leaves_no_job_and_no_lock(cluster, ending):
    gate = cluster.folder / "gate"
    # Slurm has the second job, and its sbatch does not say so until the gate opens.
    waits = f'[[ "$*" == *after* ]] && touch {gate} && while [[ -e {gate} ]]; do sleep 0.1; done'
    shadow(cluster, "sbatch", f'{REAL_TEST}\n$real "$@"; {waits}; exit 0')
    # Under nohup, the launcher would inherit that SIGHUP is ignored.
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    launching = cluster.start("--yaml", cluster.recipe(SLEEPERS), "--yes", preexec_fn=heed)
    wait_for(gate.exists, "the second job")
    assert cluster.json("status")["state"] == "submitting"
    if ending == "cancel":
        cancelling = cluster.start("cancel")
        wait_for(lambda: list(cluster.folder.glob("runs/*/*/state/withdrawn.*")), "the cancel")
        gate.unlink()
        cancelling.communicate()
    else:
        launching.send_signal(ending)
    launching.wait()
    gate.unlink(missing_ok=True)
    launching.communicate()
    if ending == signal.SIGKILL:
        assert len(live_jobs(cluster)) == 2
        cluster.text("cancel")
    assert live_jobs(cluster) == []
    assert cluster.json("status", "--watch", expect=1)["state"] == "cancelled"
    assert "nothing to free" in cluster.text("clean", "--yes")


@pytest.mark.slurm
def test_a_requeue_that_fails_is_tried_again(cluster):
    down = "echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1"
    once = f"[[ $1 == requeue ]] && mkdir {cluster.folder}/failed 2>/dev/null && {{ {down}; }}"
    shadow(cluster, "scontrol", f'{once}\nexec $real "$@"')
    recipe = cluster.recipe(
        "pipeline: {task_0: {inline: '[ -e once ] || { touch once; exit 75; }'}}"
    )
    assert cluster.json("--yaml", recipe, "--yes")["state"] == "succeeded"
    assert "the requeue failed" in cluster.text("logs")


@pytest.mark.slurm
def test_from_another_cluster_a_live_run_is_elsewhere_and_an_ended_one_can_be_resumed(cluster):
    cluster.json("--yaml", cluster.recipe(SLEEPERS), "--yes", "detach=true")
    home = cluster.environment["PATH"]
    shadow(cluster, "scontrol", '$real "$@" | sed "/^ClusterName/s/local/other/"')
    away = cluster.environment["PATH"]
    assert cluster.json("status")["state"] == cluster.json("runs")["state"] == "elsewhere"
    for command in ("resume", "cancel", "clean"):
        assert "on the cluster local" in cluster.text(command, "--yes", expect=2)
    assert len(live_jobs(cluster)) == 3
    cluster.environment["PATH"] = home
    cluster.text("cancel")
    cluster.text("status", "--watch", expect=1)
    cluster.environment["PATH"] = away
    assert cluster.json("resume", "--yes", "detach=true")["tasks"][0]["attempts"] == 2


@pytest.mark.slurm
def test_any_number_of_runs_take_one_question_to_the_queue(cluster):
    run = Path(cluster.json("--yaml", cluster.recipe(QUICK), "--yes")["run"])
    for number in range(20):
        shutil.copytree(run, run.with_name(f"copy-{number}"), ignore=shutil.ignore_patterns("code"))
    for command in ("squeue", "sacct"):
        shadow(cluster, command, f'echo {command} >> {cluster.folder}/calls; exec $real "$@"')
    assert cluster.text("runs").count("succeeded") == 21
    assert (cluster.folder / "calls").read_text() == "squeue\n"
