"""A tiny model through the four stages on real Slurm, with what a cluster does to jobs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.cluster import slurm
from tests.support.commands import conversations, states, wait_for
from tests.support.tiny import tiny_recipe

pytestmark = pytest.mark.slurm

ALL = ["succeeded"] * 4
NO_BENCH = "pipeline.task_3.skip=true"
NOT_HELD = "pipeline.task_0.slurm_config.sbatch_args=null"
ONLY_QUERY = [f"pipeline.task_{number}.skip=true" for number in (1, 2, 3)]


@pytest.fixture
def launch(cluster, tiny_model):
    def launch(*words, prompts=40, expect=0):
        said = cluster.json(
            "--yaml",
            tiny_recipe(cluster.folder, tiny_model, prompts),
            "--yes",
            *words,
            expect=expect,
        )
        return said, Path(said["folder"], "scratch")

    return launch


def assert_each_sample_once(scratch, prompts):
    stored = conversations(scratch / "data")
    assert [conversation["id"] for conversation in stored] == list(range(prompts))
    parts = sorted(scratch.glob("offline_hidden_states/part-*"))
    dumped = [key for part in parts for key in load_file(part)["keys"].tolist()]
    assert dumped == [conversation["key"] for conversation in stored]


def block(scratch, folder, part):
    """A part cannot be published while a folder stands where its receipt belongs."""
    path = scratch / folder / "receipts" / f"{part:05d}.json"
    path.mkdir(parents=True)
    return path


def held(launch, *words, **settings):
    """Submit with the first task held, so that the test can prepare the run's folder."""
    said, scratch = launch(
        "pipeline.task_0.slurm_config.sbatch_args.hold=true", "detach=true", *words, **settings
    )
    return scratch, lambda: slurm("scontrol", "release", said["tasks"][0]["job_id"])


def test_arrays_and_two_nodes_finish_without_a_launcher_and_match_one_node(cluster, tiny_model):
    wide = ["pipeline.global_vars.array=0-3", "pipeline.global_vars.train_nodes=2"]
    short = [
        "pipeline.task_2.args.training.max_steps=16",
        "pipeline.task_0.slurm_config.ntasks_per_node=4",
    ]
    process = cluster.start(
        "--yaml", tiny_recipe(cluster.folder, tiny_model), "--yes", *wide, *short
    )
    run = cluster.run_folder()
    wait_for(lambda: "task_3" in process.stdout.readline(), "the submission")
    process.kill()
    process.communicate()
    scratch = run / "scratch"
    wait_for((scratch / "bench/results.json").exists, "the chain", seconds=400, pause=0.5)
    assert states(cluster.json("status", "--watch")) == ALL
    assert_each_sample_once(scratch, 40)
    assert cluster.text("logs", "query").count("published part-") == 20
    assert "node[1-2]" in cluster.text("logs", "train")

    def retrained(*words):
        for folder in ("eagle3", "export"):
            shutil.rmtree(scratch / folder)
        # A setting that changes nothing, but makes the task run again.
        again = f"pipeline.task_2.args.training.max_grad_norm=1.{'0' * 12}{len(words)}"
        cluster.json("resume", "--yes", NO_BENCH, again, *words)
        return load_file(scratch / "eagle3/checkpoints/step-00000016/model.safetensors")

    ddp = load_file(scratch / "eagle3/checkpoints/step-00000016/model.safetensors")
    fsdp = retrained("pipeline.task_2.args.training.parallelism=fsdp")
    one = retrained(
        "pipeline.global_vars.train_nodes=1",
        "pipeline.task_2.args.training.gradient_accumulation_steps=2",
    )
    torch.testing.assert_close(ddp, one, atol=2e-5, rtol=0)
    torch.testing.assert_close(fsdp, one, atol=2e-5, rtol=0)


