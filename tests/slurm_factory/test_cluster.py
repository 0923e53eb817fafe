"""Shell tasks on real Slurm: submission, states, requeues and text."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.cluster import shadow, slurm
from tests.support.commands import states, wait_for

pytestmark = pytest.mark.slurm

TWO = """\
pipeline:
  task_0: {inline: "touch /scratchspace/up; until test -e /scratchspace/gate; do sleep 0.1; done"}
  task_1: {inline: echo second}
"""
TEXT = "a  'b' \"c\" $(touch pwned) `id` \\ *\nnext line"
TOKEN = "hf_" + "s3cret" * 6


def launch(cluster, text, *words, expect=0):
    return cluster.json("--yaml", cluster.recipe(text), "--yes", *words, expect=expect)


def queued(name):
    return [
        line for line in slurm("squeue", "-h", "-o", "%j").splitlines() if line.startswith(name)
    ]


def test_it_asks_first_and_submits_the_text_of_the_dry_run(cluster):
    assert "executor: slurm" in cluster.text("--yaml", cluster.recipe(TWO), answer="n\n", expect=2)
    assert not (cluster.folder / "runs").exists()
    planned = cluster.json("--yaml", "recipe.yaml", "--dryrun")["tasks"][0]["sbatch"]
    cluster.text("--yaml", "recipe.yaml", "detach=true", answer="y\n")
    said = cluster.json("status")
    held = slurm("scontrol", "write", "batch_script", said["tasks"][0]["job_id"], "-")
    assert held == planned.replace("RUN_ID", Path(said["run"]).name)


def test_status_gives_reasons_resume_refuses_a_live_run_and_cancel_ends_the_chain(cluster):
    run = Path(launch(cluster, TWO, "detach=true", "pipeline.allow_to_fail=true")["run"])
    wait_for((run / "scratch/up").exists, "the first task")
    shadow(cluster, "squeue", f'echo >> {cluster.folder}/calls; exec "$real" "$@"')
    shadow(cluster, "sacct", f'echo >> {cluster.folder}/calls; exec "$real" "$@"')
    first, second = cluster.json("status")["tasks"]
    assert (cluster.folder / "calls").read_text() == "\n"
    assert first["state"] == "running"
    assert "3:50:00" < first["time_left"] <= "4:00:00"
    assert (second["state"], second["reason"]) == ("pending", "Dependency")
    assert "still alive" in cluster.text("resume", "--yes", expect=2)
    assert states(cluster.json("cancel")) == ["cancelled", "cancelled"]
    assert not list(run.glob("logs/task_1*"))
    path = cluster.environment["PATH"]
    for forgetful in ("squeue", "sacct"):
        shadow(cluster, forgetful, "true")
    assert states(cluster.json("status", expect=1)) == ["cancelled", "cancelled"]
    cluster.environment |= {
        "PATH": path.replace(f"{cluster.folder}/bin:", ""),
        "SBATCH_TIMELIMIT": "5",
    }
    (run / "scratch/gate").touch()
    said = cluster.json("resume", "--yes", "pipeline.task_0.slurm_config.time=7:00:00")
    assert said["state"] == "succeeded"
    assert "TimeLimit=07:00:00" in slurm("scontrol", "show", "job", said["tasks"][0]["job_id"])


def test_ctrl_c_leaves_cluster_jobs_alone(cluster):
    process = cluster.start("--yaml", cluster.recipe(TWO), "--yes")
    run = cluster.run_folder()
    wait_for((run / "scratch/up").exists, "the first task")
    wait_for(lambda: "pending" in process.stdout.readline(), "the launcher to follow")
    process.send_signal(signal.SIGINT)
    assert "the jobs go on" in process.communicate()[0]
    (run / "scratch/gate").touch()
    assert cluster.json("status", "--watch")["state"] == "succeeded"


def test_a_refused_task_keeps_all_others_from_being_submitted(cluster):
    wrong = "pipeline.task_1.slurm_config.partition=nowhere"
    said = launch(cluster, TWO, "job_name=refused", wrong, expect=2)
    assert "task_1" in said["error"]
    assert "partition" in said["error"]
    assert not queued("refused")
    assert not (cluster.folder / "runs").exists()


def test_a_submission_that_fails_midway_cancels_what_it_made(cluster):
    shadow(
        cluster,
        "sbatch",
        '[[ $1 != --dependency* ]] || { echo "job limit" >&2; exit 1; }\nexec "$real" "$@"',
    )
    assert "job limit" in launch(cluster, TWO, "job_name=midway", expect=2)["error"]
    wait_for(lambda: not queued("midway"), "the first job to go", seconds=30)
    assert states(cluster.json("status", expect=1)) == ["cancelled", "cancelled"]


def test_every_form_of_array_gives_each_element_its_own_place(cluster):
    forms = {"0-3": [0, 1, 2, 3], "1-2": [1, 2], "1,3,6": [1, 3, 6], "0-9:2%4": [0, 2, 4, 6, 8]}
    note = "echo $SLURM_ARRAY_TASK_ID $DRAFTLINE_ELEMENT $DRAFTLINE_ELEMENTS >> /scratchspace/"
    tasks = {
        f"task_{n}": {"inline": f"{note}{n}", "slurm_config": {"array": a}}
        for n, a in enumerate(forms)
    }
    scratch = Path(launch(cluster, json.dumps({"pipeline": tasks}))["run"], "scratch")
    for number, indices in enumerate(forms.values()):
        expected = [f"{index} {place} {len(indices)}" for place, index in enumerate(indices)]
        assert sorted((scratch / str(number)).read_text().splitlines()) == expected


def test_each_node_learns_its_rank_and_the_head_and_one_death_ends_all(cluster):
    recipe = """\
