"""Whether the benchmark's engine computes the draft as it is trained."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.engines.table import ENGINES

from ..findings import Finding, Place
from ..plan.plan import Plan
from ..plan.targets import PlannedTarget
from ..plan.tasks import PlannedTask

_DRAFT = "draft_model_dir"


def _stored_config(task: PlannedTask, plan: Plan) -> dict[str, Any]:
    """That of a draft which exists on this machine. Otherwise it is empty, and the job checks."""
    folder = plan.host_path(task.value(_DRAFT) or "")
    if plan.destination.ssh is not None or not os.path.isabs(folder):
        return {}
    try:
        return dict(json.loads(Path(folder, "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def engine_computes_draft(
    task: PlannedTask, target: PlannedTarget, plan: Plan
) -> Iterator[Finding]:
    if not (task.engine in ENGINES and task.algorithm and task.takes("draft")):
        return
    training = plan.producer(task, "draft")
    places: dict[str, Place] = {}
    if training:
        config = {}
        for option in training.parsed.sources:
            key = option.rpartition(".")[2]
            config[key], places[key] = training.value(option), training.source_of(option)
    else:
        config = _stored_config(task, plan)
    faults = ENGINES[task.engine].draft_faults(task.algorithm, config, target.facts.vocab_size)
    for key, fault in faults.items():
        fix = "measure it with vLLM or transformers: --engine, or the variable bench_engine"
        if training:
            fix = f"train without {key}, or {fix}"
        at = places.get(key) or task.source_of(_DRAFT)
        yield Finding.error("draft-not-supported", f"{task.name}: {fault}", at, fix)