def test_a_query_at_its_time_limit_requeues_and_loses_nothing(cluster, launch):
    slow = ["pipeline.global_vars.max_tokens=90", "pipeline.task_0.args.batch-size=1"]
    said, scratch = launch("detach=true", *slow, *ONLY_QUERY, prompts=80)
    wait_for(lambda: list(scratch.glob("data/part-*")), "a part")
    # Slurm itself sends the warning, at its next look at the limits. Until then, hold the step.
    job = f"{said['tasks'][0]['job_id']}_0"
    slurm("scancel", "--signal=STOP", job)
    slurm("scontrol", "update", f"job={job}", "TimeLimit=5")
    wait_for(lambda: list(scratch.parent.glob("state/*.stop")), "the warning", seconds=90)
    slurm("scancel", "--signal=CONT", job)
    wait_for(lambda: "requeue 1 of" in cluster.text("logs"), "the requeue", pause=1)
    assert 0 < len(conversations(scratch / "data")) < 80
    slurm("scontrol", "update", f"job={job}", "TimeLimit=240")
    [query, *_] = cluster.json("status", "--watch")["tasks"]
    assert (query["state"], query["attempts"], query["work"]["done"]) == ("succeeded", 1, 80)
    assert [c["id"] for c in conversations(scratch / "data")] == list(range(80))
    assert cluster.text("logs").count("published part-") == 40


def test_preempted_training_saves_requeues_and_goes_on(cluster, launch):
    train = "pipeline.task_2"
    long = [f"{train}.args.training.max_steps=400", f"{train}.args.training.save_steps=9999"]
    long += [f"{train}.args.training.ar_validate_steps=0", f"{train}.slurm_config.nodes=2"]
    # Memory is what the two jobs compete for, so that other tests' jobs have no part in it.
    long += [f"{train}.slurm_config.mem=600G"]
    _, scratch = launch(
        "detach=true", NO_BENCH, *long, f"{train}.slurm_config.partition=preemptible"
    )
    log = scratch.parent / "logs/task_2.1.0.log"
    wait_for(lambda: log.exists() and "loss" in log.read_text(), "training", pause=0.1)
    slurm("sbatch", "-N2", "--mem=600G", "--output=/dev/null", "--wrap=true")
    assert states(cluster.json("status", "--watch"))[:3] == ALL[:3]
    text = log.read_text()
    assert "preempted; requeue 1" in text
    assert (text.count("starting at step"), text.count("starting at step 0 ")) == (2, 1)
    lines = [
        json.loads(line) for line in (scratch / "eagle3/metrics.jsonl").read_text().splitlines()
    ]
    steps = [line["step"] for line in lines if "loss" in line]
    assert steps == sorted(set(steps))
    assert steps[-1] == 400
    assert_each_sample_once(scratch, 40)


@pytest.mark.usefixtures("warm")
def test_a_failed_dump_element_is_resumed_alone_or_in_another_array(cluster, launch):
    scratch, release = held(launch, "pipeline.task_1.slurm_config.array=1-3", NO_BENCH)
    first = block(scratch, "offline_hidden_states", 4)
    release()
    said = cluster.json("status", "--watch", expect=1)
    assert states(said)[:3] == ["succeeded", "failed", "cancelled"]
    assert said["tasks"][1]["elements"] == {"total": 3, "succeeded": 2, "failed": 1}
    first.rmdir()
    hold = "pipeline.task_1.slurm_config.sbatch_args.hold"
    said = cluster.json("resume", "--yes", "detach=true", f"{hold}=true")
    second = block(scratch, "offline_hidden_states", 13)
    slurm("scontrol", "release", said["tasks"][1]["job_id"])
    cluster.json("status", "--watch", expect=1)
    assert [log.name for log in scratch.parent.glob("logs/task_?.2.*")] == ["task_1.2.2.log"]
    second.rmdir()
    other_array = ["pipeline.task_1.slurm_config.array=0,5", f"{hold}=null", "detach=false"]
    said = cluster.json("resume", "--yes", *other_array)
    assert states(said)[:3] == ALL[:3]
    assert_each_sample_once(scratch, 40)
    assert cluster.text("logs", "dump", "--all").count("published part-") == 20


