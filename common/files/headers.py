"""Find the line on which a table starts, and whether that line names its columns."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from common.errors import InputError
from common.files import columns
from common.files.text_files import TextFile

Cells = tuple[int, list[str]]  # A row's first line number, and its cells.
IsRow = Callable[[list[str]], bool]  # Whether a line's cells are surely data, and no header.

SEARCH_LINES = 30
_TITLE_LINES = 3  # The most above the header of a single column, where any line could be a row.
_NAME_WORDS = 3  # The most in a column's name, as a rule.
_USUAL_NAMES = {"id", "text", "label", "sentence", "input", "target", "path"}
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)*")
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{1,3}")


class Start(NamedTuple):
    """A table's first line, and the names of its columns. With no header, those are numbers."""

    line: int
    header: list[str]
    has_header: bool


class Search(NamedTuple):
    """What a table's reader knows of it.

    Attributes:
        wanted: The names, or the number, that each of the main columns may have.
        has_header: `HAS_HEADER`.
    """

    wanted: Sequence[Sequence[str]]
    is_row: IsRow | None = None
    has_header: bool | None = None

    def named(self, rows: Sequence[Cells]) -> tuple[int, int]:
        """Return the most wanted columns that one row names, and that row's index, negated."""
        known = [
            {columns.plain(name) for name in names if not columns.is_number(name)}
            for names in self.wanted
        ]
        best = 0, 0
        for index, (_, cells) in enumerate(rows):
            if self.has_header is False or (self.is_row and self.is_row(cells)):
                break
            present = set(map(columns.plain, cells))
            if (count := sum(not names.isdisjoint(present) for names in known)) > best[0]:
                best = count, -index
        return best

    def start(self, file: TextFile, rows: Sequence[Cells]) -> Start:
        """Return where the table starts, given its first rows that are not empty."""
        count, negated = self.named(rows)
        if count:
            _refuse_rows_above(file, rows, -negated)
            start = Start(*rows[-negated], True)
        else:
            start = self._unnamed_start(file, rows)
        if start.line > rows[0][0]:
            print(f"{file.path.name} starts on line {start.line}, under a title.")
        return start

    def _unnamed_start(self, file: TextFile, rows: Sequence[Cells]) -> Start:
        # A title is one cell, which a spreadsheet pads to the table's width.
        wide = [n for n, (_, cells) in enumerate(rows) if _filled(cells[1:])]
        index = wide[0] if 2 * len(wide) > len(rows) else 0
        line, first = rows[index]
        has_header = self.has_header
        if has_header is None and self.is_row and self.is_row(first):
            has_header = False
        below = [cells for _, cells in rows[index + 1 :]]
        if has_header is None:
            has_header = _is_header(first, below)
        # Otherwise the columns go by name, and the error for one that is missing says more.
        may_go_by_place = any(columns.is_number(names[0]) for names in self.wanted) or (
            self.is_row and any(map(self.is_row, below))
        )
        if has_header is None and may_go_by_place:
            raise InputError(
                f"{file.path} ({file.parameter}) may or may not have a header. Its line {line} is "
                f"{columns.shown(first)}. If that names the columns, set\nHAS_HEADER = True\n"
                "If it is the first row, set\nHAS_HEADER = False"
            )
        if has_header is not False:
            return Start(line, first, True)
        line = next((n for n, cells in rows[:index] if not _is_title(cells, below)), line)
        return Start(line, columns.numbered(usual_width(rows)), False)


def usual_width(rows: Sequence[Cells]) -> int:
    """Return the commonest number of cells in a row, and of two such numbers the greater."""
    widths = [len(cells) for _, cells in rows]
    return max(widths, key=lambda width: (widths.count(width), width))


def _is_header(first: list[str], below: list[list[str]]) -> bool | None:
    """Compare a line with the rows under it. Return None unless all signs point one way."""
    below = [cells for cells in below if cells != first]
    is_unlike = not _USUAL_NAMES.isdisjoint(map(columns.plain, first))
    # pandas calls its columns 0, 1 and 2.
    is_doubtful = all(map(_NUMBER.fullmatch, _filled(first)))
    for top, column in _columns(first, below):
        for kind in (_NUMBER, _FILE_NAME):
            is_unlike |= all(map(kind.fullmatch, column)) and not kind.fullmatch(top)
        is_doubtful |= " " not in top and all(" " in cell for cell in column)
    if _is_like(first, below):
        return None if is_unlike or is_doubtful else False
    # One odd cell, such as NaN, does not make a header of a line that holds a sentence.
    has_sentence = any(len(cell.split()) > _NAME_WORDS for cell in first)
    return True if is_unlike and not has_sentence else None


def _is_title(cells: list[str], below: list[list[str]]) -> bool:
    """Tell a title from a row that has only its first cell, in a table with no header."""
    are_codes = not any(" " in row[0].strip() for row in below)
    return len(cells) == 1 or (are_codes and bool(re.search(r"\S \S|^sep=", cells[0])))


def _is_like(cells: list[str], below: list[list[str]]) -> bool:
    """Return whether one of the cells, but for its numbers, recurs in its column."""
    return any(
        _NUMBER.sub("0", top) in {_NUMBER.sub("0", cell) for cell in column}
        for top, column in _columns(cells, below)
    )


def _columns(first: list[str], below: list[list[str]]) -> list[tuple[str, list[str]]]:
    """Return each filled cell of a line with the filled cells under it, if there are any."""
    pairs = (
        (top.strip(), _filled([cells[place] for cells in below if place < len(cells)]))
        for place, top in enumerate(first)
    )
    return [(top, column) for top, column in pairs if top and column]


def _refuse_rows_above(file: TextFile, rows: Sequence[Cells], index: int) -> None:
    line, header = rows[index]
    below, width = [cells for _, cells in rows[index + 1 :]], len(_filled(header))
    like_rows = sum(len(_filled(c)) == width and _is_like(c, below) for _, c in rows[:index])
    if index > _TITLE_LINES if width == 1 else like_rows > index / 2:
        raise InputError(
            f"{file.path}, line {line}, looks like a header, but the lines above it look like "
            f"rows. Move the header to the top, or check {file.parameter}. If the table has none, "
            "give its columns by number, and set\nHAS_HEADER = False"
        )


def _filled(cells: list[str]) -> list[str]:
    return list(filter(None, map(str.strip, cells)))
