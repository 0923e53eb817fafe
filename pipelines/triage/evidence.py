"""A cause with the lines that show it, from a log and from what the scheduler says."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from common.failures.catalogue import UNKNOWN, Mode, mode_of_state
from common.failures.lines import Weight
from common.failures.verdict import Verdict, read_log
from slurm_factory import paths

from ..recipe.secrets import secrets_in
from ..runs.elements import Element
from ..runs.run import Run

_WIDEST = 600
_NAMED_LOGS = 100
_BATCH_BYTES = 16 * 2**20
# What `element.sh` leaves in an exit file, as the state that Slurm has for it.
_STATE_OF_REASON = {"time limit": "TIMEOUT", "preempted": "PREEMPTED", "requeued": "REQUEUED"}


@dataclass(frozen=True)
class Evidence:
    file: str
    line: int | None
    text: str


@dataclass(frozen=True)
class Case:
    mode: Mode | None
    evidence: list[Evidence] = field(default_factory=list)
    sure: bool = True
    rank: int | None = None

    @property
    def cause(self) -> str:
        return self.mode.id if self.mode else UNKNOWN


def _shown(text: str) -> str:
    for secret in secrets_in(text):
        text = text.replace(secret.value, "***")
    if len(text) <= _WIDEST:
        return text
    return f"{text[: _WIDEST - 200]} … {text[-200:]}"


def case_of_log(verdict: Verdict, file: str) -> Case:
    evidence = [Evidence(file, c.line.number, _shown(c.line.text)) for c in verdict.clues]
    return Case(verdict.mode, evidence, verdict.is_sure, verdict.rank)


def _log_decides(verdict: Verdict, ending: Mode) -> bool:
    """A job that hangs after an error sits out its time, or is cancelled."""
    if verdict.mode is None or ending.id in verdict.mode.yields_to:
        return False
    return verdict.mode is ending or verdict.clues[0].weight <= Weight.SIGN


def case_of_element(run: Run, element: Element, verdict: Verdict) -> Case:
    log = f"{run.folder}/{element.log}"
    case = case_of_log(verdict, log)
    state = "CANCELLED" if element.state == "cancelled" else element.slurm_state
    ending = mode_of_state(state) or mode_of_state(_STATE_OF_REASON.get(element.reason, ""))
    said = f"element {element.index} {element.state}"
    if element.reason:
        said += f" ({element.reason})"
    told = Evidence(log if element.started else run.folder, None, said)
    if ending and not _log_decides(verdict, ending):
        return Case(ending, [told])
    if case.mode or (verdict.clues and verdict.clues[0].weight < Weight.ECHO):
        return replace(case, sure=case.sure or bool(ending))
    last = [Evidence(log, line.number, _shown(line.text)) for line in verdict.last_lines]
    return Case(None, [told, *last])


def _ranges(run: Run, log: str, size: int) -> Iterator[bytes]:
    for start in range(0, size, _BATCH_BYTES):
        yield run.site.read_range(f"{run.folder}/{log}", start, _BATCH_BYTES)


def verdicts(run: Run, logs: list[str]) -> dict[str, Verdict]:
    """Small logs come in batches, since each read may cross ssh."""
    sizes = run.site.sizes(run.folder, logs if len(logs) <= _NAMED_LOGS else [f"{paths.LOGS}/*"])
    found = dict.fromkeys(logs, read_log([]))
    batches: list[list[str]] = [[]]
    held = 0
    for log in filter(sizes.get, logs):
        if sizes[log] > _BATCH_BYTES:
            found[log] = read_log(_ranges(run, log, sizes[log]))
            continue
        held += sizes[log]
        if held > _BATCH_BYTES:
            batches.append([])
            held = sizes[log]
        batches[-1].append(log)
    for batch in filter(None, batches):
        found |= {log: read_log([text]) for log, text in run.site.read(run.folder, batch).items()}
    return found
