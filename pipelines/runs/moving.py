"""Find today's paths for a run whose folder has moved, alone or with its whole project."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

# A path stands alone, or within a list of sources, a command line or a recipe's text.
_BEFORE, _AFTER = r"(?<![\w./-])", r"""(?=/|$|[\s"',:\]}])"""


def _moved_parents(old: Path, new: Path) -> list[tuple[Path, Path]]:
    """The folders above a run that are gone, each with the one that has taken its place."""
    moved = []
    while old.name == new.name and not old.parent.exists() and new.parent != Path("/"):
        old, new = old.parent, new.parent
        moved.append((old, new))
    return moved


def relocation(old_folder: str, new_folder: str) -> Callable[[str], str]:
    """What changes a text's paths. Outside the run, only those to things that have moved too."""
    within, whole = {old_folder: new_folder}, {}
    for old, new in _moved_parents(Path(old_folder), Path(new_folder))[-1:]:
        whole[str(old)] = str(new)
        if os.access(new, os.R_OK):
            within |= {str(old / name): str(new / name) for name in os.listdir(new)}
    longest_first = sorted(within, key=len, reverse=True)
    paths = re.compile(f"{_BEFORE}({'|'.join(map(re.escape, longest_first))}){_AFTER}")

    def relocated(text: str) -> str:
        return whole.get(text) or paths.sub(lambda match: within[match[1]], text)

    return relocated


def with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    """Parsed JSON, with `change` applied to each of its texts."""
    if isinstance(value, dict):
        return {key: with_texts_changed(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [with_texts_changed(each, change) for each in value]
    if isinstance(value, str):
        return change(value)
    return value