@pytest.mark.usefixtures("warm")
def test_a_query_that_ends_at_95_percent_is_partial_until_completed(cluster, launch):
    scratch, release = held(launch, NO_BENCH)
    obstacle = block(scratch, "data", 19)
    release()
    said = cluster.json("status", "--watch")
    assert (said["state"], states(said)[:3]) == ("partial", ["partial", "succeeded", "succeeded"])
    obstacle.rmdir()
    assert "stays partial" in cluster.text("resume", "--yes")
    assert_each_sample_once(scratch, 38)
    assert "task_2 must be redone" in cluster.text("resume", "--yes", "--complete", NOT_HELD)
    assert_each_sample_once(scratch, 40)
    assert cluster.json("status")["state"] == "succeeded"


@pytest.mark.usefixtures("warm")
def test_a_query_that_wrote_nothing_stops_the_chain_before_a_model_loads(cluster, launch):
    scratch, release = held(launch)
    block(scratch, "data", 0)
    release()
    assert states(cluster.json("status", "--watch", expect=1)) == [
        "failed",
        "failed",
        "cancelled",
        "cancelled",
    ]
    assert "error[too-few-conversations]" in cluster.text("logs", "dump")
    assert not (scratch / "offline_hidden_states").exists()


def test_four_stages_run_in_apptainer_from_a_laptop(
    cluster, launch, image, login_node, tiny_model, tmp_path_factory
):
    setup = f"{login_node[0]['login_setup']} PATH={Path(shutil.which('apptainer')).parent}:$PATH"
    site = {"job_dir": str(tmp_path_factory.mktemp("remote")), "hf_local": str(tiny_model.parent)}
    profile = cluster.recipe(
        json.dumps(login_node[0] | image | site | {"login_setup": setup}), "c.yaml"
    )
    said, scratch = launch(
        "--cluster", profile, f"pipeline.global_vars.hf_model=/hf-local/{tiny_model.name}"
    )
    assert (states(said), said["preflight"][0]["state"]) == (ALL, "succeeded")
    assert "to /scratchspace/export" in cluster.text("logs", "train")
    # The run keeps its own copy of what was sent.
    (cluster.folder / "prompts.jsonl").unlink()
    assert "nothing is left" in cluster.text("resume", "--yes")
    assert f"vllm serve {tiny_model} " in cluster.text("status")
    assert_each_sample_once(scratch, 40)


@pytest.mark.network
def test_a_model_from_the_hub_runs_in_a_container_with_a_read_only_root_and_no_home(
    cluster, launch, image
):
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
        cluster.environment.pop(name, None)
    site = image | {"mounts": [*image["mounts"], "/etc/ssl:/etc/ssl:ro"]}
    small = ["max_tokens=8", "draft_vocab_size=256", "draft_length=2"]
    said, _ = launch(
        *("--cluster", cluster.recipe(json.dumps(site), "c.yaml")),
        "pipeline.global_vars.hf_model=HuggingFaceTB/SmolLM2-135M-Instruct",
        *(f"pipeline.global_vars.{setting}" for setting in small),
        "pipeline.task_2.args.training.max_steps=2",
    )
    assert states(said) == ALL
    assert len(list(cluster.folder.glob("runs/.cache/*/huggingface/**/model.safetensors"))) == 1


def test_a_package_missing_for_training_fails_before_the_query_starts(cluster, launch, image):
    bare = cluster.folder / "bare"
    (bare / "accelerate.py").parent.mkdir()
    (bare / "accelerate.py").write_text("raise ImportError('not in this image')")
    only_training = [
        "pipeline.task_2.environment.PYTHONPATH=/bare",
        f"pipeline.task_2.slurm_config.container_mounts={bare}:/bare",
    ]
    said, scratch = launch(
        "--cluster", cluster.recipe(json.dumps(image), "c.yaml"), *only_training, expect=1
    )
    assert states(said) == ["cancelled"] * 4
    assert "the container lacks accelerate" in cluster.text("status", expect=1)
    assert not list(scratch.iterdir())
