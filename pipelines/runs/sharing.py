"""Runs that a whole group may write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from slurm_factory.errors import SiteError
from slurm_factory.sites import Site


@contextmanager
def sharing(group_writable: bool) -> Iterator[None]:
    """For what this process, and any job that it starts, creates on this machine."""
    before = os.umask(0o022)
    os.umask(before & ~0o070 if group_writable else before)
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
        if (result := site.run([*command, folder])).status:
            raise SiteError(f"cannot share {folder} with the group: {result.errors}")
