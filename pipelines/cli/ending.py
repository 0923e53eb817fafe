"""What is said when a run has ended: its figures, or why it failed."""

from contextlib import suppress
from typing import Any

from slurm_factory import paths
from slurm_factory.errors import SiteError

from ..runs.notes import notes_on, revisions_of
from ..runs.outcome import read_outcome, speed_in_words
from ..runs.report import METHOD_NAMES, render_report
from ..runs.status import RunStatus
from ..triage.diagnosis import diagnose
from .output import Output
from .tables import COLOURS
from .verdict import show_verdict, verdict_lines

_MOST_LOGS = 16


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
    for best in results["recommended"] if len(results["sweep"]) > 1 else ():
        said = "With {concurrency} at once, the best draft length is {draft_length}".format(**best)
        output.say(f"{said}: {speed_in_words(best['speedup'])}.")
    for warning in results["warnings"]:
        output.say(f"warning: {warning}", "yellow")


def show_ending(status: RunStatus, output: Output) -> None:
    run, outcome = status.run, read_outcome(status.run)
    output.say(f"\n{run.record.job_name}: {status.state}", COLOURS.get(status.state, "bold"))
    notes = notes_on(status, outcome)
    for title, lines in notes.items():
        output.say("\n  - ".join([f"{title}:", *lines]))
    if outcome.results and run.record.mode == "run":
        _show_results(outcome.results, output)
    for model, commit in revisions_of(run).items():
        output.say(f"{model} is at revision {commit}")
    if outcome.serve:
        output.say(f"To serve it:\n  {outcome.serve}")
    verdict = []
    if status.exit_status:
        verdict = verdict_lines(diagnose(status, _MOST_LOGS), str(run.home))
    report = render_report(status, outcome, notes, [output.masked(line) for line in verdict])
    # Someone else's run may be read-only.
    with suppress(OSError, SiteError):
        run.write({paths.REPORT: report.encode(errors="replace")})
        output.say(f"Report: {run.home / paths.REPORT}")
    if verdict:
        show_verdict(verdict, output)
