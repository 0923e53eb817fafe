"""Runs that several people share, and what happens with no launcher alive."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pipelines.findings import CommandError
from pipelines.runs.run import open_run
from pipelines.runs.submitting import submitting
from tests.support.cluster import slurm
from tests.support.commands import ROOT, wait_for

NEEDS_A_FIX = """\
pipeline:
  environment: {MY_TOKEN: <<env.MY_TOKEN>>}
  task_0:
    inline: mkdir -p /scratchspace/made; echo "$(id -un) $MY_TOKEN" >> /scratchspace/made/by; test -e /scratchspace/fixed
"""  # noqa: E501
OUT_OF_MEMORY = (
    "pipeline: {task_0: {inline: 'echo CUDA out of memory.; exit 1'}, task_1: {inline: id}}"
)
NOTE_THE_END = (
    'on_end=cat > verdict.json; echo "$DRAFTLINE_STATE $DRAFTLINE_CAUSE" > "$DRAFTLINE_RUN/ended"'
)


def failed_run(cluster, *words):
    cluster.environment["MY_TOKEN"] = "first-secret"
    return Path(
        cluster.json("--yaml", cluster.recipe(NEEDS_A_FIX), "--yes", *words, expect=1)["run"]
    )


@pytest.mark.slurm
def test_two_launchers_that_resume_at_once_submit_once(cluster):
    run = failed_run(cluster)
    (run / "scratch/fixed").touch()
    both = [cluster.start("resume", run, "--yes") for _ in range(2)]
    assert 0 in [process.communicate() and process.returncode for process in both]
    assert len((run / "scratch/made/by").read_text().splitlines()) == 2


def test_launchers_on_machines_that_share_no_locks_cannot_both_submit(launcher):
    home = failed_run(launcher, "--executor", "local")
    one, other = open_run(home), open_run(home)
    with submitting(one):
        with pytest.raises(CommandError, match="is submitting"), submitting(other):
            pass
        one.record.attempt += 1
        one.save()
    with pytest.raises(CommandError, match="has just changed"), submitting(other):
        pass


@pytest.fixture
def open_folder():
    """pytest's own are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.mark.slurm
def test_a_second_user_resumes_with_their_own_account_and_secret(cluster, open_folder):
    site = {"job_dir": f"{open_folder}/runs", "account": "research", "group": "nogroup"}
    closed, run = (
        failed_run(cluster, "--cluster", cluster.recipe(json.dumps(site | more), "site.yaml"))
        for more in ({}, {"group_writable": True})
    )
    for name in ("common", "pipelines", "slurm_factory"):
        shutil.copytree(ROOT / name, open_folder / name)
    (run / "scratch/fixed").touch()
    # The system's Python with our packages, since our own may lie in a closed home.
    packages = next(path for path in sys.path if path.endswith("site-packages"))
    variables = {"PYTHONPATH": packages, "MY_TOKEN": "second-secret", "PATH": "/usr/bin:/bin"}
    variables |= {"SLURM_CONF": os.environ["SLURM_CONF"], "HOME": "/nonexistent"}

    def resume(folder):
        command = ["/usr/bin/python3", shutil.copy(ROOT / "launch.py", open_folder), "resume"]
        as_nobody = {"user": "nobody", "group": "nogroup", "extra_groups": [], "env": variables}
        words = [*command, folder, "--yes", "--json"]
        return json.loads(
            subprocess.run(words, cwd="/", stdout=subprocess.PIPE, **as_nobody).stdout
        )

    assert "group_writable" in resume(closed)["error"]
    said = resume(run)
    assert said["state"] == "succeeded"
    assert (run / "scratch/made/by").read_text() == "root first-secret\nnobody second-secret\n"
    assert "Account=other" in slurm("scontrol", "show", "job", said["tasks"][0]["job_id"])
    listed = cluster.text("runs", open_folder / "runs").splitlines()
    assert listed[2].split()[1:3] == ["root", "succeeded"]


@pytest.mark.parametrize("executor", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_the_end_is_announced_with_its_cause_and_no_launcher_alive(request, launcher, executor):
    cluster = request.getfixturevalue("cluster") if executor == "slurm" else launcher
    address = f"{cluster.folder.name}@example.com"
    words = [
        "--executor",
        executor,
        "--yes",
        "detach=true",
        f"pipeline.slurm_config.mail_user={address}",
    ]
    run = Path(cluster.json("--yaml", cluster.recipe(OUT_OF_MEMORY), *words, NOTE_THE_END)["run"])
    said = wait_for(lambda: (run / "ended").exists() and (run / "ended").read_text(), "on_end")
    assert (said, (run / "report.html").exists()) == ("failed cuda-oom\n", True)
    verdict = json.loads((cluster.folder / "verdict.json").read_text())
    assert (verdict["task"], verdict["fix"]) == ("task_0", cluster.json("triage")["fix"])
    if executor == "slurm":
        mail = Path(os.environ["SLURM_CONF"]).parents[1] / "log/mail.log"
        wait_for(lambda: mail.exists() and address in mail.read_text(), "Slurm's mail")


def test_on_end_takes_no_variable_as_code(launcher):
    words = ["--yaml", launcher.recipe(OUT_OF_MEMORY), "--dryrun", "on_end=echo <<env.HOME>>"]
    assert "on_end takes no" in launcher.text(*words, expect=2)