pipeline:
  task_0:
    inline: |
      head=$DRAFTLINE_HEAD:$DRAFTLINE_PORT
      echo $DRAFTLINE_NODE_RANK $DRAFTLINE_NODES $head >> /scratchspace/seen
      until test $(wc -l < /scratchspace/seen) = 4; do sleep 0.1; done
      test $DRAFTLINE_RANK != 3 && sleep 1000
    slurm_config: {nodes: 2, ntasks_per_node: 2}
"""
    lines = Path(launch(cluster, recipe, expect=1)["run"], "scratch/seen").read_text().splitlines()
    head = lines[0].split()[2]
    assert head.startswith("node1:")
    assert sorted(lines) == [f"0 2 {head}"] * 2 + [f"1 2 {head}"] * 2


def test_states_survive_purged_jobs_with_and_without_accounting(cluster):
    recipe = (
        "pipeline: {task_0: {inline: 'true'}, task_1: {inline: exit 3}, task_2: {inline: 'true'}}"
    )
    expected = ["succeeded", "failed", "cancelled"]
    assert states(launch(cluster, recipe, expect=1)) == expected
    shadow(cluster, "squeue", 'exec "$real" -j 9999999')
    assert states(cluster.json("status", expect=1)) == expected
    shadow(cluster, "sacct", 'echo "Slurm accounting storage is disabled" >&2; exit 1')
    said = cluster.json("status", expect=1)
    assert (states(said), said["tasks"][1]["reason"]) == (expected, "exit status 3")
    shadow(cluster, "squeue", 'echo "Unable to contact slurm controller" >&2; exit 1')
    assert "Unable to contact" in cluster.json("resume", "--yes", expect=1)["error"]


def test_at_the_warning_only_an_element_that_saved_work_requeues_and_not_for_ever(cluster):
    # At the warning, element 0 stops with work saved, 1 stops with none, 2 crashes,
    # 3 saves and ignores the warning, and 4 ends well.
    recipe = """\
pipeline:
  task_0:
    inline: |
      echo $DRAFTLINE_INDEX >> /scratchspace/starts
      test $DRAFTLINE_INDEX = 1 || touch "$DRAFTLINE_SAVED_FILE"
      touch /scratchspace/up.$DRAFTLINE_INDEX.${SLURM_RESTART_COUNT:-0}
      until test -e "$DRAFTLINE_STOP_FILE"; do sleep 0.1; done
      case $DRAFTLINE_INDEX in 2) exit 1 ;; 3) sleep 1000 ;; 4) exit 0 ;; *) exit 75 ;; esac
    slurm_config: {array: 0-4, max_requeues: 1, warning_seconds: 20}
