"""Read a table from an Excel workbook, and write one whose text is only ever text."""

import contextlib
import datetime
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from common.errors import InputError
from common.files import headers
from common.files.text_files import TextFile

MAX_BYTES = 2**31
_SHEET_ROWS = 2**20 - 1  # Excel's limit, less the header.
_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, ValueError)
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


class Sheet:
    """The one sheet of a workbook that has the wanted columns, or else its first with rows.

    Attributes:
        start: None if the workbook is empty.
    """

    def __init__(self, file: TextFile, search: headers.Search) -> None:
        self._file, self.start = file, None
        with _sheets(file) as sheets:
            tops = {sheet.title: _top(file, sheet) for sheet in sheets}
        if not (named := {title: search.named(rows)[0] for title, rows in tops.items() if rows}):
            return
        self._title, *rivals = (title for title in named if named[title] == max(named.values()))
        if rivals and named[self._title]:
            raise InputError(
                f"{file.path} has these columns in several sheets: "
                f"{', '.join([self._title, *rivals])}. Save the one you want alone, and set "
                f"{file.parameter} to it."
            )
        self.start = search.start(file, tops[self._title])
        self._line = self.start.line

    def rows(self) -> Iterator[headers.Cells]:
        """Yield every row from the start on. An empty one has no cells."""
        with _sheets(self._file) as sheets:
            sheet = next(sheet for sheet in sheets if sheet.title == self._title)
            yield from itertools.islice(_rows(self._file, sheet), self._line - 1, None)


def as_bytes(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes:
    """Return a workbook of the rows, on as many sheets as they need, the same each time."""
    import xlsxwriter

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True, "nan_inf_to_errors": True}) as workbook:
        workbook.set_properties({"created": datetime.datetime(2000, 1, 1)})
        for start in range(0, max(len(rows), 1), _SHEET_ROWS):
            sheet = workbook.add_worksheet()
            for line, cells in enumerate([header, *rows[start : start + _SHEET_ROWS]]):
                for place, cell in enumerate(cells):
                    write = sheet.write_string if isinstance(cell, str) else sheet.write
                    write(line, place, cell)
            sheet.autofit()
    return content.getvalue()


@contextlib.contextmanager
def _sheets(file: TextFile) -> Iterator[list[Any]]:
    import openpyxl

    with file.opened() as content:
        try:
            with zipfile.ZipFile(content) as archive:
                if (size := sum(each.file_size for each in archive.infolist())) > MAX_BYTES:
                    raise ValueError(f"it unpacks to {size / 2**30:.0f} GiB, and the most is 2")
            sheets = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
        except _ERRORS as error:
            raise _unreadable(file, error) from None
        yield sheets


def _top(file: TextFile, sheet: Any) -> list[headers.Cells]:
    """Return the first filled rows, all of one width, as the sheet's CSV file would have them."""
    filled = (row for row in _rows(file, sheet) if "".join(row[1]).strip())
    rows = list(itertools.islice(filled, headers.SEARCH_LINES))
    width = max((len(cells) for _, cells in rows), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _rows(file: TextFile, sheet: Any) -> Iterator[headers.Cells]:
    # Some programs state a sheet's size wrongly, and the rest of it would be lost.
    sheet.reset_dimensions()
    try:
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = ["" if value is None else _unescaped(str(value)) for value in values]
            yield line, cells if any(cells) else []
    except _ERRORS as error:
        raise _unreadable(file, error) from None


def _unescaped(cell: str) -> str:
    """Undo Excel's spelling of a control character, such as `_x000D_` for a carriage return."""
    return _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), cell)


def _unreadable(file: TextFile, error: Exception) -> InputError:
    return InputError(
        f"{file.path} cannot be read as a workbook ({error}). Save it again, or as CSV, or check "
        f"{file.parameter}."
    )
