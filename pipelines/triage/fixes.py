"""The settings that fix a failure. A failure mode's `proposal` names a function here."""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from common.errors import closest
from common.training.options import default_learning_rate
from slurm_factory.settings import seconds_of

from ..checks.review import Review
from ..plan.jobs import job_config
from ..plan.plan import Plan
from ..plan.tasks import LENGTH, MODEL, REMOTE_CODE, PlannedTask
from ..runs.elements import Element
from ..runs.run import Run
from ..runs.stored_recipe import review_run
from .evidence import Case

Proposals = Iterator[list[str]]

FILL_IN = "PATH_OR_HUB_ID"
_SHORTEST_LIMIT = 10 * 60
_MOST_GPUS = 8
_USUAL_HIDDEN_SIZE = 4096
# A module's name is not always its package's, and a guess might install a stranger's.
_PACKAGES = ("accelerate", "datasets", "pyarrow", "tensorboard", "tiktoken", "wandb")


@dataclass(frozen=True)
class Failure:
    """A failed element, with all that a fix may look at."""

    run: Run
    plan: Plan
    task: PlannedTask
    element: Element
    evidence: str

    def setting(self, key: str, value: object) -> str:
        return f"pipeline.{self.task.name}.{key}={value}"

    def option(self, name: str, value: object) -> str:
        # A dotted name, such as training.learning_rate, keeps its underscores.
        if "." not in name:
            name = name.replace("_", "-")
        return self.setting(f"args.{name}", value)

    def engine_flag(self, name: str, value: object) -> str:
        return self.setting(f"engine_args.{name}", value)

    @property
    def was_loading(self) -> bool:
        return self.element.progress.get("phase") == "loading"


def _more_time(failure: Failure) -> Proposals:
    limit = seconds_of(failure.task.source.slurm.time)
    if limit:
        rest = failure.element.progress.get("seconds_left") or 0
        minutes = math.ceil(max(2 * limit, 1.25 * rest, _SHORTEST_LIMIT) / 60)
        yield [failure.setting("slurm_config.time", f"{minutes // 60:02}:{minutes % 60:02}:00")]


def _smaller_batch(failure: Failure) -> Proposals:
    task = failure.task
    if task.options:
        values = task.options.smaller_batch(task.parsed.settled, task.parsed.sources)
        if values:
            yield [failure.option(name, value) for name, value in values.items()]


def _more_host_memory(failure: Failure) -> Proposals:
    """A job is killed as it passes its limit, so nothing says how much more it needs."""
    asked = job_config(failure.plan, failure.task).mem or ""
    if failure.run.record.executor == "slurm" and asked.strip("0KMGTB"):
        yield [failure.setting("slurm_config.mem", 0)]
    if not failure.was_loading:
        yield from _smaller_batch(failure)


def _more_gpus(failure: Failure) -> Proposals:
    config, ranks = failure.task.source.slurm, failure.task.value("tensor_parallel_size")
    if not (ranks and config.gpus_per_node and failure.run.record.executor == "slurm"):
        return
    wider = []
    if failure.task.engine != "hf":
        wider = [failure.engine_flag("tensor-parallel-size", 2 * ranks)]
    if wider and 2 * ranks <= config.gpus:
        yield wider
    elif 2 * config.gpus_per_node <= (failure.plan.recipe.profile.gpus_per_node or _MOST_GPUS):
        yield [failure.setting("slurm_config.gpus_per_node", 2 * config.gpus_per_node), *wider]


def _less_gpu_memory(failure: Failure) -> Proposals:
    task = failure.task
    if failure.was_loading and "warming up" not in failure.evidence:
        yield from _more_gpus(failure)
        return
    share = task.value("gpu_memory_utilization") or 0
    if share > 0.6:
        yield [failure.engine_flag("gpu-memory-utilization", round(share - 0.1, 2))]
    yield from _smaller_batch(failure)
    if task.value("training.parallelism") == "ddp" and task.source.slurm.gpus > 1:
        yield [failure.option("training.parallelism", "fsdp")]


def _shorter_context(failure: Failure) -> Proposals:
    task = failure.task
    needed = task.value(task.option_with(LENGTH))
    asked = re.search(r"max seq len \((\d+)\)", failure.evidence)
    held = re.search(
        r"maximum model length is (\d+)|stored in KV cache \((\d+)\)", failure.evidence
    )
    shorter = needed and needed < (int(asked[1]) if asked else 0) - 1
    if task.engine == "vllm" and shorter and (not held or needed <= int(held[1] or held[2])):
        yield [failure.engine_flag("max-model-len", needed)]
    yield from _more_gpus(failure)


