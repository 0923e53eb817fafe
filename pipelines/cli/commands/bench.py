"""`bench MODEL DRAFT...`: measure drafts side by side, as a run of the template `bench`."""

import json
import os
from argparse import Namespace

from common.formats.results import DRAFT, OTHER_DRAFTS

from ...bundled import TEMPLATES
from ...findings import CommandError, RecipeError
from ...recipe.cluster import read_site
from ...recipe.layers import read_layers
from ...recipe.recipe import Recipe, resolve
from ...recipe.starter import cluster_variables, model_block, vllm_args
from ...runs.start import RunRequest, choose_executor
from ..launching import start
from ..naming import named_draft, named_model, node_of, profile_of
from ..output import Output
from .launch import dry_run

_TEMPLATE = str(TEMPLATES / "bench.yaml")
_VARIABLES = (DRAFT, *OTHER_DRAFTS)


def _overrides(values: dict[str, object]) -> list[str]:
    """As JSON, so that a path is never read as YAML of another type."""
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def _as_asked(arguments: Namespace) -> Recipe | None:
    """The template with only the user's overrides. None if the review will show faults."""
    overrides = ["pipeline.global_vars={hf_model: '', draft: ''}", *arguments.overrides]
    try:
        layers = read_layers(_TEMPLATE, overrides, [])
        return resolve(
            _TEMPLATE, layers, read_site(arguments.cluster, os.environ, []), os.environ, []
        )
    except RecipeError:
        return None


def _drafts(words: list[str], is_on_slurm: bool) -> dict[str, str]:
    """By variable."""
    if not 1 <= len(words) <= len(_VARIABLES):
        raise CommandError(f"name a model and 1 to {len(_VARIABLES)} drafts: bench MODEL DRAFT...")
    drafts = [named_draft(word, may_be_remote=is_on_slurm) for word in words]
    for number, draft in enumerate(drafts):
        if draft in drafts[:number]:
            raise CommandError(f"the draft {draft} is named twice")
    return dict(zip(_VARIABLES, drafts, strict=False))


def run(arguments: Namespace, output: Output) -> int:
    profile, asked = profile_of(arguments.cluster, output), _as_asked(arguments)
    request = RunRequest(_TEMPLATE, cluster=arguments.cluster, executor=arguments.executor)
    is_on_slurm = asked is not None and choose_executor(request, asked)[0] == "slurm"
    drafts = _drafts(arguments.words[1:], is_on_slurm)
    model, node = named_model(arguments.words[0], profile), node_of(profile)

    variables: dict[str, object] = {"hf_model": model.path, **model.of_adapter, **drafts}
    values: dict[str, object] = {"job_name": f"{model.name}_bench", "model": model_block(model)}
    if is_on_slurm:
        variables |= cluster_variables(model, node)
        values["pipeline.engine_args"] = vllm_args(model, node)
    else:
        variables["engine"] = "hf"
        # A dry run would otherwise plan for Slurm.
        if arguments.dryrun or arguments.to_yaml:
            arguments.executor = "local"
    values["pipeline.global_vars"] = variables
    arguments.overrides = [*_overrides(values), *arguments.overrides]
    if arguments.dryrun or arguments.to_yaml:
        return dry_run([_TEMPLATE], arguments, output)
    return start(_TEMPLATE, arguments, output)
