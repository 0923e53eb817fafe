"""What a run has produced: its figures, and the command that serves its draft."""

import json
from dataclasses import dataclass
from typing import Any

from common.engines.flags import Flags
from common.engines.vllm.hint import ServedDraft, measured_flags, serve_command
from common.formats.export import Export
from common.formats.manifest import FILE, manifest_of
from common.formats.results import FILE as RESULTS
from common.formats.results import Results, parse_results
from common.targets import revisions
from slurm_factory import paths

from .run import Run

_USUAL_DRAFT_LENGTH = 3


@dataclass(frozen=True)
class Serving:
    """A run's draft, with the target and the settings that it was made and measured for."""

    model: str
    revision: str | None
    draft: ServedDraft
    settings: dict[str, Any]
    """Of the benchmark, or of the query in a recipe that has none."""
    engine_flags: list[str]

    @property
    def command(self) -> str:
        flags = measured_flags(self.settings) | Flags.parse(self.engine_flags)
        return serve_command(self.model, self.revision, flags, self.draft)


@dataclass(frozen=True)
class Outcome:
    results: Results | None
    history: list[dict[str, Any]]
    training: dict[str, Any]
    """The facts of training's manifest."""
    serving: Serving | None

    @property
    def serve_title(self) -> str:
        if self.results and self.results.engine == "vLLM":
            return "To serve it"
        if self.results and self.results.tree:
            return "To serve it with vLLM, which drafts no tree and has not been measured"
        return "To serve it with vLLM, where its speed has not been measured"


def revisions_of(run: Run) -> dict[str, str]:
    """By Hub id: the commit that the run keeps to."""
    found = run.site.read(run.folder, [f"{paths.SCRATCH}/{revisions.FOLDER}/*"])
    named = {name.rpartition("/")[2]: commit.decode().strip() for name, commit in found.items()}
    return {
        k.replace("--", "/", 1): v for k, v in named.items() if not k.endswith((".asked", ".tmp"))
    }


def _draft_length(results: Results | None) -> int:
    if results and results.verdict:
        return results.verdict.draft_length
    if results and results.recommended:
        return results.recommended[0].draft_length
    return _USUAL_DRAFT_LENGTH


def _serving(run: Run, folder: str, export: Export, results: Results | None) -> Serving:
    tasks = run.record.tasks
    benches = [task for task in tasks if task.output("benchmark")]
    trainers = [task for task in tasks if task.output("draft")]
    queries = [task for task in tasks if task.output("conversations")]
    # A job in a container knew the model by another path.
    models = [path for task in benches[-1:] + trainers for path in task.models]
    model = next(iter(models), export.model)
    deciding = (queries + benches)[-1:]
    return Serving(
        model,
        (results.revision if results else None) or revisions_of(run).get(model),
        ServedDraft(export.algorithm, folder, _draft_length(results), export.is_whole_model),
        {name: value for task in deciding for name, value in task.content.items()},
        [flag for task in deciding for flag in task.serve_flags],
    )


def read_outcome(run: Run) -> Outcome:
    def folder_of(kind: str) -> str:
        reused = run.record.reused
        writes = (reused[t.name].writes if t.name in reused else t.writes for t in run.record.tasks)
        return next((o.path for each in reversed(list(writes)) for o in each if o.kind == kind), "")

    wanted = {
        "results": ("benchmark", RESULTS),
        "history": ("training", "metrics.jsonl"),
        "training": ("training", FILE),
        "draft": ("draft", FILE),
    }
    names = {
        key: f"{folder_of(kind)}/{name}" for key, (kind, name) in wanted.items() if folder_of(kind)
    }
    files = run.site.read("/", names.values())
    found = {key: files[name] for key, name in names.items() if name in files}
    results = None
    if "results" in found:
        results = parse_results(found["results"], names["results"])
    serving = None
    if "draft" in found and run.record.mode == "run":
        export = Export.of(manifest_of(json.loads(found["draft"])))
        serving = _serving(run, folder_of("draft"), export, results)
    return Outcome(
        results,
        [json.loads(line) for line in found.get("history", b"").splitlines()],
        json.loads(found.get("training", "{}")).get("facts", {}),
        serving,
    )


def command_to_offer(outcome: Outcome, has_failed: bool) -> str | None:
    """A draft that failed its benchmark, or whose run broke off, is not offered for serving."""
    if has_failed or outcome.serving is None or (outcome.results and outcome.results.failure):
        return None
    return outcome.serving.command
