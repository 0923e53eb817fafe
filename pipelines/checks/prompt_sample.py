"""A sample of the prompts that a task reads, from those of its sources that are on this machine."""

import json
import math
import os
import subprocess
import sys
import weakref
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from common.errors import StepError
from common.options.declaration import SCRATCH, Reads, Writes
from common.prompts import peek
from common.prompts.folders import list_folder
from common.prompts.lengths import Lengths
from common.prompts.mix import MixEntry, is_mix, quotas, sources_of
from common.prompts.peek import Stretch
from common.prompts.rows import needs_pyarrow
from common.prompts.text import ReadLimitError

from ..plan.destination import is_under
from ..plan.plan import Plan
from ..plan.tasks import PlannedTask

# A window is 64 KiB. All of a task's sources share these.
_WINDOWS, _LEAST_WINDOWS = 16, 2
_MOST_SOURCES, _MOST_ENTRIES = 16, 5000
_PYARROW_SECONDS = 10
# What a source is taken to hold, in a mix's shares, if it cannot be seen.
_UNSEEN_ROWS = 10**6


class _Look(NamedTuple):
    """The arguments of `peek`."""

    path: Path
    column: str | None
    windows: int


@dataclass(frozen=True)
class PromptSample:
    weighted: list[tuple[float, Lengths]]
    """Rows, each with the share of all prompts that it stands for. The rest was not seen."""
    rows: int | None
    """How many prompts the task takes, if that is known."""
    faults: list[str]
    """For each source in which no usable row was seen: why."""
    unseen: list[str]
    """The sources that are here, and could not be sampled."""


class _Source(NamedTuple):
    looks: list[tuple[_Look, float]]
    """Each with the number of files like it that it stands for."""
    problem: str = ""


class _Memory(NamedTuple):
    """What was seen for one plan. Several checks ask, and the next plan may find files changed."""

    sources: dict[tuple[Path, MixEntry, int], _Source]
    stretches: dict[_Look, list[Stretch]]


_memories: dict[int, _Memory] = {}


def _memory_of(plan: Plan) -> _Memory:
    if id(plan) not in _memories:
        _memories[id(plan)] = _Memory({}, {})
        weakref.finalize(plan, _memories.pop, id(plan))
    return _memories[id(plan)]


def prompts_option(task: PlannedTask) -> str:
    """The name of the option with which the task reads prompts or conversations. Empty if none."""
    return next((option.name for option, _ in task.paths(Reads) if "prompts" in option.kinds), "")


def _local_path(source: str, task: PlannedTask, plan: Plan) -> Path | None:
    """Where a source lies on this machine, unless the run makes it."""
    made = [SCRATCH, *(path for other in plan.before(task) for _, path in other.paths(Writes))]
    if any(is_under(source, folder) for folder in made):
        return None
    path = source
    if source not in plan.sent_inputs:
        if plan.destination.ssh:
            return None
        path = plan.host_path(source)
    if os.path.isabs(path) and (os.path.isfile(path) or os.path.isdir(path)):
        return Path(path)
    return None


