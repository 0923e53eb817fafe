"""The jobs that prepare prompts in a plan, and a mix that is launched and then grown."""

import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest

from pipelines.checks.review import destination_of, review_file
from pipelines.plan.chain import chain_of
from pipelines.runs.submit import accepted_jobs
from slurm_factory.errors import RefusedError
from tests.support.commands import conversations
from tests.support.recipes import EAGLE3, dry_run, only_error, profile, task, value_after
from tests.support.tiny import tiny_recipe, write_jsonl

MIX = EAGLE3.replace(
    "data: acme/prompts",
    """data:
      - {source: logs.jsonl, weight: 3, column: body.messages}
      - acme/prompts""",
)


@pytest.fixture(autouse=True)
def logs(tmp_path):
    rows = [{"body": {"messages": [{"role": "user", "content": f"Hi {n}"}]}} for n in range(3)]
    return write_jsonl(tmp_path / "logs.jsonl", rows)


def edges(said):
    return {job["name"]: job["dependency"] for job in said["preparing"] + said["tasks"]}


def directives(job):
    return dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", job["sbatch"]))


def test_no_task_starts_before_the_prompts_of_all_are_prepared(tmp_path):
    said = dry_run(tmp_path, MIX, "pipeline.global_vars.bench_data=acme/questions")
    assert edges(said) == {
        "prompts_3": None,
        "prompts_0": "afterok:prompts_3",
        "task_0": "afterok:prompts_0,afterok:prompts_3",
        "task_1": "afterany:task_0,afterok:prompts_0,afterok:prompts_3",
        "task_2": "afterok:task_1",
        "task_3": "afterok:task_2",
    }


def test_a_benchmark_on_the_mix_reads_the_querys_copy_with_paths_made_absolute(tmp_path, logs):
    said = dry_run(tmp_path, MIX)
    assert [job["name"] for job in said["preparing"]] == ["prompts_0"]
    assert "scratch/prompts/task_0" in task(said, 3)["job_script"]
    first, second = json.loads(value_after(task(said, 0)["argv"], "--data"))
    assert (first["source"], second) == (str(logs), "acme/prompts")


def test_prompts_are_prepared_after_a_script_that_may_write_them(tmp_path):
    recipe = """\
pipeline:
  task_0: {inline: make-prompts /scratchspace/mine.jsonl}
  task_1:
    script: common/hf/query.sh
    args: {model: acme/model, data: /scratchspace/mine.jsonl, save: /scratchspace/data}
"""
    assert edges(dry_run(tmp_path, recipe)) == {
        "task_0": None,
        "prompts_1": "afterok:task_0",
        "task_1": "afterok:task_0,afterok:prompts_1",
    }


def test_the_job_asks_for_no_gpu_and_goes_where_the_profile_and_the_recipe_say(tmp_path):
    cluster = profile(tmp_path, partition="gpu", cpu_partition="cpu", constraint="h100")
    big = ["pipeline.global_vars.nodes=2", "pipeline.slurm_config.sbatch_args.mem-per-gpu=80G"]
    job = dry_run(tmp_path, MIX, *big, "prepare.qos=short", cluster=cluster)["preparing"][0]
    asked = directives(job)
    assert not [name for name in asked if "gpu" in name or name == "constraint"]
    wanted = {"partition": "cpu", "nodes": "1", "mem": "8G", "qos": "short", "array": "0"}
    assert wanted.items() <= asked.items()


def test_on_a_cluster_that_refuses_jobs_without_a_gpu_it_takes_one(tmp_path):
    def verify(jobs):
        if not all(job.config.gpus for job in jobs):
            raise RefusedError("QOSMinGRES")

    (tmp_path / "a.yaml").write_text(MIX)
    words = ["pipeline.global_vars.gpus_per_node=8"]
    plan = review_file(
        str(tmp_path / "a.yaml"), words, None, lambda r: destination_of(r, "slurm")
    ).plan
    jobs = accepted_jobs(SimpleNamespace(executor=SimpleNamespace(verify=verify)), chain_of(plan))
    assert [job.config.gpus for job in jobs] == [1, 8, 8, 8, 8]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("weight", "wieght", "did you mean weight"), ("logs.jsonl", "log.jsonl", "log.jsonl")],
)
def test_a_fault_in_the_list_is_a_finding_at_the_list(tmp_path, old, new, cause):
    finding = only_error(dry_run(tmp_path, MIX.replace(old, new), executor="local"))
    assert cause in finding["message"] + finding["fix"]
    assert finding["line"] == 6


def test_the_benchmark_takes_the_querys_column_only_on_the_same_data(tmp_path):
    recipe = EAGLE3 + "    column: body.messages\n"
    assert "--column=body.messages" in task(dry_run(tmp_path, recipe), 3)["argv"]
    other = dry_run(tmp_path, recipe, "pipeline.global_vars.bench_data=acme/questions")
    assert not any("column" in word for word in task(other, 3)["argv"])


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
def test_a_mix_reports_its_true_counts_and_grows_without_touching_its_first_files(
    launcher, tmp_path, tiny_model
):
    recipe = tiny_recipe(tmp_path, tiny_model, prompts=200)
    rows = [{"text": f"Other {n} " + "long " * 40 * (n % 2)} for n in range(100)]
    write_jsonl(tmp_path / "other.jsonl", rows)
    mix = "[{source: prompts.jsonl, weight: 3, name: a},"
    mix += " {source: other.jsonl, column: text, name: b}]"
    words = [f"pipeline.global_vars.data={mix}", "pipeline.global_vars.num_samples=40"]
    said = launcher.local(recipe, *words, "pipeline.task_2.args.training.max_steps=10")
    scratch = launcher.run_folder() / "scratch"
    first = conversations(scratch / "data")
    skipped = 40 - len(first)
    assert Counter(each["source"] for each in first) == {"a": 30, "b": 10 - skipped}
    assert [source["kept"] for source in said["prompts"]["task_0"]] == [30, 10]
    assert said["tasks"][0]["counts"]["prompts_skipped"] == skipped > 0
    assert said["tasks"][1]["work"]["total"] == len(first)
    assert set(said["held_out_by_source"]) == {"a", "b"}
    sentence = f"{skipped} of 40 prompts were skipped"
    assert any(sentence in each["message"] for each in said["warnings"])
    assert sentence in launcher.text("status")
    assert sentence in (launcher.run_folder() / "report.html").read_text()

    def trained():
        return {
            int(key, 16) for key in (scratch / "export/trained_prompts.txt").read_text().split()
        }

    held_out = {each["key"] for each in first} - trained()
    dump = {p: p.read_bytes() for p in (scratch / "offline_hidden_states").rglob("*.*")}
    grown = launcher.json("resume", "--yes", "pipeline.global_vars.num_samples=80")
    assert [source["kept"] for source in grown["prompts"]["task_0"]] == [60, 20]
    assert conversations(scratch / "data")[: len(first)] == first
    assert all(path.read_bytes() == content for path, content in dump.items())
    assert len(trained()) > len(first)
    assert held_out
    assert not held_out & trained()
