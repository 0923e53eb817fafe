import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_factory.arrays import Array
from slurm_factory.containers import command_prefix, enroot_name, srun_flags
from slurm_factory.jobs import Container, Job
from slurm_factory.local import gpu_slots
from slurm_factory.scripts import quote
from slurm_factory.settings import SlurmConfig, seconds_of

JOB = Job("task_0", "t", "/run", 1, ["true"], {}, SlurmConfig(), "one", "/", "python3", Array())


@given(st.sets(st.integers(0, 60), min_size=1), st.none() | st.integers(1, 9))
def test_any_set_of_indices_is_written_as_an_array_that_reads_back(indices, limit):
    array = Array(tuple(sorted(indices)), limit)
    assert Array.parse(str(array)) == array


@pytest.mark.parametrize("text", ["", "5-1", "a", "0-3%0", "1-", "0-9:0", "0-9999999"])
def test_a_wrong_array_is_refused(text):
    with pytest.raises(ValueError, match=r"indices|backwards|at most"):
        Array.parse(text)


def test_times_mean_what_they_mean_to_slurm():
    times = {"90": 5400, "1:30": 90, "4:00:00": 14400, "1-2": 93600, "1-0:01": 86460, "0": None}
    assert {text: seconds_of(text) for text in times} == times


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*"'\"\\$`\n *!é", "$(id)", "<<env.A>>", "<<env.B>>"])).map("".join)
)
def test_quoted_text_reaches_a_command_as_it_is_with_only_secrets_filled_in(text):
    command = ["bash", "-c", f"printf %s {quote(text, {'A'})}"]
    printed = subprocess.check_output(command, env={"A": "$(x) *", "B": "no"}, text=True)
    assert printed == text.replace("<<env.A>>", "$(x) *")


def test_images_are_named_as_each_runtime_wants_them():
    names = {
        "nvcr.io/nvidia/x:1": "nvcr.io#nvidia/x:1",
        "vllm/vllm-openai:v1": "vllm/vllm-openai:v1",
    }
    names |= {"/images/a.b/c.sqsh": "/images/a.b/c.sqsh", "r.io#a/b": "r.io#a/b"}
    assert {name: enroot_name(name) for name in names} == names
    container = Container("pyxis", "r.io/a:1", ("/a:/b", "/c:/d:ro"), "/cache")
    flags = srun_flags(replace(JOB, container=container))
    assert flags[:2] == ["--container-image=r.io#a:1", "--container-mounts=/a:/b,/c:/d:ro"]
    apptainer = replace(JOB, container=replace(container, runtime="apptainer"))
    assert (srun_flags(apptainer), command_prefix(apptainer)[-1]) == ([], "docker://r.io/a:1")


def test_local_elements_share_out_the_gpus():
    job = replace(JOB, config=SlurmConfig(gpus_per_node=2))
    assert gpu_slots(job, list("abcde")) == ["a,b", "c,d"]
    assert gpu_slots(replace(job, elements=Array((0, 1), limit=1)), list("abcd")) == ["a,b"]
    assert gpu_slots(job, []) == [""]
