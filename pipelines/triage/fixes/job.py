"""Fixes in what a job asks of Slurm, and in its environment."""

import math
import posixpath
import re

from slurm_factory.settings import seconds_of
from slurm_factory.shares import ALL_MEMORY, is_in_profiles_partition

from ...plan.jobs import job_config
from .failure import INTERFACE_BLANK, Failure, Proposals
from .step import smaller_batch

_SHORTEST_LIMIT = 10 * 60
# A module's name is not always its package's, and a guess might install a stranger's.
_PACKAGES = ("accelerate", "datasets", "pyarrow", "tensorboard", "tiktoken", "wandb")
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
}


def _variables(values: dict[str, str]) -> list[str]:
    """Variables for every task: a fault of the nodes would strike the later tasks too."""
    return [f"pipeline.environment.{name}={value}" for name, value in values.items()]


def more_time(failure: Failure) -> Proposals:
    config, profile = failure.task.source.slurm, failure.plan.recipe.profile
    limit = seconds_of(config.time)
    if not limit:
        return
    rest = failure.element.progress.get("seconds_left") or 0
    minutes = math.ceil(max(2 * limit, 1.25 * rest, _SHORTEST_LIMIT) / 60)
    if profile.max_time and failure.is_on_slurm and is_in_profiles_partition(config, profile):
        longest = seconds_of(profile.max_time)
        if longest:
            minutes = min(minutes, longest // 60)
    if minutes * 60 > limit:
        yield [failure.setting("slurm_config.time", f"{minutes // 60:02}:{minutes % 60:02}:00")]
    elif not config.requeue:
        yield [failure.setting("slurm_config.requeue", "true")]
    else:
        yield [failure.setting("slurm_config.max_requeues", max(2 * config.max_requeues, 20))]


def more_host_memory(failure: Failure) -> Proposals:
    """A job is killed as it passes its limit, so nothing says how much more it needs."""
    if failure.is_preparing:
        yield ["prepare.mem=64G"]
        return
    asked = job_config(failure.plan, failure.task).mem or ""
    if failure.is_on_slurm and asked.strip("0KMGTB"):
        yield [failure.setting("slurm_config.mem", ALL_MEMORY)]
    if not failure.was_loading:
        yield from smaller_batch(failure)


def more_patience(failure: Failure) -> Proposals:
    config = failure.task.source.slurm
    name, minutes = "stall_minutes", config.stall_minutes
    if failure.was_loading:
        name, minutes = "load_minutes", config.load_minutes
    if minutes:
        yield [failure.setting(f"slurm_config.{name}", f"{max(2 * minutes, 10):g}")]


def avoid_node(failure: Failure) -> Proposals:
    node = re.search(r"Node failure on ([\w.\[\],-]+)", failure.evidence)
    if node:
        avoided = [failure.task.source.slurm.sbatch_args.get("exclude"), node[1]]
        yield [failure.setting("slurm_config.sbatch_args.exclude", ",".join(filter(None, avoided)))]


def add_package(failure: Failure) -> Proposals:
    named = re.search(
        rf"(?:named '|needs (?:the package )?|lacks )({'|'.join(_PACKAGES)})\b", failure.evidence
    )
    if named:
        packages = " ".join([*failure.task.source.settings.reqs, named[1]])
        yield [failure.setting("reqs", packages)]


def no_cpu_binding(failure: Failure) -> Proposals:
    words = [*failure.task.source.slurm.srun_args, "--cpu-bind=none"]
    yield [f"pipeline.slurm_config.srun_args={' '.join(words)}"]


def nodes_own_limits(failure: Failure) -> Proposals:
    if failure.is_on_slurm:
        yield ["pipeline.slurm_config.sbatch_args.propagate=NONE"]


def short_temporary_folder(failure: Failure) -> Proposals:
    yield _variables({"TMPDIR": "/tmp"})


def caches_on_the_node(failure: Failure) -> Proposals:
    # Under the run's own name, so that it meets no other user's folder on the node.
    folder = f"/tmp/draftline-{posixpath.basename(failure.run.folder)}"
    yield _variables({name: f"{folder}/{cache}" for name, cache in _CACHES.items()})


def name_the_interface(failure: Failure) -> Proposals:
    yield _variables(dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), INTERFACE_BLANK))
