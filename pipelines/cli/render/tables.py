"""A run's tasks, as a table for a terminal and as lines for a log."""

from datetime import timedelta
from typing import TYPE_CHECKING

from ...runs.status import RunStatus, TaskStatus
from ..output import printable

if TYPE_CHECKING:
    from rich.table import Table

COLOURS = {
    "running": "cyan",
    "succeeded": "green",
    "partial": "yellow",
    "failed": "bold red",
    "cancelled": "red",
    "damaged": "red",
}


def _name(task: TaskStatus) -> str:
    return f"{task.record.name} {task.record.step or ''}".strip()


def _details(task: TaskStatus) -> str:
    work, said = task.work, []
    if len(task.elements) > 1:
        done = sum(element.state == "succeeded" for element in task.elements)
        said.append(f"{done}/{len(task.elements)} elements")
    if work:
        said.append(f"{work['done']:,}/{work['total']:,} {work['unit']}")
        if task.counts["prompts_skipped"]:
            said.append(f"{task.counts['prompts_skipped']:,} skipped")
        said += [f"{work['tokens']:,} tokens"] if "tokens" in work else []
        said += [f"loss {work['loss']}"] if "loss" in work else []
    running = [element for element in task.elements if element.state == "running"]
    if running and all(element.progress.get("phase") == "loading" for element in running):
        said.append("loading")
    if work.get("seconds_left") is not None:
        said.append(f"about {timedelta(seconds=work['seconds_left'])} to go")
    said += [f"limit in {element.time_left}" for element in running[:1] if element.time_left]
    return printable(", ".join(filter(None, [*said, task.reason])))


def task_line(task: TaskStatus) -> str:
    return f"{_name(task):14} {task.state:10} {_details(task)}".rstrip()


def status_table(status: RunStatus) -> "Table":
    """Only a terminal pays for importing rich."""
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(no_wrap=True)
    for task in status.preflight + status.tasks:
        work = task.work
        if work:
            share = work["done"] / (work["total"] or 1)
        else:
            share = float(task.state == "succeeded")
        bar = ProgressBar(1, share, width=12, complete_style="cyan", finished_style="green")
        state = Text(task.state, COLOURS.get(task.state, "dim"))
        table.add_row(Text(_name(task)), state, bar, Text(_details(task)))
    return table


def aligned(rows: list[list[str]]) -> str:
    """Never wrapped, so that a run's name can be copied."""
    rows = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
