"""`site`: write a cluster profile from what Slurm says, here or on a login node."""

import os
import re
from argparse import Namespace
from pathlib import Path

from slurm_factory.settings import Profile
from slurm_factory.sites import LocalSite, Site
from slurm_factory.ssh import SshSite
from slurm_factory.survey import survey

from ...findings import COMMAND_LINE, CommandError, Finding, Place
from ...recipe.cluster import callers_site, profiles_folder
from ...recipe.nodes import Node
from ...recipe.validation import validate
from ...site.profile import profile_text, sections_of
from ..output import Output, command_line
from ..render.review import show_findings

_FLAGS = ("host", "user", "port", "identity", "login_setup", "partition", "account", "qos")


def _given(arguments: Namespace, output: Output) -> Profile:
    """What the user has said: by `--cluster`, then by the `SLURM_*` variables, then by flags."""
    site = callers_site(arguments.cluster)
    entries = dict(site.entries)
    for key in _FLAGS:
        value = getattr(arguments, key)
        if value is not None:
            flag = f"--{key.replace('_', '-')} {value}"
            entries[key] = Node.string(value, Place(COMMAND_LINE, 1, flag))
    findings: list[Finding] = []
    profile = validate(Profile, Node(entries, site.at), "", findings)
    if profile is None or findings:
        show_findings(findings, output)
        raise CommandError("no profile was written")
    return profile


def run(arguments: Namespace, output: Output) -> int:
    name = next(iter(arguments.words), None)
    if name is not None and not re.fullmatch(r"\w[\w.-]*", name):
        raise CommandError(f"{name} cannot name a profile. Give a file with -o, a host with --host")
    given = _given(arguments, output)
    site: Site = LocalSite()
    if given.host:
        site = SshSite(given.host, given.user, given.port, given.identity, given.login_setup)
    elif site.run(["env", "scontrol", "--version"]).status:
        raise CommandError("Slurm is not on PATH here. Name a login node with --host")
    found = survey(site)
    sections = sections_of(site, found, given)
    text = profile_text(found, sections)

    name = name or found.config.get("ClusterName", "cluster")
    file = Path(arguments.output or profiles_folder(os.environ) / f"{name}.yaml")
    if file.exists():
        raise CommandError(f"{file} exists; choose another name, or another file with -o")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    check = command_line("--yaml", "RECIPE", "--cluster", arguments.output or name, "--dryrun")
    output.say(f"{text}\nwritten to {file}. Next: {check}")
    entries = [entry for section in sections for entry in section]
    output.data(
        {
            "file": str(file),
            "profile": {entry.key: entry.value for entry in entries if entry.is_known},
            "unknown": [entry.key for entry in entries if not entry.is_known],
            "text": text,
        }
    )
    return 0
