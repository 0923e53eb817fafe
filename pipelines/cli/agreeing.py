"""Show what others have written in a shared run, and ask before it is run as this user."""

from argparse import Namespace

from ..findings import CommandError
from ..runs.run import Run
from ..runs.trust import Agreement, agree, inspect
from .output import Output


def agreed_content(run: Run, arguments: Namespace, output: Output, with_code: bool) -> Agreement:
    """Return only if the user agrees to what the run holds.

    `--yes` agrees to take over another's run, but not to a change that its caller cannot expect.
    """
    found = inspect(run, with_code)
    if not found.changes:
        return found.content
    output.say(f"Others can write {run.folder}, and you have not agreed to this in it:", "yellow")
    output.say("\n".join(found.changes))
    digest = found.content.digest
    is_agreed = arguments.trust == digest or (
        found.is_handover and getattr(arguments, "yes", False)
    )
    if not (is_agreed or output.asks("Run that as you, and with your secrets?")):
        raise CommandError(f"nothing was run. To agree to exactly this, add --trust {digest}")
    agree(run, found.content)
    return found.content
