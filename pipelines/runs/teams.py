"""Runs that a group shares: who may write them, and what changes when another person resumes."""

import getpass
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from slurm_factory.errors import SiteError
from slurm_factory.sites import LocalSite, Site
from slurm_factory.ssh import SshSite

from ..recipe.nodes import Node


@contextmanager
def sharing(group_writable: bool) -> Iterator[None]:
    """For what this process, and any job that it starts, creates on this machine.

    Whoever can write a run can run code as its user, so a loose umask does not share one.
    """
    before = os.umask(0o022)
    if group_writable:
        os.umask(before & ~0o070 | 0o002)
    else:
        os.umask(before | 0o022)
    try:
        yield
    finally:
        os.umask(before)


def share_folder(site: Site, folder: str, group_writable: bool, group: str | None) -> None:
    """Make it. With the set-group bit, all that appears in it later belongs to its group."""
    site.write(folder, {}, ["."])
    if not group_writable or site.run(["test", "-O", folder]).status:
        return
    for command in (*([["chgrp", "--", group]] if group else []), ["chmod", "g+rwxs"]):
        result = site.run([*command, folder])
        if result.status:
            raise SiteError(f"cannot share {folder} with the group: {result.errors}")


PERSONAL = ("account", "mail_user", "user", "identity")


def caller(ssh: SshSite | None) -> str:
    """Their name on the site."""
    if ssh:
        return ssh.user or ssh.run(["id", "-un"]).output.strip()
    try:
        import pwd

        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return getpass.getuser()


def is_open_to_others(ssh: SshSite | None, paths: Sequence[str], depth: int) -> bool:
    """Whether another user owns or may write one of the paths, or anything `depth` below them."""
    site: Site = ssh or LocalSite()
    # A group of the user's own name has nobody else in it.
    code = """
        group=(-perm -020)
        if [[ $(id -gn) == "$(id -un)" ]]; then group+=(! -group "$(id -g)"); fi
        find "${@:2}" -maxdepth "$1" \\( ! -user "$UID" -o \\
            ! -type l \\( -perm -002 -o "${group[@]}" \\) \\) -print
    """
    return bool(site.run(["bash", "-c", code, "find", str(depth), *paths]).output)


def _impersonal(node: Node) -> Node:
    return Node({key: value for key, value in node.entries.items() if key not in PERSONAL}, node.at)


def _within_slurm_configs(node: Node) -> Node:
    if not isinstance(node.value, dict):
        return node
    return Node(
        {
            key: _impersonal(child) if key == "slurm_config" else _within_slurm_configs(child)
            for key, child in node.value.items()
        },
        node.at,
    )


def impersonal_recipe(root: Node) -> Node:
    return _impersonal(_within_slurm_configs(root))


def site_for(stored: Node, own: Node, is_other: bool) -> Node:
    """The run's site, with the personal keys of the caller's profile and variables."""
    kept = stored
    if is_other:
        kept = _impersonal(stored)
    return Node(kept.entries | {k: v for k, v in own.entries.items() if k in PERSONAL}, stored.at)
