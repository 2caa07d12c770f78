"""Split a text table into cells, however it was separated and quoted."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from common.errors import InputError
from common.files import columns
from common.files.text_files import TextFile

Cells = tuple[int, list[str]]  # A row's first line number, and its cells.

MAX_CELL_CHARACTERS = 16 * 2**20
HEADER_SEARCH_LINES = 30
_HEADER_CHARACTERS = 2**20
_DELIMITERS = "\t,;|"
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
# A table that came out of a workbook may spell the carriage return of a line break as Excel does.
_ESCAPED_RETURN = re.compile(r"_x000[Dd]_(?=[\r\n])")
_ROW_LIKE_SHARE, _LINES_IN_ONE_COLUMN = 0.8, 20


class _Layout(NamedTuple):
    """How a line splits. The greatest of these is the table's first line."""

    score: int
    position: int  # The line's index, negated.
    width: int
    delimiter: str


def read(file: TextFile, score: columns.Score, is_row: columns.IsRow | None) -> Iterator[Cells]:
    """Yield the header and then every row. Lines above the header are passed over.

    A table that has no header gets its columns' numbers as one, on line 0.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    start = list(itertools.islice(file.lines(), HEADER_SEARCH_LINES))
    if not (splits := _splits(start)):
        return
    best = max(
        (_Layout(score(cells), *place) for place, cells in splits), key=lambda each: each[:3]
    )
    rows = [place for place, cells in splits if is_row and not best.score and is_row(cells)]
    # LJSpeech's layout may start with a clip that is missing. Another may have a header of its own.
    if rows := [place for place in rows if place[0] == best.position or place[2] == "|"]:
        _, width, delimiter = max(rows)
        below_title = max(at for (at, size, own), _ in splits if own == delimiter and size > 1)
        best = _Layout(0, below_title, width, delimiter)
        yield 0, columns.numbered(best.width)
    skip, width, delimiter = -best.position, best.width, best.delimiter
    if width == 1:
        delimiter = "," if file.suffix == ".csv" else "\t"

    def body() -> Iterator[str]:
        return itertools.islice(file.lines(), skip, None)

    may_be_raw = delimiter == "\t" or (delimiter == "|" and rows)
    if may_be_raw and not _is_quoted(body, delimiter, width):
        for number, line in enumerate(body(), skip + 1):
            yield number, line.rstrip("\r\n").split(delimiter)
        return
    spaced = width > 1 and start[skip].count(f"{delimiter} ") == width - 1
    reader = csv.reader(body(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    yield from _quoted_rows(file, reader, skip, width)


def _splits(lines: list[str]) -> list[tuple[tuple[int, int, str], list[str]]]:
    """Return the cells of each line by each delimiter, after the rest of their `_Layout`."""
    return [
        ((-number, len(cells), delimiter), cells)
        for number, line in enumerate(lines)
        if line.strip()
        for delimiter in _DELIMITERS
        for cells in csv.reader(
            [line[:_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True
        )
    ]


def _quoted_rows(file: TextFile, reader: Any, skip: int, width: int) -> Iterator[Cells]:
    number, swallowed = skip + 1, (0, 0)
    try:
        for cells in reader:
            if (span := skip + reader.line_num + 1 - number) > 1:
                if span > swallowed[0] and _holds_rows(cells, reader.dialect.delimiter, width):
                    swallowed = span, number
                cells = [_ESCAPED_RETURN.sub("\r", cell) for cell in cells]
            yield number, cells
            number += span
    except csv.Error as error:
        where = f"{file.path}, line {number}"
        if "field limit" in str(error):
            raise InputError(
                f"{where}, has a cell of over {MAX_CELL_CHARACTERS:,} characters, or a quote that "
                f"is never closed. Mend that row, or check {file.parameter}."
            ) from None
        raise InputError(
            f"{where}: a quoted cell is not closed properly ({error}). Put the whole cell in "
            f"quotes and double the quotes inside it, or check {file.parameter}."
        ) from None
    if span := swallowed[0]:
        file.remark(
            f"WARNING: {file.path}, line {swallowed[1]}, opens a quote that closes on line "
            f"{swallowed[1] + span - 1}, so {span:,} lines that look like rows are read as one. "
            f"If they are rows, remove the two quotes in {file.parameter}."
        )


def _holds_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Return whether the lines of one row would, without its quotes, be rows themselves."""
    lines = [line for line in delimiter.join(cells).splitlines() if line.strip()]
    if width == 1:
        return len(lines) >= _LINES_IN_ONE_COLUMN
    like_rows = sum(line.count(delimiter) == width - 1 for line in lines)
    return len(lines) > 1 and like_rows >= _ROW_LIKE_SHARE * len(lines)


def _is_quoted(body: Callable[[], Iterator[str]], delimiter: str, width: int) -> bool:
    """Tell a CSV-quoted file from one whose quotes are part of its text.

    Common Voice has released TSVs of both kinds. A file counts as quoted only if all its quotes
    obey CSV's rules and one of them is something that only a CSV writer would produce.
    """
    evidence = ragged = quoted_commas = bare_commas = malformed = False
    for number, line in enumerate(body()):
        cells = line.rstrip("\r\n").split(delimiter)
        ragged |= bool(line.strip()) and len(cells) != width
        for cell in cells:
            if not cell.startswith('"'):
                bare_commas |= "," in cell
                malformed |= '"' in cell
            elif _QUOTED_CELL.fullmatch(cell):
                evidence |= number == 0 or '""' in cell[1:-1]
                quoted_commas |= "," in cell
            else:
                malformed = True
    if malformed and ragged:
        # Quoted cells may hold tabs or line breaks. If so, CSV's rules even out the rows.
        try:
            rows = csv.reader(body(), delimiter=delimiter, strict=True)
            return all(len(cells) == width for cells in rows if "".join(cells).strip())
        except csv.Error:
            return False
    # Excel also quotes every cell that holds a comma.
    return not malformed and (evidence or (quoted_commas and not bare_commas))
