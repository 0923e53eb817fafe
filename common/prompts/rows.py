"""Read the rows of one data file, whatever its format. A row knows where it stands."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import StepError
from .readers import arrow_files, csv_files, json_files
from .readers.base import DataFile, Row, format_of, text_rows
from .text import COMPRESSIONS

__all__ = [
    "DATA_SUFFIXES",
    "READERS",
    "TABLE_READERS",
    "Row",
    "file_rows",
    "is_data_file",
    "needs_pyarrow",
]

TABLE_READERS = {
    ".parquet": arrow_files.parquet_rows,
    ".arrow": arrow_files.arrow_rows,
    ".feather": arrow_files.arrow_rows,
}
READERS: dict[str, Callable[[DataFile], Iterator[Row]]] = {
    ".jsonl": json_files.line_rows,
    ".ndjson": json_files.line_rows,
    ".json": json_files.document_rows,
    ".csv": csv_files.table_rows,
    ".tsv": csv_files.table_rows,
    ".txt": text_rows,
    **TABLE_READERS,
}
DATA_SUFFIXES = tuple(ending + packed for ending in READERS for packed in ("", *COMPRESSIONS))
"""Every ending of a file that can be read, in lower case."""

_LFS_POINTER = b"version https://git-lfs"


def is_data_file(path: Path) -> bool:
    return format_of(path.name) in READERS


def needs_pyarrow(path: Path) -> bool:
    return (
        format_of(path.name) in TABLE_READERS or COMPRESSIONS.get(path.suffix.lower()) == "pyarrow"
    )


def _refuse_lfs_pointer(path: Path) -> None:
    # Reading the start of a pipe would use it up.
    if not path.is_file():
        return
    with path.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StepError("bad-data", f"{path} is only a Git LFS pointer; run `git lfs pull`")


def file_rows(
    path: Path, column: str | None = None, folder: str | None = None, most_bytes: int | None = None
) -> Iterator[Row]:
    """The rows of a file. `DataFile` describes the arguments."""
    if not is_data_file(path):
        raise StepError(
            "bad-data",
            f"{path}: the name must end in one of {', '.join(READERS)}, and then perhaps in one of "
            f"{', '.join(COMPRESSIONS)}",
        )
    try:
        _refuse_lfs_pointer(path)
        yield from READERS[format_of(path.name)](DataFile(path, column, folder, most_bytes))
    except (OSError, UnicodeError) as error:
        raise StepError("bad-data", f"cannot read {path}: {error}") from None
