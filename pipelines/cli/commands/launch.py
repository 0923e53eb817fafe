"""`--yaml RECIPE`: check it, and unless this is a dry run, submit it and follow it."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ...bundled import find_file
from ...checks.review import Review, destination_of, review_file
from ...findings import CommandError
from ...recipe.nodes import to_yaml
from ..output import Output
from ..render.review import show_review


def _recipes(names: list[str]) -> list[str]:
    files = []
    for name in names:
        path = find_file(name, ["."])
        if path is None or not path.is_dir():
            files.append(name)
            continue
        inside = sorted(p for p in path.rglob("*") if p.suffix.lower() in (".yaml", ".yml"))
        if not inside:
            raise CommandError(f"{name} holds no recipe")
        files += [str(Path(name, file.relative_to(path))) for file in inside]
    return files


def _review(file: str | None, arguments: Namespace, output: Output) -> Review:
    place = partial(destination_of, executor=arguments.executor or "slurm")
    if file and not arguments.source:
        return review_file(file, arguments.overrides, arguments.cluster, place)
    from ..launching import request_of, review_aloud

    return review_aloud(request_of(file, arguments, output), place, output)[0]


def dry_run(files: Sequence[str | None], arguments: Namespace, output: Output) -> int:
    ok = True
    for file in files:
        review = _review(file, arguments, output)
        review.strict = arguments.strict
        if arguments.to_yaml and review.plan:
            Path(arguments.to_yaml).write_text(to_yaml(review.plan.recipe.layers.root), "utf-8")
        chain = arguments.verbose or (len(files) == 1 and arguments.dryrun)
        show_review(review, output, chain, arguments.verbose)
        ok &= review.ok
    if ok:
        return 0
    return 2


def run(arguments: Namespace, output: Output) -> int:
    files, rehearses = _recipes(arguments.words), arguments.rehearse
    plans_only = bool(arguments.dryrun or arguments.to_yaml)
    if plans_only + rehearses + arguments.trial > 1:
        raise CommandError("choose one of --dryrun, --rehearse and --trial")
    if arguments.source and (rehearses or arguments.trial):
        raise CommandError("--from is for a full run, or its dry run")
    if not (files or arguments.source):
        raise CommandError("give a recipe with --yaml, or a run with --from. See --help")
    if len(files) > 1 and (arguments.to_yaml or not (plans_only or rehearses)):
        raise CommandError(
            f"give one recipe, not {len(files)}; --dryrun and --rehearse take several"
        )
    if plans_only:
        return dry_run(files or [None], arguments, output)
    # A dry run need not pay for these imports.
    from ..launching import rehearse, start

    if rehearses:
        return rehearse(files, arguments, output)
    return start(next(iter(files), None), arguments, output)
