"""A diagnosis in words, for the terminal and the report, and as JSON."""

from dataclasses import asdict
from typing import Any

from ...triage.diagnosis import Diagnosis
from ...triage.fixes import FILL_IN
from ..output import Output, command_line

_RETRY = {
    "never": "an unchanged retry does not help",
    "manual": "an unchanged retry may help",
    "automatic": "an unchanged retry may help",
}


def _command(diagnosis: Diagnosis, run: str | None) -> str | None:
    if run is None or diagnosis.resume is None:
        return None
    return command_line("resume", run, *diagnosis.resume)


def _place(diagnosis: Diagnosis) -> list[str]:
    task, rank = diagnosis.task, diagnosis.case.rank
    said = []
    if task:
        name, step = task.record.name, task.record.step
        said.append(f"{name} ({step})" if step else name)
        if len(task.elements) > 1:
            said.append(f"element {diagnosis.element}")
    if rank is not None:
        said.append(f"rank {rank}")
    return said


def verdict_lines(diagnosis: Diagnosis, run: str | None) -> list[str]:
    """The first is the headline."""
    case, mode = diagnosis.case, diagnosis.case.mode
    title = "No known failure mode fits; these are the likeliest lines"
    if mode:
        title = mode.title if case.sure else f"{mode.title} (probably)"
    lines = [f"cause[{case.cause}]: {title}"]
    place = _place(diagnosis)
    if place:
        lines.append(f"  in {', '.join(place)}")
    if case.evidence:
        first = case.evidence[0]
        lines.append(f"  {first.file}:{first.line}" if first.line else f"  {first.file}")
    lines += [f"  {evidence.line or '':>6} │ {evidence.text}" for evidence in case.evidence]
    if len(diagnosis.groups) > 1 or any(len(g.elements.indices) > 1 for g in diagnosis.groups):
        groups = (f"{group.elements} {group.cause}" for group in diagnosis.groups)
        lines.append(f"  elements: {'; '.join(groups)}")
    if diagnosis.unread:
        lines.append(f"  {diagnosis.unread} more elements stopped; `triage` reads their logs too")
    if diagnosis.consequences:
        later = (f"{name} {ending}" for name, ending in diagnosis.consequences.items())
        lines.append(f"  consequences: {', '.join(later)}")
    if mode:
        lines += [f"  why: {mode.cause}", f"  retry: {_RETRY[mode.retry]}", f"  fix: {mode.fix}"]
    command = _command(diagnosis, run)
    if command:
        lead = "To fix it" if any("=" in word for word in diagnosis.resume or ()) else "To go on"
        if FILL_IN in command:
            lead += f", fill in {FILL_IN}"
        lines += [f"{lead}:", f"  {command}"]
    return lines


def show_verdict(lines: list[str], output: Output) -> None:
    output.say(lines[0], "bold red")
    output.say("\n".join(lines[1:]))


def verdict_json(diagnosis: Diagnosis, run: str | None) -> dict[str, Any]:
    case, command = diagnosis.case, _command(diagnosis, run)
    return {
        "cause": case.cause,
        "task": diagnosis.task.record.name if diagnosis.task else None,
        "evidence": [asdict(evidence) for evidence in case.evidence],
        "fix": f"{diagnosis.fix} Then run: {command}" if command else diagnosis.fix,
        "retry": diagnosis.retry,
        "sure": bool(case.mode and case.sure),
        "element": diagnosis.element,
        "rank": case.rank,
        "groups": [{"cause": g.cause, "elements": str(g.elements)} for g in diagnosis.groups],
        "consequences": list(diagnosis.consequences),
        "command": command,
        "overrides": diagnosis.resume or [],
    }
