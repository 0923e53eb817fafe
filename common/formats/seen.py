"""The prompts that shaped a draft, kept beside it so that no benchmark uses them.

A prompt has shaped a draft if training learned from it, if it helped to choose the exported
checkpoint, or if either is true of a draft that this one started from.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import StepError

TRAINED_FILE = "trained_prompts.txt"
FILE = "seen_prompts.json"
VERSION = 1


@dataclass(frozen=True)
class SeenPrompts:
    """A set of prompts, held as their keys, which are hashes of the user's turns."""

    keys: frozenset[int] = frozenset()
    held_out_below: int = 0
    """An export with no `FILE` lists only what it learned from. The prompts that chose its
    checkpoint were those of its data with the lowest keys, so all below this one count as seen."""
    is_complete: bool = True
    """False if some of the draft's training is not on record, as with another trainer's draft."""

    def __or__(self, other: "SeenPrompts") -> "SeenPrompts":
        return SeenPrompts(
            self.keys | other.keys,
            max(self.held_out_below, other.held_out_below),
            self.is_complete and other.is_complete,
        )

    def among(self, keys: Iterable[int]) -> set[int]:
        """Those keys of one data set that were seen."""
        keys = set(keys)
        seen = keys & self.keys
        # With no prompt in common, this is not the data whose lowest keys were held out.
        if seen:
            seen |= {key for key in keys if key < self.held_out_below}
        return seen


def write_seen(draft: Path, trained: Iterable[int], others: SeenPrompts) -> None:
    trained = set(trained)
    (draft / TRAINED_FILE).write_text("".join(f"{key:016x}\n" for key in sorted(trained)))
    stored = {
        "version": VERSION,
        "keys": [f"{key:016x}" for key in sorted(others.keys - trained)],
        "held_out_below": f"{others.held_out_below:016x}",
        "is_complete": others.is_complete,
    }
    (draft / FILE).write_text(json.dumps(stored) + "\n")


def read_seen(draft: Path, trained_only: bool = False) -> SeenPrompts:
    """The prompts that shaped a draft. `trained_only` keeps those that it learned from itself."""
    if not (draft / TRAINED_FILE).exists():
        return SeenPrompts(is_complete=False)
    try:
        trained = frozenset(int(line, 16) for line in (draft / TRAINED_FILE).read_text().split())
        if trained_only:
            return SeenPrompts(trained, is_complete=False)
        if not (draft / FILE).exists():
            return SeenPrompts(trained, min(trained, default=0), is_complete=False)
        stored = json.loads((draft / FILE).read_bytes())
        if stored["version"] != VERSION:
            raise StepError(
                "unknown-format",
                f"{draft / FILE} has format version {stored['version']}, "
                f"and this draftline reads {VERSION}",
            )
        keys = trained.union(int(key, 16) for key in stored["keys"])
        return SeenPrompts(keys, int(stored["held_out_below"], 16), stored["is_complete"])
    except (ValueError, KeyError, TypeError) as error:
        message = f"{TRAINED_FILE} or {FILE} in {draft} is damaged: {error!r}"
        raise StepError("damaged-output", message) from None
