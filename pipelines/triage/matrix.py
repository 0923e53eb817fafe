"""Models by stage: the best evidence that there is for each."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from common.failures.catalogue import STAGES

from ..review import destination_of, review_file
from .outcomes import Outcome
from .recording import algorithm_of, model_of

_LEVELS = ("rehearsal", "trial", "run")


@dataclass
class Row:
    recipe: str | None = None
    """Relative to the folder of TRIAGE.md."""
    checked: set[str] = field(default_factory=set)
    best: dict[str, Outcome] = field(default_factory=dict)


def _strength(outcome: Outcome) -> tuple[int, bool, str]:
    """On real weights, a success shows that it can be done. Of rehearsals, the latest counts."""
    real = outcome.level != "rehearsal"
    return _LEVELS.index(outcome.level), real and outcome.cause is None, outcome.date


def rows(root: Path, outcomes: list[Outcome]) -> dict[tuple[str, str], Row]:
    """By model and algorithm. Each recipe under `examples/` gets its dry run now."""
    found: dict[tuple[str, str], Row] = defaultdict(Row)
    # By stem, so that a model's own recipe comes before its variants.
    for path in sorted(root.glob("examples/**/*.yaml"), key=lambda path: (path.stem, path)):
        review = review_file(str(path), (), None, lambda recipe: destination_of(recipe, "slurm"))
        if review.plan and (model := model_of(review.plan)):
            row = found[model, algorithm_of(review.plan)]
            row.recipe = row.recipe or path.relative_to(root).as_posix()
            row.checked |= {t.step_name for t in review.plan.active if review.ok} & set(STAGES)
    for outcome in sorted(outcomes, key=_strength):
        found[outcome.model, outcome.algorithm].best[outcome.stage] = outcome
    return dict(sorted(found.items(), key=lambda item: (item[0][0].lower(), item[0][1])))
