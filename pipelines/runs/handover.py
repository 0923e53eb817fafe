"""What changes when another person resumes a run: their account and address, not the owner's."""

import getpass
import os

from slurm_factory.ssh import SshSite

from ..recipe.nodes import Node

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
    kept = _impersonal(stored) if is_other else stored
    return Node(kept.entries | {k: v for k, v in own.entries.items() if k in PERSONAL}, stored.at)
