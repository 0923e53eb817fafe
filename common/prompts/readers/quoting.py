"""Tell whether a tab-separated file quotes its cells.

Spreadsheets and pandas quote a cell that holds a tab, a line break or a quote, as in CSV. awk and
databases never quote, so there a quote at the start of a cell is part of its text.
"""

import csv
from typing import NamedTuple


class Quoting(NamedTuple):
    is_quoted: bool
    is_certain: bool


def opens_a_quote(line: str) -> bool:
    return line.startswith('"') or '\t"' in line


def are_whole_rows(lines: list[str], width: int) -> bool:
    """Whether each of the lines could be a row of a table with `width` columns, and no text."""
    filled = [line for line in lines if line.strip()]
    return width > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in filled)


def _evidence(lines: list[str], cells: list[str], width: int) -> Quoting | None:
    """What one record shows, which has these `cells` if its `lines` are read as quoted."""
    as_written = "".join(lines).removesuffix("\n").split("\t")
    has_doubled_quote = any('"' in cell and cell not in as_written for cell in cells)
    if len(lines) > 1 and are_whole_rows(lines, width) and not has_doubled_quote:
        return Quoting(False, is_certain=False)
    if has_doubled_quote or len(cells) != len(as_written) or (len(lines) > 1 and width > 1):
        return Quoting(True, is_certain=True)
    if any('"' in cell for cell in cells):
        return Quoting(False, is_certain=True)
    return None


def quoting_of(lines: list[str], width: int, is_whole: bool) -> Quoting:
    """Judge by `lines`, which start at a row. `is_whole` says that the file has no more."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    start, has_reason, has_bare_row = 0, False, False
    try:
        for cells in reader:
            own, start = lines[start : reader.line_num], reader.line_num
            found = _evidence(own, cells, width)
            if found:
                return found
            if opens_a_quote(own[0]):
                # Excel also quotes a cell that holds a comma.
                has_reason = has_reason or len(own) > 1 or any("," in cell for cell in cells)
            elif cells:
                has_bare_row = True
    except csv.Error:
        if is_whole or reader.line_num < len(lines):
            return Quoting(False, is_certain=reader.line_num == start + 1)
        if are_whole_rows(lines[start:], width):
            return Quoting(False, is_certain=False)
    return Quoting(has_reason or not has_bare_row, is_certain=False)
