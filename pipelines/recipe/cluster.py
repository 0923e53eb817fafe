"""The site's settings: a cluster profile, with the `SLURM_*` variables laid over it."""

import os
from collections.abc import Mapping
from pathlib import Path

from common.errors import did_you_mean
from slurm_factory.settings import VARIABLES

from ..findings import COMMAND_LINE, CommandError, Finding, Place, RecipeError
from .merge import merge
from .nodes import Node
from .reader import read_mapping


def profiles_folder(environment: Mapping[str, str]) -> Path:
    """Where a user's own profiles lie."""
    config = environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config, "draftline", "clusters")


def _find(name: str, environment: Mapping[str, str]) -> Path:
    folders = (profiles_folder(environment), Path("clusters"))
    named = {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}
    if os.path.isfile(name):
        return Path(name)
    if name not in named:
        fix = did_you_mean(
            name, named, f"give a file, or put NAME.yaml in {folders[0]} or clusters/"
        )
        at = Place(COMMAND_LINE, 1, f"--cluster {name}")
        raise RecipeError(Finding.error("missing-file", f"no cluster profile {name}", at, fix))
    return named[name]


def read_site(name: str | None, environment: Mapping[str, str], findings: list[Finding]) -> Node:
    site = Node({}, Place("environment"))
    if name:
        path = _find(name, environment)
        site = merge(None, read_mapping(path, str(path), findings))
    given = {}
    for variable, key in VARIABLES.items():
        value = environment.get(variable)
        if value:
            given[key] = Node.string(value, Place("environment", 1, f"{variable}={value}"))
    return Node(site.entries | given, site.at)


def callers_site(name: str | None) -> Node:
    """For a command that has no recipe to report findings in."""
    try:
        return read_site(name, os.environ, [])
    except RecipeError as error:
        first = error.findings[0]
        raise CommandError(
            f"{first.at.file}:{first.at.line}: {first.message}; {first.fix}"
        ) from None
