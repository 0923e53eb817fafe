"""TRIAGE.md, from the catalogue, the recipes under `examples/` and the recorded outcomes."""

import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, StrictUndefined

from common.failures.catalogue import STAGES, modes, modes_and_variants

from ..checks.review import destination_of, review_file
from .outcomes import Outcomes, StageOutcome
from .recording import algorithm_of

FILE = "TRIAGE.md"
QUESTIONS = {
    "start": "Never started?",
    "outside": "Ended from outside?",
    "machine": "An error of the node?",
    "load": "Failed while loading?",
    "work": "Failed while working?",
    "check": "Refused by a check?",
}
_WIDTH = 100
_LEVELS = ("rehearsal", "trial", "run")
# Any unusual character, an underscore at the edge of a word, and the colon of a URL.
_MARKUP = re.compile(r"[^\w ./×,:+@-]|(?<![^\W_])_|_(?![^\W_])|:(?=/)")


def _as_text(text: str) -> str:
    """Escape whatever Markdown or HTML would take for markup."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)


def _wrapped(text: str, indent: str = "") -> str:
    """Wrap a paragraph to the page's width, without breaking a code span."""
    kept = re.sub(r"`[^`]*`", lambda span: span[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(
        kept, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def _chart(stage: str | None) -> dict[str, list[str]]:
    """The ids of a stage's own modes, under the question that leads to them.

    With no stage, those of the modes that any stage may show.
    """
    if stage:
        chosen = [mode for mode in modes().values() if stage in mode.stages]
    else:
        chosen = [mode for mode in modes().values() if not mode.stages]
    chart = {}
    for when, question in QUESTIONS.items():
        ids = [mode.id for mode in chosen if mode.when == when]
        if ids:
            chart[question] = ids
    return chart


def render_page(root: Path, outcomes: Outcomes) -> str:
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {
        "text": _as_text,
        "wrapped": _wrapped,
        "url": lambda address: quote(address, safe="/:#?=&%"),
    }
    template = environment.from_string(Path(__file__).with_name(f"{FILE}.j2").read_text("utf-8"))
    return template.render(
        modes=modes(),
        variants=[mode for mode in modes_and_variants() if mode.variant],
        stages=STAGES,
        charts={stage: _chart(stage) for stage in (None, *STAGES)},
        rows=rows(root, outcomes.ours),
        outcomes=outcomes,
    )


@dataclass
class MatrixRow:
    """What is known of one model with one algorithm, stage by stage."""

    recipe: str | None = None
    """Relative to the folder of TRIAGE.md."""
    checked: set[str] = field(default_factory=set)
    best: dict[str, StageOutcome] = field(default_factory=dict)


def _strength(outcome: StageOutcome) -> tuple[int, bool, str]:
    """A key that sorts outcomes from the weakest evidence to the strongest.

    On real weights, a success shows that it can be done. Of rehearsals, the latest counts.
    """
    real = outcome.level != "rehearsal"
    return _LEVELS.index(outcome.level), real and outcome.cause is None, outcome.date


def rows(root: Path, outcomes: list[StageOutcome]) -> dict[tuple[str, str], MatrixRow]:
    """The matrix, by model and algorithm. Each recipe under `examples/` gets its dry run now."""
    found: dict[tuple[str, str], MatrixRow] = defaultdict(MatrixRow)
    # By stem, so that a model's own recipe comes before its variants.
    for path in sorted(root.glob("examples/**/*.yaml"), key=lambda path: (path.stem, path)):
        review = review_file(str(path), (), None, lambda recipe: destination_of(recipe, "slurm"))
        plan = review.plan
        if plan is None or not plan.public_model:
            continue
        row = found[plan.public_model, algorithm_of(plan)]
        if row.recipe is None:
            row.recipe = path.relative_to(root).as_posix()
        if review.ok:
            row.checked |= {task.step_name for task in plan.active} & set(STAGES)
    for outcome in sorted(outcomes, key=_strength):
        found[outcome.model, outcome.algorithm].best[outcome.stage] = outcome
    return dict(sorted(found.items(), key=lambda item: (item[0][0].lower(), item[0][1])))
