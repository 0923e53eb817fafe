"""Seconds for `status` and the dry run, with 500,000 conversations and 1,000-element arrays.

The run's parts, receipts, logs and marks are generated; parts are empty, as neither command opens
one. It is timed as succeeded, and with every element of the dump failed. Prints one line of JSON,
with each time also as a multiple of a dry run of the quickstart.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ROOT
from common.formats.manifest import Kind, Manifest
from common.formats.parts import PartFolder, all_parts, finished_file
from pipelines.checks.review import destination_of, review_file
from pipelines.plan.chain import chain_of
from pipelines.runs.record import Attempt
from pipelines.runs.run import Run
from pipelines.runs.submit import create_folder, new_run
from slurm_factory.paths import JobPaths

RECIPE = str(ROOT / "examples/Qwen/Qwen3.5-35B-A3B.yaml")
SMALL = str(ROOT / "examples/HuggingFaceTB/SmolLM2-135M-Instruct.yaml")
ROWS, ELEMENTS, PART_SIZE, ROUNDS = 500_000, 1000, 256, 5
LOG = "INFO Avg generation throughput: 5000 tokens/s, Running: 256 reqs\n" * 500


def write_parts(folder: Path, kind: Kind) -> None:
    manifest = Manifest(
        kind, {}, all_parts(ROWS, PART_SIZE), {"rows": ROWS, "part_size": PART_SIZE}
    )
    parts = PartFolder.create(folder, manifest)
    (folder / "receipts").mkdir()
    for part in manifest.parts:
        parts.path(part).touch()
        (folder / f"receipts/{part:05}.json").write_text('{"counts": {"samples": 256}}')
    for element in range(ELEMENTS):
        name, content = finished_file(manifest.parts[element::ELEMENTS])
        (folder / name).write_bytes(content)


def write_element(run: Path, paths: JobPaths, index: int, failed: bool) -> None:
    done = {"unit": "prompts", "done": ROWS // ELEMENTS, "total": ROWS, "figures": {"tokens": 9}}
    marks = {"started": "start 1\nend 9\n", "ended": "9\n", "exit": f"{int(failed)}\n"}
    for name, text in (marks | {"progress": json.dumps(done), "saved": ""}).items():
        (run / paths.state(index, name)).write_text(text)
    (run / paths.log(index)).write_text(
        f"{LOG}torch.OutOfMemoryError: CUDA out of memory\n" if failed else LOG
    )


def write_ending(run: Run) -> None:
    """As much of training's and the benchmark's output as `status` looks for."""
    for output in (output for task in run.record.tasks[2:] for output in task.writes):
        names = ("manifest.json", "config.json", "model.safetensors", "results.json")
        run.site.write(output.path, dict.fromkeys(names, b'{"facts": {}}'))


def write_run(overrides: list[str], name: str, failed: bool) -> Path:
    plan = review_file(RECIPE, overrides, None, lambda r: destination_of(r, "local", name)).plan
    assert plan
    run = new_run(plan)
    jobs = [job for job in chain_of(plan) if job.name.startswith("task_")]
    for task, job in zip(run.record.tasks, jobs, strict=True):
        sizes = {"array": job.config.array, "elements": str(job.elements)}
        task.attempts.append(Attempt(number=1, job_id=task.name, submitted="", **sizes))
    create_folder(run, plan)
    run.save()
    for job in jobs[: 2 if failed else 4]:
        for index in job.elements.indices:
            write_element(run.home, job.paths, index, failed and job.name == "task_1")
    write_parts(run.home / "scratch/data", "conversations")
    write_parts(run.home / "scratch/offline_hidden_states", "hidden-states")
    if not failed:
        write_ending(run)
    return run.home


def seconds(words: list[str], status: int) -> float:
    began = time.perf_counter()
    ended = subprocess.run([sys.executable, ROOT / "launch.py", *words], capture_output=True)
    assert ended.returncode == status, ended
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        prompts.write_text((json.dumps({"prompt": "word " * 60}) + "\n") * ROWS)
        sizes = {"data": prompts, "num_samples": ROWS, "array": f"0-{ELEMENTS - 1}"}
        overrides = [f"pipeline.global_vars.{k}={v}" for k, v in sizes.items()] + [
            f"job_dir={folder}"
        ]
        commands = {
            "small_dry_run": (["--yaml", SMALL, "--dryrun"], 0),
            "dry_run": (["--yaml", RECIPE, "--dryrun", *overrides], 0),
            "status": (["status", str(write_run(overrides, "succeeded", False))], 0),
            "status_failed": (["status", str(write_run(overrides, "failed", True))], 1),
        }
        rounds = [{n: seconds(*c) for n, c in commands.items()} for _ in range(ROUNDS + 1)][1:]
    medians = {name: statistics.median(each[name] for each in rounds) for name in commands}
    ratios = {name: taken / medians["small_dry_run"] for name, taken in medians.items()}
    print(
        json.dumps({n: {"s": round(medians[n], 2), "ratio": round(ratios[n], 1)} for n in medians})
    )


if __name__ == "__main__":
    main()
