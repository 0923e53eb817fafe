"""A diagnosis in words, for the terminal and the report, and as JSON."""

from dataclasses import asdict
from typing import Any

from ..triage.diagnosis import Diagnosis
from ..triage.mends import FILL_IN
from .output import Output, command_line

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
    said = [task.record.name + f" ({task.record.step})" * bool(task.record.step)] if task else []
    said += [f"element {diagnosis.element}"] if task and len(task.elements) > 1 else []
    return said + ([f"rank {rank}"] if rank is not None else [])


def verdict_lines(diagnosis: Diagnosis, run: str | None) -> list[str]:
    """The first is the headline."""
    case, mode = diagnosis.case, diagnosis.case.mode
    title = "No known failure mode fits; these are the likeliest lines"
    title = mode.title + " (probably)" * (not case.sure) if mode else title
    lines = [f"cause[{case.cause}]: {title}"]
    lines += [f"  in {', '.join(place)}"] if (place := _place(diagnosis)) else []
    if case.evidence:
        first = case.evidence[0]
        lines.append(f"  {first.file}" + f":{first.line}" * bool(first.line))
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
    if command := _command(diagnosis, run):
        lead = "To mend it" if any("=" in word for word in diagnosis.resume or ()) else "To go on"
        lines += [f"{lead}{f', fill in {FILL_IN}' * (FILL_IN in command)}:", f"  {command}"]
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
        "fix": diagnosis.fix + f" Then run: {command}" * bool(command),
        "retry": diagnosis.retry,
        "sure": bool(case.mode and case.sure),
        "element": diagnosis.element,
        "rank": case.rank,
        "groups": [{"cause": g.cause, "elements": str(g.elements)} for g in diagnosis.groups],
        "consequences": list(diagnosis.consequences),
        "command": command,
        "overrides": diagnosis.resume or [],
    }
