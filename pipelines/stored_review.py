"""The review of a run's own recipe, as a resume with some overrides would submit it."""

import os
from collections.abc import Sequence
from dataclasses import replace

from slurm_factory import paths

from .findings import COMMAND_LINE, Finding, Place
from .recipe.layers import Layers, with_overrides
from .recipe.nodes import Node
from .recipe.reader import parse_yaml
from .recipe.recipe import Recipe, resolve
from .review import Review, review
from .runs.destination import Destination, mirror_of
from .runs.run import Run


def review_run(run: Run, overrides: Sequence[str] = ()) -> Review:
    record, file = run.record, f"{run.folder}/{paths.RECIPE}"

    def load(findings: list[Finding]) -> Recipe:
        text = run.site.read(run.folder, [paths.RECIPE]).get(paths.RECIPE, b"").decode()
        text = text.replace(f"{run.moved_from}/", f"{run.folder}/") if run.moved_from else text
        stored = parse_yaml(text, Place(file), findings)
        # Detaching was a wish for that launch alone.
        root = Node({k: v for k, v in stored.entries.items() if k != "detach"}, stored.at)
        layers = Layers(with_overrides(root, overrides, findings), record.bases)
        site = Node.of(record.site, Place(f"{run.folder}/{paths.RECORD}"))
        recipe = resolve(file, layers, site, os.environ | record.variables, findings)
        return replace(recipe, name=record.job_name)

    def place(recipe: Recipe) -> Destination:
        mirror = mirror_of(recipe, remote=run.ssh is not None)
        kept = run.site.sizes(run.folder, [f"{paths.CODE}/{task.name}/*" for task in recipe.tasks])
        return Destination(
            record.executor, run.folder, mirror, run.ssh, record.attempt + 1, set(kept)
        )

    found = review(file, load, place)
    found.findings = [
        f for f in found.findings if f.severity == "error" or f.at.file == COMMAND_LINE
    ]
    return found