def _source(path: Path, entry: MixEntry, windows: int) -> _Source:
    """Of many files, some that are evenly spaced stand for those that follow them."""
    try:
        files = [path]
        if path.is_dir():
            files = list_folder(path, entry.split, entry.column, _MOST_ENTRIES).files
        sizes = [file.stat().st_size for file in files]
    except (ReadLimitError, OSError):
        return _Source([])
    except StepError as error:
        return _Source([], str(error))
    group = math.ceil(len(files) / (windows // _LEAST_WINDOWS))
    starts = range(0, len(files), group)
    looks = []
    for start in starts:
        look = _Look(files[start], entry.column, windows // len(starts))
        looks.append((look, max(sum(sizes[start : start + group]), 1) / max(sizes[start], 1)))
    return _Source(looks)


def _peek_apart(looks: list[_Look]) -> list[list[Stretch]]:
    """Look at files that need pyarrow, in another process. It sees nothing if that is missing."""
    nothing: list[list[Stretch]] = [[] for _ in looks]
    if not looks or not find_spec("pyarrow"):
        return nothing
    try:
        done = subprocess.run(
            [sys.executable, "-B", "-m", "common.prompts.peek"],
            input=json.dumps(looks, default=str).encode(),
            cwd=Path(peek.__file__).parents[2],
            capture_output=True,
            timeout=_PYARROW_SECONDS,
            check=True,
        )
    except (subprocess.SubprocessError, OSError):
        return nothing
    return [
        [Stretch([Lengths(*row) for row in sampled], *rest) for sampled, *rest in stretches]
        for stretches in json.loads(done.stdout)
    ]


def _stretches(sources: list[_Source], seen: dict[_Look, list[Stretch]]) -> list[list[Stretch]]:
    """For each source: its stretches in order. It has none if one of its files was not seen."""
    new = [look for source in sources for look, _ in source.looks if look not in seen]
    apart = [look for look in new if needs_pyarrow(look.path)]
    seen.update(zip(apart, _peek_apart(apart), strict=True))
    seen.update({look: peek.peek(*look) for look in new if look not in apart})
    found = []
    for source in sources:
        own = []
        if source.problem:
            own.append(Stretch([], 0, 0, problem=source.problem))
        elif all(seen[look] for look, _ in source.looks):
            for look, scale in source.looks:
                own += [each._replace(rows=each.rows * scale) for each in seen[look]]
        found.append(own)
    return found


def _first(stretches: list[Stretch], limit: float) -> list[Stretch]:
    """The stretches that hold the first `limit` rows."""
    kept: list[Stretch] = []
    for stretch in stretches:
        if stretch.rows >= limit:
            count = math.ceil(len(stretch.sampled) * limit / stretch.seen)
            return [*kept, stretch._replace(sampled=stretch.sampled[:count], rows=limit)]
        kept.append(stretch)
        limit -= stretch.rows
    return kept


def _shares(
    entries: list[MixEntry], found: list[list[Stretch]], limit: int | None
) -> tuple[list[int], int | None]:
    """How many prompts each source gives, and their sum, if that is more than a guess."""
    sizes, is_known = [], True
    for entry, stretches in zip(entries, found, strict=True):
        size = round(sum(stretch.rows for stretch in stretches))
        if not stretches or not all(stretch.is_counted for stretch in stretches):
            size = max(size or _UNSEEN_ROWS, entry.count or limit or 0)
            is_known = is_known and bool(entry.count or limit)
        sizes.append(size)
    shares = quotas(entries, sizes, limit)
    if is_known:
        return shares, sum(shares)
    return shares, None


def sample_of(task: PlannedTask, plan: Plan) -> PromptSample:
    """The sample of what the task itself reads. Of another task's output, nothing is seen."""
    data = task.value(prompts_option(task))
    if not data:
        return PromptSample([], None, [], [])
    entries = sources_of(data, task.value("data_split"), task.value("column"))
    limit = task.value("num_samples") or task.value("data.num_samples")
    paths = [_local_path(entry.source, task, plan) for entry in entries]
    local = [number for number, path in enumerate(paths) if path]
    windows = max(_WINDOWS // max(len(local), 1), _LEAST_WINDOWS)
    memory = _memory_of(plan)
    sources = [_Source([])] * len(entries)
    for number in local[:_MOST_SOURCES]:
        key = (Path(str(paths[number])), entries[number], windows)
        if key not in memory.sources:
            memory.sources[key] = _source(*key)
        sources[number] = memory.sources[key]
    found = _stretches(sources, memory.stretches)
    shares, rows = _shares(entries, found, limit)

    weighted, faults = [], []
    for entry, stretches, share in zip(entries, found, shares, strict=True):
        if stretches and not any(stretch.sampled for stretch in stretches):
            problems = (stretch.problem for stretch in stretches if stretch.problem)
            faults.append(next(problems, f"{entry.source} holds no rows"))
        if limit and not is_mix(data):
            stretches = _first(stretches, limit)
        whole = sum(stretch.rows for stretch in stretches)
        for stretch in stretches:
            for lengths in stretch.sampled:
                weight = stretch.rows / len(stretch.sampled) / whole
                weighted.append((weight * share / max(sum(shares), 1), lengths))
    unseen = [entries[number].source for number in local if not found[number]]
    return PromptSample(weighted, rows, faults, unseen)
