"""Read a table from an Excel workbook, and write one whose text is only ever text."""

import datetime
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from common.errors import InputError
from common.files import columns, delimited
from common.files.text_files import TextFile

MAX_BYTES = 2**31
_SHEET_ROWS = 2**20 - 1  # Excel's limit, less the header.
_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, ValueError)
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


def read(file: TextFile, score: columns.Score) -> Iterator[delimited.Cells]:
    """Yield the header and rows of the one sheet that has the wanted columns."""
    import openpyxl

    with file.opened() as content:
        try:
            with zipfile.ZipFile(content) as archive:
                if (size := sum(each.file_size for each in archive.infolist())) > MAX_BYTES:
                    raise ValueError(f"it unpacks to {size / 2**30:.0f} GiB, and the most is 2")
            sheets = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
        except _ERRORS as error:
            raise _unreadable(file, error) from None
        headers = [
            (score(cells), -line, number)
            for number, sheet in enumerate(sheets)
            for line, cells in itertools.islice(_rows(file, sheet), delimited.HEADER_SEARCH_LINES)
        ]
        if not headers:
            return
        best, position, number = max(headers)
        if (
            best
            and len(rivals := {sheets[n].title for found, _, n in headers if found == best}) > 1
        ):
            raise InputError(
                f"{file.path} has these columns in several sheets: {', '.join(sorted(rivals))}. "
                f"Save the one you want alone, and set {file.parameter} to it."
            )
        yield from (row for row in _rows(file, sheets[number]) if row[0] >= -position)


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


def _rows(file: TextFile, sheet: Any) -> Iterator[delimited.Cells]:
    # Some programs state a sheet's size wrongly, and the rest of it would be lost.
    sheet.reset_dimensions()
    try:
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = ["" if value is None else _unescaped(str(value)) for value in values]
            if "".join(cells).strip():
                yield line, cells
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