"""
    said = launch(cluster, recipe, "detach=true")
    scratch, job = Path(said["run"], "scratch"), said["tasks"][0]["job_id"]
    for start, indices in enumerate([range(5), (0, 3)]):
        for index in indices:
            wait_for(
                (scratch / f"up.{index}.{start}").exists, f"start {start} of element {index}", 90
            )
            slurm("scancel", "--batch", "--signal=USR2", f"{job}_{index}")
    [task] = cluster.json("status", "--watch", expect=1)["tasks"]
    assert sorted((scratch / "starts").read_text().split()) == list("0012334")
    assert (task["elements"], task["reason"]) == (
        {"total": 5, "failed": 4, "succeeded": 1},
        "time limit",
    )
    assert "no work saved" in cluster.text("logs")


def text_recipe(cluster):
    (cluster.folder / "keep args.sh").write_text('printf %s "$1" > "$2/argument"\r\n')
    cluster.environment["HF_TOKEN"] = TOKEN
    inline = """printf %s <<global_vars.text>> > /scratchspace/inline
        printf %s "$TEXT" > /scratchspace/variable
        printf %s "$HF_TOKEN$KEY" | tr a-z A-Z > /scratchspace/token; echo spoken"""
    tasks = {
        "task_0": {"script": "keep args.sh", "args": ["<<global_vars.text>> /scratchspace"]},
        "task_1": {
            "inline": inline,
            "environment": {"TEXT": "<<global_vars.text>>", "KEY": "<<env.HF_TOKEN>>"},
        },
    }
    return json.dumps(
        {"job_name": 'it\'s $(a) "job" #1', "pipeline": {"global_vars": {"text": TEXT}} | tasks}
    )


def assert_text_arrived(run):
    for name in ("argument", "inline", "variable"):
        assert (run / "scratch" / name).read_text() == TEXT
    assert (run / "scratch/token").read_text() == TOKEN.upper() * 2
    files = [path for path in run.rglob("*") if path.is_file()]
    assert not [
        path for path in files if TOKEN.encode() in path.read_bytes() or path.name == "pwned"
    ]
    assert "spoken" in (run / "logs/task_1.1.0.log").read_text()


def test_text_stays_text_and_the_token_reaches_the_job_but_no_file(cluster):
    said = launch(cluster, text_recipe(cluster), f"job_dir={cluster.folder}/100%j 'sure' $(x)")
    assert_text_arrived(Path(said["run"]))
    assert not (cluster.folder / "pwned").exists()
    shown = slurm("scontrol", "show", "job", said["tasks"][0]["job_id"])
    assert 'JobName=it\'s $(a) "job" #1.task_0\n' in shown


@pytest.mark.parametrize(
    "override", ["job_name=a\n#SBATCH --hold", "job_dir=a\nb", "job_name=../up"]
)
def test_what_slurm_cannot_carry_is_refused(cluster, override):
    assert override.split("=")[0] in json.dumps(
        launch(cluster, TWO, override, expect=2)["findings"]
    )


def test_a_laptop_works_through_one_ssh_connection(cluster, login_node, tmp_path_factory):
    remote = tmp_path_factory.mktemp("remote") / "jobs here"
    profile = cluster.recipe(json.dumps(login_node[0] | {"job_dir": str(remote)}), "far.yaml")
    gate = "pipeline.task_2.inline=touch /scratchspace/up; test -e /scratchspace/gate || sleep 1000"
    said = launch(cluster, text_recipe(cluster), "--cluster", profile, gate, "detach=true")
    run = Path(said["folder"])
    assert run.is_relative_to(remote)
    assert Path(said["run"]).is_relative_to(cluster.folder)
    wait_for((run / "scratch/up").exists, "the last task")
    assert states(cluster.json("status")) == ["succeeded", "succeeded", "running"]
    assert "spoken" in cluster.text("logs", said["run"], "task_1")
    assert states(cluster.json("cancel"))[2] == "cancelled"
    (run / "scratch/gate").touch()
    assert cluster.json("resume", "--yes")["state"] == "succeeded"
    assert_text_arrived(run)
    assert Path(said["run"], "report.html").read_bytes() == (run / "report.html").read_bytes()
    assert login_node[1].read_text().count("Accepted publickey") == 1


def test_text_stays_text_inside_apptainer(cluster, image):
    profile = cluster.recipe(
        json.dumps(image | {"hf_local": str(cluster.folder / "mirror")}), "c.yaml"
    )
    (cluster.folder / "mirror/acme").mkdir(parents=True)
    inside = "pipeline.task_2.inline=test -e /inside-the-image && test -d /hf-local/acme"
    assert_text_arrived(
        Path(launch(cluster, text_recipe(cluster), "--cluster", profile, inside)["run"])
    )
