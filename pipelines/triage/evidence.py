"""A cause with the lines that show it, from a log and from what the scheduler says."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from common.failures.catalogue import UNKNOWN, Mode, mode_of_state
from common.failures.lines import Weight
from common.failures.sieve import Line
from common.failures.verdict import Verdict, read_log
from slurm_factory import paths

from ..recipe.secrets import secrets_in
from ..runs.elements import Element
from ..runs.run import Run
from .kept import keep, kept

_WIDEST = 600
_NAMED_LOGS = 100
_LARGE_BYTES, _BATCH_BYTES = 2**18, 16 * 2**20
# What `element.sh` leaves in an exit file, as the state that Slurm has for it.
_STATE_OF_REASON = {"time limit": "TIMEOUT", "preempted": "PREEMPTED", "requeued": "REQUEUED"}


@dataclass(frozen=True)
class Evidence:
    """A line of a log, or without a `line` something that Slurm or the file system says."""

    file: str
    line: int | None
    text: str


@dataclass(frozen=True)
class Case:
    """A cause and its evidence. It is not `sure` if the evidence is only a symptom."""

    mode: Mode | None
    evidence: list[Evidence] = field(default_factory=list)
    sure: bool = True
    rank: int | None = None

    @property
    def cause(self) -> str:
        if self.mode:
            return self.mode.id
        return UNKNOWN


def _quoted(file: str, line: Line) -> Evidence:
    """A log's line as it may be shown: without secrets, and of bounded width."""
    text = line.text
    for secret in secrets_in(text):
        text = text.replace(secret.value, "***")
    if len(text) > _WIDEST:
        text = f"{text[: _WIDEST - 200]} … {text[-200:]}"
    return Evidence(file, line.number, text)


def case_of_log(verdict: Verdict, file: str) -> Case:
    evidence = [_quoted(file, clue.line) for clue in verdict.clues]
    return Case(verdict.mode, evidence, verdict.is_sure, verdict.rank)


def _mode_of_ending(element: Element) -> Mode | None:
    """The mode that Slurm's state, or the element's exit file, shows without any log."""
    if element.state == "cancelled":
        return mode_of_state("CANCELLED")
    recorded_state = _STATE_OF_REASON.get(element.reason, "")
    return mode_of_state(element.slurm_state) or mode_of_state(recorded_state)


def _log_decides(verdict: Verdict, ending: Mode) -> bool:
    """Whether the log's cause wins over the way in which the job ended.

    A job that hangs after an error sits out its time, or is cancelled.
    """
    if verdict.mode is None or ending.id in verdict.mode.yields_to:
        return False
    return verdict.mode.id == ending.id or verdict.clues[0].weight <= Weight.SIGN


def case_of_element(run: Run, element: Element, verdict: Verdict) -> Case:
    """The cause of an element's failure, from its log's verdict and the way in which it ended."""
    log = f"{run.folder}/{element.log}"
    text = f"element {element.index} {element.state}"
    if element.reason:
        text += f" ({element.reason})"
    state = Evidence(log if element.started else run.folder, None, text)
    ending = _mode_of_ending(element)
    if ending and not _log_decides(verdict, ending):
        return Case(ending, [state])
    case = case_of_log(verdict, log)
    if ending:
        return replace(case, sure=True)
    if case.mode or (verdict.clues and verdict.clues[0].weight < Weight.ECHO):
        return case
    last_lines = [_quoted(log, line) for line in verdict.last_lines]
    return Case(None, [state, *last_lines])


def _ranges(run: Run, log: str, size: int) -> Iterator[bytes]:
    for start in range(0, size, _BATCH_BYTES):
        yield run.site.read_range(f"{run.folder}/{log}", start, _BATCH_BYTES)


def _verdict_on_large(run: Run, log: str, size: int) -> Verdict:
    verdict = kept(run, log, size)
    if verdict is None:
        verdict = read_log(_ranges(run, log, size))
        keep(run, log, size, verdict)
    return verdict


def _batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    """Group logs so that each group can be held in memory."""
    batch: list[str] = []
    held = 0
    for log, size in sizes.items():
        if held + size > _BATCH_BYTES:
            yield batch
            batch, held = [], 0
        batch.append(log)
        held += size
    if batch:
        yield batch


def verdicts(run: Run, logs: list[str]) -> dict[str, Verdict]:
    """The verdict on each log. Small logs are read in batches, since each read may cross ssh."""
    patterns = logs
    if len(logs) > _NAMED_LOGS:
        patterns = [f"{paths.LOGS}/*"]
    sizes = run.site.sizes(run.folder, patterns)
    found = dict.fromkeys(logs, read_log([]))
    small = {}
    for log in logs:
        size = sizes.get(log, 0)
        if size > _LARGE_BYTES:
            found[log] = _verdict_on_large(run, log, size)
        elif size:
            small[log] = size
    for batch in _batches(small):
        for log, text in run.site.read(run.folder, batch).items():
            found[log] = read_log([text])
    return found