def _dividing_size(failure: Failure) -> Proposals:
    count = re.search(r"heads \(?(\d+)|(\d+) is not divisible", failure.evidence)
    for size in range((failure.task.value("tensor_parallel_size") or 0) - 1, 0, -1):
        if count and int(count[1] or count[2]) % size == 0:
            yield [failure.engine_flag("tensor-parallel-size", size)]


def _trust_code(failure: Failure) -> Proposals:
    if failure.plan.recipe.layers.root.get("pipeline", "global_vars", "trust_remote_code"):
        yield ["pipeline.global_vars.trust_remote_code=true"]
    if failure.task.option_with(REMOTE_CODE):
        yield ["pipeline.environment.TRUST_REMOTE_CODE=1"]


def _likely_meant(failure: Failure, path: str) -> Iterator[str]:
    """A checkpoint beside it that differs by a slip, never by a size or a version; or the id."""
    real = failure.plan.host_path(path).rstrip("/")
    if os.path.isabs(real):
        depth = ("-mindepth", "2", "-maxdepth", "2")
        find = ["find", "-L", os.path.dirname(real), *depth, "-name", "config.json"]
        names = [line.split("/")[-2] for line in failure.run.site.run(find).output.splitlines()]
        wanted = os.path.basename(real)
        alike = [name for name in names if re.findall(r"\d+", name) == re.findall(r"\d+", wanted)]
        name = closest(wanted, alike, cutoff=0.8)
        if name and name != wanted:
            yield os.path.join(os.path.dirname(path.rstrip("/")), name)
    block = failure.plan.recipe.top.model
    if block and block.id and block.id != real:
        yield block.id
    yield FILL_IN


def _other_model(failure: Failure) -> Proposals:
    option = failure.task.option_with(MODEL)
    path = failure.task.value(option)
    if not path:
        return
    variables = failure.plan.recipe.layers.root.nearest(["pipeline", "global_vars"]).entries
    keys = [f"pipeline.global_vars.{name}" for name, node in variables.items() if node.text == path]
    for model in _likely_meant(failure, path):
        yield [f"{key}={model}" for key in keys] or [failure.option(option, model)]


def _add_package(failure: Failure) -> Proposals:
    named = re.search(
        rf"(?:named '|needs (?:the package )?|lacks )({'|'.join(_PACKAGES)})\b", failure.evidence
    )
    if named:
        packages = " ".join([*failure.task.source.settings.reqs, named[1]])
        yield [failure.setting("reqs", packages)]


def _avoid_node(failure: Failure) -> Proposals:
    node = re.search(r"Node failure on ([\w.\[\],-]+)", failure.evidence)
    if node:
        avoided = [failure.task.source.slurm.sbatch_args.get("exclude"), node[1]]
        yield [failure.setting("slurm_config.sbatch_args.exclude", ",".join(filter(None, avoided)))]


def _more_patience(failure: Failure) -> Proposals:
    name = "load_minutes" if failure.was_loading else "stall_minutes"
    minutes = getattr(failure.task.source.slurm, name)
    if minutes:
        yield [failure.setting(f"slurm_config.{name}", f"{max(2 * minutes, 10):g}")]


def _lower_rate(failure: Failure) -> Proposals:
    target = failure.plan.targets.get(failure.task.name)
    usual = default_learning_rate((target and target.facts.hidden_size) or _USUAL_HIDDEN_SIZE)
    if failure.task.makes("training"):
        rate = failure.task.value("training.learning_rate") or usual
        yield [failure.option("training.learning_rate", f"{min(rate / 5, 1e-3):.3g}")]


FIXES: dict[str, Callable[[Failure], Proposals]] = {
    "add-package": _add_package,
    "avoid-node": _avoid_node,
    "dividing-size": _dividing_size,
    "less-gpu-memory": _less_gpu_memory,
    "lower-rate": _lower_rate,
    "more-host-memory": _more_host_memory,
    "more-patience": _more_patience,
    "more-time": _more_time,
    "other-model": _other_model,
    "shorter-context": _shorter_context,
    "trust-code": _trust_code,
}


def _faults(review: Review) -> set[str]:
    return {finding.code for finding in review.findings if finding.severity == "error"}


def overrides_for(run: Run, task: str, element: Element, case: Case) -> list[str]:
    """The first proposal in which the dry run finds no new error."""
    if case.mode is None or not case.mode.proposal:
        return []
    before = review_run(run)
    if before.plan is None:
        return []
    planned = [other for other in before.plan.tasks if other.name == task]
    if not planned:
        return []
    evidence = "\n".join(line.text for line in case.evidence)
    failure = Failure(run, before.plan, planned[0], element, evidence)
    for proposal in FIXES[case.mode.proposal](failure):
        if FILL_IN in proposal[0] or _faults(review_run(run, proposal)) <= _faults(before):
            return proposal
    return []
