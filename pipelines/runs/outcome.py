"""What a run has produced: its figures, and the command that serves its draft."""

import json
from dataclasses import dataclass
from typing import Any

from common.data.manifest import FILE
from common.engines.vllm.hint import serve_command

from .run import Run


@dataclass(frozen=True)
class Outcome:
    results: dict[str, Any] | None
    history: list[dict[str, Any]]
    training: dict[str, Any]
    """The facts of training's manifest."""
    serve: str | None


def _serve_command(run: Run, folder: str, draft: dict[str, Any], length: int) -> str:
    settings = draft["settings"]
    trainer = next(task for task in run.record.tasks if task.output("draft"))
    # A job in a container knew the model by another path.
    models = [path for task in run.record.tasks for path in task.models if task.step == "bench"]
    model = next(iter(models + trainer.models), settings["model"])
    flags = [flag for task in run.record.tasks for flag in task.serve_flags]
    is_whole = draft["facts"].get("is_whole_model", False)
    return serve_command(model, flags, settings["algorithm"], folder, length, is_whole)


def read_outcome(run: Run) -> Outcome:
    def folder_of(kind: str) -> str:
        reused = run.record.reused
        writes = (reused[t.name].writes if t.name in reused else t.writes for t in run.record.tasks)
        return next((o.path for each in reversed(list(writes)) for o in each if o.kind == kind), "")

    wanted = {
        "results": ("benchmark", "results.json"),
        "history": ("training", "metrics.jsonl"),
        "training": ("training", FILE),
        "draft": ("draft", FILE),
    }
    names = {
        key: f"{folder}/{name}"
        for key, (kind, name) in wanted.items()
        if (folder := folder_of(kind))
    }
    files = run.site.read("/", names.values())
    found = {key: files[name] for key, name in names.items() if name in files}
    results = json.loads(found["results"]) if "results" in found else None
    serve = None
    if "draft" in found and run.record.mode == "run":
        length = next((best["draft_length"] for best in (results or {}).get("recommended", ())), 3)
        serve = _serve_command(run, folder_of("draft"), json.loads(found["draft"]), length)
    return Outcome(
        results,
        [json.loads(line) for line in found.get("history", b"").splitlines()],
        json.loads(found.get("training", "{}")).get("facts", {}),
        serve,
    )


def speed_in_words(speedup: float) -> str:
    if speedup < 1:
        return f"{speedup:.2f}× the speed of plain decoding: slower here"
    return f"{speedup:.2f}× the speed of plain decoding"
