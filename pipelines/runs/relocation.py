"""Keep a rehearsal's or a trial's outputs in its own folder, wherever the recipe puts them."""

import os

from common.options.declaration import SCRATCH, Reads, Writes

from .destination import is_under
from .plan import Plan
from .tasks import PlannedTask


class Relocation:
    """A few samples in the full run's folder would make that run refuse it."""

    def __init__(self, plan: Plan) -> None:
        written = [os.path.normpath(path) for task in plan.active for _, path in task.paths(Writes)]
        written += [os.path.normpath(path) for task in plan.active for path in task.caches]
        self._moved = {
            path: path if is_under(path, SCRATCH) else f"{SCRATCH}/moved-{number}"
            for number, path in enumerate(written)
        }

    def of(self, task: PlannedTask) -> dict[str, str]:
        """By option, the new paths of what the task writes, or reads from another task."""
        paths = ((o.name, os.path.normpath(p)) for o, p in task.paths(Reads) + task.paths(Writes))
        return {name: self._moved[path] for name, path in paths if path in self._moved}
