"""What a job asks of a node, as its batch script says it."""

import json
import re

import pytest

from slurm_factory.arrays import Array
from slurm_factory.jobs import Job
from slurm_factory.sbatch import sbatch_command
from slurm_factory.settings import SlurmConfig
from tests.support.recipes import EAGLE3, dry_run, only_error

NODE = {"gpus_per_node": 8, "cpus_per_node": 112, "mem_gb_per_node": 2000}


def planned(folder, profile, *overrides):
    (folder / "site.yaml").write_text(json.dumps(profile))
    return dry_run(folder, EAGLE3, *overrides, cluster=str(folder / "site.yaml"))


def directives(job):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", job["sbatch"], re.MULTILINE))


@pytest.mark.parametrize(
    ("profile", "gpus", "cpus", "memory"),
    [
        ({}, 1, "8", "48G"),
        ({}, 8, "64", "0"),
        (NODE, 1, "14", "250G"),
        (NODE, 4, "56", "1000G"),
        (NODE, 8, "112", "0"),
        (NODE | {"whole_nodes": True}, 1, "112", "0"),
        (NODE | {"mem": "30G", "cpus_per_task": 3}, 1, "3", "30G"),
        (NODE | {"sbatch_args": {"cpus-per-gpu": "6", "mem-per-gpu": "9G"}}, 1, None, None),
        ({"cpus_per_node": 4, "mem_gb_per_node": 16}, 1, "4", "16G"),
    ],
)
def test_a_job_asks_for_its_gpus_share_of_a_node(tmp_path, profile, gpus, cpus, memory):
    said = planned(tmp_path, profile, f"pipeline.global_vars.gpus_per_node={gpus}")
    for task in said["tasks"]:
        asked = directives(task)
        assert (asked.get("cpus-per-task"), asked.get("mem")) == (cpus, memory)
        assert ("exclusive" in asked) == ("whole_nodes" in profile)


def test_a_preflight_takes_one_gpus_share(tmp_path):
    words = ["pipeline.global_vars.gpus_per_node=8", "pipeline.global_vars.container=team/x:1"]
    [preflight] = planned(tmp_path, NODE, *words)["preflight"]
    assert directives(preflight)["mem"] == "250G"


def test_the_profiles_variables_give_way_to_the_recipes(tmp_path):
    profile = {"environment": {"A": "site", "B": "site"}}
    [first, *_] = planned(tmp_path, profile, "pipeline.environment.B=recipe")["tasks"]
    assert re.findall(r"export ([AB]=\w+)", first["job_script"]) == ["A=site", "B=recipe"]


@pytest.mark.parametrize("folder", ["/data/$USER", "/data/`id`", '/data/"a"'])
def test_a_mount_that_pyxis_would_expand_is_refused(tmp_path, folder):
    profile = {"container": "team/x:1", "mounts": [f"{folder}:/data"]}
    assert "pyxis lets a shell read" in only_error(planned(tmp_path, profile))["message"]
    assert planned(tmp_path, profile | {"container_runtime": "apptainer"})["findings"] == []


def test_the_login_shells_segment_size_does_not_replace_the_jobs():
    job = Job("t", "t", "/run", 1, ["true"], {}, SlurmConfig(segment=2), "one", "/", "py", Array())
    assert "SBATCH_SEGMENT_SIZE" in sbatch_command(job)
