"""Sweeps from one dump, and cleaning up after them."""

import json
from pathlib import Path

import pytest

from tests.support.commands import states
from tests.support.tiny import tiny_recipe

RATE = "pipeline.global_vars.learning_rate"
SHORT = ["pipeline.task_2.args.training.max_steps=20", "pipeline.task_3.args.baselines=false"]


def files_of(run):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(run).rglob("*")}


def skipped(said):
    return [task["skip"] for task in said["tasks"]]


@pytest.mark.slurm
def test_three_rates_train_at_once_from_one_dump_are_ranked_and_cleaned(cluster, tiny_model):
    recipe = tiny_recipe(cluster.folder, tiny_model, 20)
    only_data = [f"pipeline.task_{number}.skip=true" for number in (2, 3)]
    first = cluster.json("--yaml", recipe, "--yes", *only_data)["run"]
    before = files_of(first)
    sweep = ["--yaml", recipe, "--from", first, "--yes", "detach=true", *SHORT]
    runs = [cluster.json(*sweep, f"{RATE}={rate}")["run"] for rate in ("1e-7", "1e-2")]
    runs.append(cluster.json(*sweep, f"{RATE}=1e-3", "job_dir=elsewhere")["run"])
    for run in runs:
        assert states(cluster.json("status", run, "--watch")) == ["skipped"] * 2 + ["succeeded"] * 2
    noted = [Path(run, "state/task_2.1.0.started").read_text().split() for run in runs]
    assert max(int(times[1]) for times in noted) < min(int(times[3]) for times in noted)

    rows = list(
        map(json.loads, cluster.start("compare", *runs, "--json").communicate()[0].splitlines())
    )
    assert [list(row["settings"]) for row in rows] == [["train.training.learning_rate"]] * 3
    assert [row["rank"] for row in rows] == [1, 2, 3]
    assert rows[0]["acceptance_length"] > rows[2]["acceptance_length"]
    assert rows[0]["run"] != runs[0]
    for row in rows:
        stored = json.loads(Path(row["run"], "scratch/bench/results.json").read_text())
        assert row["speedup_ci95"] == stored["methods"]["draft"]["speedup_ci95"]
    listed = list(map(json.loads, cluster.start("runs", "--json").communicate()[0].splitlines()))
    assert [(row["run"], row["state"]) for row in listed] == [
        (r, "succeeded") for r in (first, *runs[:2])
    ]
    assert listed[1]["gpu_hours"] * 3600 > int(noted[0][3]) - int(noted[0][1]) > 0

    def planned(run, *words):
        return cluster.json("--from", run, "--dryrun", *words)

    assert skipped(planned(runs[0], "pipeline.global_vars.draft_length=5")) == [True] * 3 + [False]
    assert skipped(planned(runs[0], "pipeline.global_vars.store=int8")) == [True] + [False] * 3
    assert skipped(planned(runs[0], "pipeline.global_vars.max_tokens=9")) == [False] * 4
    contained = planned(runs[0], f"{RATE}=1", "pipeline.global_vars.container=a.sqsh")["tasks"][2]
    assert f"{first}/scratch/offline_hidden_states:ro" in contained["job_script"]
    assert "reads" in cluster.text(
        "resume", first, "--yes", "pipeline.global_vars.store=int8", expect=2
    )
    other_data = cluster.text("resume", runs[0], "pipeline.global_vars.max_tokens=9", expect=2)
    assert "task_0 is reused" in other_data
    assert files_of(first) == before

    assert "nothing was deleted" in cluster.text("clean", runs[0], answer="n\n", expect=2)
    assert list(Path(runs[0]).glob("scratch/eagle3/checkpoints/*"))
    for run in runs[:2]:
        assert cluster.json("clean", run, "--yes")["freed_gb"] > 0
    left = {str(path.relative_to(runs[0])) for path in files_of(runs[0])}
    assert {"report.html", "scratch/export/model.safetensors", "scratch/bench/results.json"} <= left
    assert "scratch/eagle3/checkpoints" not in left
    assert "tokens/s  acceptance length" in cluster.text("status", runs[0])
    assert f"the run {runs[2]} reads it" in cluster.text(
        "clean", first, "--yes", "--keep-conversations"
    )
    assert files_of(first).keys() == before.keys()
    with (cluster.folder / "prompts.jsonl").open("a") as prompts:
        prompts.write('{"prompt": "One more"}\n')
    assert "the content of" in cluster.text("--from", runs[2], "--dryrun")
    for run in (runs[2], first):
        cluster.json("clean", run, "--yes")
    assert not list(Path(first).glob("scratch/*/part-*"))
    assert "cleaned away" in cluster.text("resume", runs[2], "--yes", f"{RATE}=1", expect=2)
