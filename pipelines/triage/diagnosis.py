"""The first cause of a run's failure: its earliest failed task, and that task's first element."""

import math
import re
from dataclasses import dataclass, field, replace

from common.failures.catalogue import modes
from slurm_factory import paths
from slurm_factory.arrays import Array

from ..runs.elements import Element
from ..runs.run import Run
from ..runs.status import RunStatus, TaskStatus
from .evidence import Case, Evidence, case_of_element, verdicts
from .fixes.table import overrides_for

_NO_FIX = "No known failure mode fits. Start from the first line of the evidence."
_FULL_KB, _NAMED_FILES = 64, 4


@dataclass(frozen=True)
class Group:
    """Elements of one task that ended alike."""

    cause: str
    elements: Array


@dataclass(frozen=True)
class Diagnosis:
    """Why a run failed: the cause, where it struck first, and how to go on."""

    case: Case
    task: TaskStatus | None = None
    element: int | None = None
    groups: list[Group] = field(default_factory=list)
    consequences: dict[str, str] = field(default_factory=dict)
    """By later task: how it ended."""
    resume: list[str] | None = None
    """What to give `resume` after the run's folder.

    None if there is nothing to resume, or if the run would only fail again as it is.
    """
    awaits_fix: bool = False
    """Whether the run can go on once the user has changed something that no proposal knows."""
    unread: int = 0
    """Elements that stopped later, and whose logs were not read."""

    @property
    def fix(self) -> str:
        if self.case.mode:
            return self.case.mode.fix
        if self.case.evidence:
            return _NO_FIX
        return ""

    @property
    def retry(self) -> bool:
        """Whether an unchanged retry may help."""
        return self.case.mode is not None and self.case.mode.retry != "never"


def _stopped(task: TaskStatus) -> list[Element]:
    return [element for element in task.elements if element.state in ("failed", "cancelled")]


def _first_task(tasks: list[TaskStatus]) -> TaskStatus | None:
    """The earliest task that stopped.

    The chain went on after a partial task, so such a task counts only if no other stopped.
    """
    stopped = [task for task in tasks if task.state != "skipped" and _stopped(task)]
    return min(stopped, key=lambda task: task.state == "partial", default=None)


def _end_time(element: Element, end_files: dict[str, bytes]) -> float:
    """When the element ended, by its node's clock. Infinity if it left no record."""
    name = element.log.replace(paths.LOGS, paths.STATE, 1).removesuffix("log") + "ended"
    text = end_files.get(name, b"")
    # bash writes the decimal mark of the job's locale.
    if re.fullmatch(rb"\d+([.,]\d+)?\n", text):
        return float(text.replace(b",", b"."))
    return math.inf


def _in_order_of_failing(run: Run, task: TaskStatus) -> list[Element]:
    end_files = run.site.read(run.folder, [f"{paths.STATE}/{task.record.name}.*.ended"])

    def key(element: Element) -> tuple[bool, bool, float]:
        return element.state != "failed", not element.started, _end_time(element, end_files)

    return sorted(_stopped(task), key=key)


def cases_of(run: Run, task: TaskStatus, most: int | None = None) -> list[tuple[Element, Case]]:
    """The cause of each element that did not succeed, in the order in which they failed."""
    elements = _in_order_of_failing(run, task)[:most]
    by_log = verdicts(run, [element.log for element in elements])
    return [(element, case_of_element(run, element, by_log[element.log])) for element in elements]


def _groups(cases: list[tuple[Element, Case]]) -> list[Group]:
    """Group elements by cause, and those of an unknown cause by the wording of their error."""
    alike: dict[tuple[str, str], list[int]] = {}
    for element, case in cases:
        wording = ""
        if case.mode is None:
            wording = re.sub(r"[\d\W]+", "", case.evidence[0].text)
        alike.setdefault((case.cause, wording), []).append(element.index)
    groups = []
    for (cause, _), indices in alike.items():
        listed = ",".join(str(index) for index in sorted(indices))
        groups.append(Group(cause, Array.parse(listed)))
    return groups


def _full_disk(run: Run) -> Case | None:
    """Ask `df` whether the run's disk is full, since a full disk takes no error message either."""
    rows = run.site.run(["df", "-Pk", "--", run.folder]).output.splitlines()
    if not rows:
        return None
    free = re.search(r" (\d+) +\d+% ", rows[-1])
    if free is None or int(free[1]) >= _FULL_KB:
        return None
    text = f"its file system has {free[1]} KB free, so the log may be cut short"
    return Case(modes()["disk-full"], [Evidence(run.folder, None, text)], sure=False)


def _unreachable_folder(run: Run, element: Element, case: Case) -> Case | None:
    """Slurm fails a job whose log it cannot open, and tells only the node's own log why."""
    if element.started or element.slurm_state != "FAILED" or len(case.evidence) > 1:
        return None
    text = f"element {element.index} failed, and left no log or mark"
    return Case(modes()["run-folder-unreachable"], [Evidence(run.folder, None, text)], sure=False)


def _with_silent_causes(run: Run, cases: list[tuple[Element, Case]]) -> list[tuple[Element, Case]]:
    """Where a log shows no cause, look for the two causes that keep a log from being written."""
    _, first_case = cases[0]
    full_disk = None
    if first_case.mode is None:
        full_disk = _full_disk(run)
    explained = []
    for element, case in cases:
        if case.mode is None:
            case = full_disk or _unreachable_folder(run, element, case) or case
        explained.append((element, case))
    return explained


def _consequences(run: Run, later_tasks: list[TaskStatus]) -> dict[str, str]:
    endings = {}
    for task in later_tasks:
        if task.state == "skipped" or not _stopped(task):
            continue
        if any(element.state == "failed" for element in task.elements):
            _, case = cases_of(run, task, most=1)[0]
            endings[task.record.name] = f"failed ({case.cause})"
        else:
            endings[task.record.name] = "cancelled"
    return endings


def _of_lost_files(status: RunStatus) -> Diagnosis:
    """For a run in which nothing has failed."""
    for task in status.tasks:
        if task.faults:
            evidence = [Evidence(file.path, None, str(file)) for file in task.faults[:_NAMED_FILES]]
            return Diagnosis(Case(modes()["damaged-output"], evidence), task, resume=[])
    return Diagnosis(Case(None))


def diagnose(status: RunStatus, most_logs: int | None = None) -> Diagnosis:
    """Find the first cause of a run's failure, reading at most `most_logs` logs of its task."""
    run = status.run
    tasks = status.preflight + status.tasks
    task = _first_task(tasks)
    if task is None:
        return _of_lost_files(status)
    cases = _with_silent_causes(run, cases_of(run, task, most_logs))
    element, case = cases[0]
    diagnosis = Diagnosis(
        case,
        task,
        element.index,
        groups=_groups(cases),
        consequences=_consequences(run, tasks[tasks.index(task) + 1 :]),
        unread=len(_stopped(task)) - len(cases),
    )
    if run.record.mode == "rehearsal" or not status.ended:
        return diagnosis
    words = overrides_for(run, task.record.name, element, case)
    if not words and case.mode and case.mode.retry == "never":
        return replace(diagnosis, awaits_fix=True)
    if task.state == "partial":
        words.append("--complete")
    return replace(diagnosis, resume=words)
