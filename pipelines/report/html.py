"""`report.html`: one page that needs no network and no script."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ..runs.outcome import Outcome, command_to_offer
from ..runs.status import RunStatus
from . import charts
from .charts import Chart, Point, line_chart
from .wording import drafted_in_words, headline, method_names, ranking_rows, speed_in_words


def _charts(outcome: Outcome) -> Iterator[Chart | None]:
    history = outcome.history()

    def curve(name: str) -> list[Point]:
        return [(line["step"], line[name]) for line in history if name in line]

    methods, names = {}, method_names(outcome.results)
    if outcome.results:
        methods = outcome.results.methods
    by_position = {
        names.get(name, name): list(enumerate(figures.acceptance_by_position, 1))
        for name, figures in reversed(methods.items())
        if name != "none"
    }
    yield line_chart(
        "Benchmark: acceptance by position", "drafted position", by_position, percent=True
    )
    yield line_chart(
        "Loss", "step", {"training": curve("loss"), "held out": curve("held_out_loss")}
    )
    held_out: dict[str, list[Point]] = {}
    for line in history:
        for position, rate in enumerate(line.get("acceptance_by_position", ()), 1):
            held_out.setdefault(f"position {position}", []).append((line["step"], rate))
    yield line_chart("Held-out acceptance during training", "step", held_out, percent=True)


def render_report(
    status: RunStatus, outcome: Outcome, notes: dict[str, list[str]], verdict: Sequence[str] = ()
) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string(
        Path(__file__).with_name("report.html.j2").read_text("utf-8")
    )
    return template.render(
        status=status,
        record=status.run.record,
        outcome=outcome,
        notes=notes,
        verdict=verdict,
        results=outcome.results,
        headline=headline,
        drafted_in_words=drafted_in_words,
        serve=command_to_offer(outcome, has_failed=not status.has_sound_draft),
        plots=list(filter(None, _charts(outcome))),
        frame=charts,
        names=method_names(outcome.results),
        ranking_rows=ranking_rows,
        speed_in_words=speed_in_words,
    )
