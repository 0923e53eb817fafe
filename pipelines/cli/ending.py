"""What is said when a run has ended: its figures, or the end of the log that failed."""

from contextlib import suppress
from typing import Any

from slurm_factory import paths
from slurm_factory.errors import SiteError

from ..runs.notes import notes_on
from ..runs.outcome import read_outcome, speed_in_words
from ..runs.report import METHOD_NAMES, render_report
from ..runs.status import RunStatus
from .output import Output, command_line
from .tables import COLOURS

_TAIL_BYTES = 16_000
_TAIL_LINES = 12


def _show_results(results: dict[str, Any], output: Output) -> None:
    output.say("{prompts} prompts, {draft_length} drafted tokens, on {hardware}:".format(**results))
    for name, method in results["methods"].items():
        line = f"  {METHOD_NAMES.get(name, name):15}{method['tokens_per_s']:8.1f} tokens/s"
        if name != "none":
            low, high = method["acceptance_length_ci95"]
            line += (
                f"  acceptance length {method['acceptance_length']:.2f} ({low:.2f} to {high:.2f})"
            )
        output.say(line)
    if draft := results["methods"].get("draft"):
        output.say(f"The draft decodes at {speed_in_words(draft['speedup'])}.")
        output.say(
            f"Its output equals the target's on {draft['identical_to_target']:.0%} of the prompts."
        )


def _show_failure(status: RunStatus, output: Output) -> None:
    run = status.run
    if failure := status.first_failure():
        task, element = failure
        log = f"{run.folder}/{element.log}"
        output.say(
            f"{task.record.name} failed ({element.reason or 'see its log'}): {log}", "bold red"
        )
        if size := run.site.sizes(run.folder, [element.log]).get(element.log):
            tail = run.site.read_range(log, max(size - _TAIL_BYTES, 0), _TAIL_BYTES)
            for line in tail.decode(errors="replace").splitlines()[-_TAIL_LINES:]:
                output.say(f"  {line[:1000]}")
    if run.record.mode != "rehearsal":
        output.say(f"To go on: {command_line('resume', str(run.home))}")


def show_ending(status: RunStatus, output: Output) -> None:
    run, outcome = status.run, read_outcome(status.run)
    output.say(f"\n{run.record.job_name}: {status.state}", COLOURS.get(status.state, "bold"))
    notes = notes_on(status, outcome)
    for title, lines in notes.items():
        output.say("\n  - ".join([f"{title}:", *lines]))
    if outcome.results and run.record.mode == "run":
        _show_results(outcome.results, output)
    if outcome.serve:
        output.say(f"To serve it:\n  {outcome.serve}")
    # Someone else's run may be read-only.
    with suppress(OSError, SiteError):
        run.write({paths.REPORT: render_report(status, outcome, notes).encode(errors="replace")})
        output.say(f"Report: {run.home / paths.REPORT}")
    if status.exit_status:
        _show_failure(status, output)
