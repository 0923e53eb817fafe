"""Find the rows behind a name: a file, a folder, or a Hub data set, which may be staged."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import StepError
from .hub import HUB_NAME, hub_rows
from .rows import Row, file_rows, is_data_file

STAGING_VARIABLE = "DRAFTLINE_STAGED"
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice)(\..*)?|(manifest|dataset_infos?|dataset_dict|state)\.json", re.I
)


def is_hub_name(name: str) -> bool:
    """Whether `name` is `org/set`, `org/set:subset` or `org/set/file.jsonl`, and no local path."""
    match = HUB_NAME.fullmatch(name)
    if not match or os.path.exists(name):
        return False
    return is_data_file(Path(name)) == bool(match["file"])


def _in_split(relative: Path, split: str) -> bool:
    return bool(re.search(rf"(^|[\W_]){re.escape(split)}([\W_]|$)", str(relative), re.I))


def folder_files(folder: Path, split: str | None) -> list[Path]:
    """The data files of a split. With none asked for, those of `train`, or else all."""
    ours = (folder / "manifest.json").exists()
    names = sorted(
        name
        for name in (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        if is_data_file(name)
        and not _NOT_DATA.fullmatch(name.name)
        and not any(part.startswith((".", "__")) for part in name.parts)
        and not (ours and name.parts[0] == "receipts")
    )
    chosen = [name for name in names if _in_split(name, split or "train")]
    if not chosen and split in (None, "train"):
        chosen = names
    if not names:
        raise StepError("missing-input", f"{folder} holds no data files")
    if not chosen:
        raise StepError("missing-input", f"{folder} holds no files of the split {split!r}")
    if len(chosen) < len(names):
        print(f"{folder}: {len(chosen)} of {len(names)} files are in the split {split or 'train'}")
    return [folder / name for name in chosen]


def source_rows(name: str, split: str | None = None) -> Iterator[Row]:
    """The rows of a file, of a folder, or of a source on the Hub, which `fetch` may have staged."""
    path = Path(name)
    stage = os.environ.get(STAGING_VARIABLE)
    if stage and is_hub_name(name):
        yield from file_rows(Path(stage, prompts_name(name, split)))
    elif is_hub_name(name):
        yield from hub_rows(name, split)
    elif path.exists():
        files = [path]
        if path.is_dir():
            files = folder_files(path, split)
        for file in files:
            folder = str(file.parent)
            yield from (replace(row, folder=folder) for row in file_rows(file))
    else:
        raise StepError("missing-input", f"{path} does not exist")


def staged_name(kind: str, name: str, suffix: str = "") -> str:
    """A path within the staging folder, which is readable and still unique for each `name`."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip(".-")[-80:]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{kind}/{readable}-{digest}{suffix}"


def prompts_name(source: str, split: str | None) -> str:
    if split:
        source += f" {split}"
    return staged_name("prompts", source, ".jsonl")
