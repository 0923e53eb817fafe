"""Read Parquet, and the Arrow files of `save_to_disk` and Feather."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...errors import StepError
from ..text import import_for
from . import base
from .base import DataFile, Row, held_to_limit

_BATCH_ROWS = 256


def _rows(file: DataFile, batches: Iterable[Any]) -> Iterator[Row]:
    name, number = str(file.path), 0
    for whole in batches:
        for start in range(0, whole.num_rows, _BATCH_ROWS):
            batch = whole.slice(start, _BATCH_ROWS)
            is_small = batch.nbytes <= base.MAX_ROW_CHARACTERS
            if is_small:
                values = batch.to_pylist()
            else:
                values = (batch.slice(at, 1).to_pylist()[0] for at in range(batch.num_rows))
            for value in values:
                number += 1
                if is_small:
                    yield Row(f"{name}, row {number}", value, "", file.folder)
                else:
                    yield held_to_limit(f"{name}, row {number}", value, file.folder)


def parquet_rows(file: DataFile) -> Iterator[Row]:
    pyarrow = import_for(file.path, "pyarrow")
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            yield from _rows(file, table.iter_batches(_BATCH_ROWS))
    except pyarrow.ArrowException as error:
        raise StepError("bad-data", f"{file.path} is not valid Parquet: {error}") from None


def parquet_row_count(path: Path) -> int:
    return int(import_for(path, "pyarrow.parquet").read_metadata(path).num_rows)


def arrow_rows(file: DataFile) -> Iterator[Row]:
    pyarrow = import_for(file.path, "pyarrow")
    try:
        with pyarrow.OSFile(str(file.path)) as source:
            has_index = source.read(6) == b"ARROW1"
            source.seek(0)
            if has_index:
                table = pyarrow.ipc.open_file(source)
                yield from _rows(file, map(table.get_batch, range(table.num_record_batches)))
            else:
                yield from _rows(file, pyarrow.ipc.open_stream(source))
    except pyarrow.ArrowException as error:
        raise StepError("bad-data", f"{file.path} is not valid Arrow: {error}") from None
