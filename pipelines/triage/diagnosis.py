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
from .fixes import overrides_for

_NO_FIX = "No known failure mode fits. Start from the first line of the evidence."
_FULL_KB = 64


@dataclass(frozen=True)
class Group:
    """Elements of one task that ended alike."""

    cause: str
    elements: Array


@dataclass(frozen=True)
class Diagnosis:
    case: Case
    task: TaskStatus | None = None
    element: int | None = None
    groups: list[Group] = field(default_factory=list)
    consequences: dict[str, str] = field(default_factory=dict)
    """By later task: how it ended."""
    resume: list[str] | None = None
    """What to give `resume` after the run's folder. None if there is nothing to resume."""
    unread: int = 0
    """Elements that stopped later, and whose logs were not read."""

    @property
    def fix(self) -> str:
        if self.case.mode:
            return self.case.mode.fix
        return _NO_FIX if self.case.evidence else ""

    @property
    def retry(self) -> bool:
        return self.case.mode is not None and self.case.mode.retry != "never"


def _stopped(task: TaskStatus) -> list[Element]:
    return [element for element in task.elements if element.state in ("failed", "cancelled")]


def _first_task(tasks: list[TaskStatus]) -> TaskStatus | None:
    """The chain went on after a partial task, so that one is not why a later one failed."""
    stopped = [task for task in tasks if task.state != "skipped" and _stopped(task)]
    return min(stopped, key=lambda task: task.state == "partial", default=None)


def _in_order_of_failing(run: Run, task: TaskStatus) -> list[Element]:
    ended = run.site.read(run.folder, [f"{paths.STATE}/{task.record.name}.*.ended"])

    def key(element: Element) -> tuple[bool, bool, float]:
        name = element.log.replace(paths.LOGS, paths.STATE, 1).removesuffix("log") + "ended"
        # bash writes the decimal mark of the job's locale.
        time = re.fullmatch(rb"(\d+)(?:[.,](\d+))?\n", ended.get(name, b""))
        seconds = float(time[1] + b"." + (time[2] or b"0")) if time else math.inf
        return element.state != "failed", not element.started, seconds

    return sorted(_stopped(task), key=key)


def cases_of(run: Run, task: TaskStatus, most: int | None = None) -> list[tuple[Element, Case]]:
    """Of the elements that did not succeed, the first to fail first."""
    elements = _in_order_of_failing(run, task)[:most]
    read = verdicts(run, [element.log for element in elements])
    return [(element, case_of_element(run, element, read[element.log])) for element in elements]


def _groups(cases: list[tuple[Element, Case]]) -> list[Group]:
    alike: dict[tuple[str, str], list[int]] = {}
    for element, case in cases:
        wording = "" if case.mode else re.sub(r"[\d\W]+", "", case.evidence[0].text)
        alike.setdefault((case.cause, wording), []).append(element.index)
    return [
        Group(cause, Array.parse(",".join(map(str, sorted(indices)))))
        for (cause, _), indices in alike.items()
    ]


def _full_disk(run: Run) -> Case | None:
    """A disk that is full takes no error message either."""
    rows = run.site.run(["df", "-Pk", "--", run.folder]).output.splitlines()
    free = re.search(r" (\d+) +\d+% ", rows[-1]) if rows else None
    if free and int(free[1]) < _FULL_KB:
        said = f"its file system has {free[1]} KB free, so the log may be cut short"
        return Case(modes()["disk-full"], [Evidence(run.folder, None, said)], sure=False)
    return None


def _unreachable(run: Run, element: Element, case: Case) -> Case:
    """Slurm fails a job whose log it cannot open, and tells only the node's own log why."""
    if case.mode or element.started or element.slurm_state != "FAILED" or len(case.evidence) > 1:
        return case
    said = Evidence(run.folder, None, f"element {element.index} failed, and left no log or mark")
    return Case(modes()["run-folder-unreachable"], [said], sure=False)


def _consequence(run: Run, task: TaskStatus) -> str:
    if not any(element.state == "failed" for element in task.elements):
        return "cancelled"
    return f"failed ({cases_of(run, task, 1)[0][1].cause})"


def diagnose(status: RunStatus, most_logs: int | None = None) -> Diagnosis:
    run, tasks = status.run, status.preflight + status.tasks
    task = _first_task(tasks)
    if task is None:
        return Diagnosis(Case(None))
    cases = cases_of(run, task, most_logs)
    if cases[0][1].mode is None and (full := _full_disk(run)):
        cases = [(element, case if case.mode else full) for element, case in cases]
    cases = [(element, _unreachable(run, element, case)) for element, case in cases]
    element, case = cases[0]
    later = [other for other in tasks[tasks.index(task) + 1 :] if other.state != "skipped"]
    diagnosis = Diagnosis(
        case,
        task,
        element.index,
        _groups(cases),
        {other.record.name: _consequence(run, other) for other in later if _stopped(other)},
        unread=len(_stopped(task)) - len(cases),
    )
    if run.record.mode == "rehearsal" or not status.ended:
        return diagnosis
    words = overrides_for(run, task.record.name, element, case)
    if task.state == "partial":
        words.append("--complete")
    return replace(diagnosis, resume=words)
