"""The keys of the prompts that a draft was trained on, kept so that no benchmark uses them."""

from collections.abc import Iterable
from pathlib import Path

FILE = "trained_prompts.txt"


def write_trained_keys(draft: Path, keys: Iterable[int]) -> None:
    (draft / FILE).write_text("".join(f"{key:016x}\n" for key in sorted(set(keys))))


def read_trained_keys(draft: Path) -> set[int]:
    """Empty for a draft that was trained elsewhere."""
    path = draft / FILE
    return {int(line, 16) for line in path.read_text().split()} if path.exists() else set()
