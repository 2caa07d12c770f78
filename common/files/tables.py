"""Read a user's table a row at a time, with every cell as text."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common import parameters
from common.errors import InputError
from common.files import delimited

SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_WORKBOOK_BYTES = 2**31
_WORKBOOK_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, ValueError)
# Each field that the caller wants, with the headers that may hold it, best first.
Columns = Mapping[str, Sequence[str]]


class MissingColumnError(InputError):
    """A required column is not in the header."""


class Row(NamedTuple):
    """A row's line number, and its cell for each field that the table has."""

    line: int
    cells: dict[str, str]


def rows(
    path: Path, required: Columns, optional: Columns | None = None, *, parameter: str
) -> Iterator[Row]:
    """Yield the rows of a CSV, TSV or xlsx file, but for the empty ones.

    Headers match in any case and spacing, and may have a title above them. Nothing is
    converted, so `NA`, `null` and `007` stay as they are.

    Args:
        parameter: What the user should change if the file will not do.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file. Set {parameter} to a table.")

    def score(cells: list[str]) -> int:
        names = {_plain(cell) for cell in cells}
        return sum(any(_plain(name) in names for name in known) for known in required.values())

    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(
            f"{path} is in a format that is not read. Save it as xlsx or CSV for {parameter}."
        )
    read = _read_workbook if path.suffix.lower() == ".xlsx" else delimited.read
    stream = read(path, parameter, score)
    _, header = next(stream, (0, []))
    if not header:
        raise InputError(f"{path} is empty. Check {parameter}.")
    places = find_columns(path, header, required, optional or {}, parameter)
    width = max(place for place, name in enumerate(header, 1) if name.strip())
    for line, cells in stream:
        if not "".join(cells).strip() or cells == header:
            continue
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, line {line}, has {len(cells)} cells, but the header has {width}. Put "
                f"quotes around any cell that holds the separator, or check {parameter}."
            )
        cells += [""] * (width - len(cells))
        yield Row(line, {field: cells[place] for field, place in places.items()})


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def find_columns(
    path: Path | str, header: list[str], required: Columns, optional: Columns, parameter: str
) -> dict[str, int]:
    """Return each field's place in `header`. A field in capitals is a notebook's parameter."""
    plain = [_plain(name) for name in header]
    places = {}
    for field, known in {**required, **optional}.items():
        name = next((name for name in known if _plain(name) in plain), None)
        if name is None and field in required:
            shown = ", ".join(repr(cell[:40]) for cell in header[:20])
            remedy = f"Set {field} to one of those" if field.isupper() else "Rename the column"
            raise MissingColumnError(
                f"{path} has no column {' or '.join(map(repr, known))}."
                f"{parameters.suggest(known[0], header)} Its header is {shown}. {remedy}, or "
                f"check {parameter}."
            )
        if name is None:
            continue
        if plain.count(_plain(name)) > 1:
            raise InputError(
                f"{path} has two columns called {name!r}. Rename one, or check {parameter}."
            )
        places[field] = plain.index(_plain(name))
    return places


def _read_workbook(
    path: Path, parameter: str, score: Callable[[list[str]], int]
) -> Iterator[delimited.Cells]:
    """Yield the header and rows of the one sheet that has the wanted columns."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(each.file_size for each in archive.infolist())) > MAX_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to {size / 2**30:.0f} GiB, and the most is 2")
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except _WORKBOOK_ERRORS as error:
        raise _unreadable(path, error, parameter) from None

    def read(title: str) -> Iterator[delimited.Cells]:
        # Some programs state a sheet's size wrongly, and the rest of it would be lost.
        workbook[title].reset_dimensions()
        try:
            for line, values in enumerate(workbook[title].iter_rows(values_only=True), 1):
                cells = ["" if value is None else str(value) for value in values]
                if "".join(cells).strip():
                    yield line, cells
        except _WORKBOOK_ERRORS as error:
            raise _unreadable(path, error, parameter) from None

    try:
        headers = [
            (score(cells), -line, sheet.title)
            for sheet in workbook.worksheets
            for line, cells in itertools.islice(read(sheet.title), delimited.HEADER_SEARCH_LINES)
        ]
        if not headers:
            return
        best, position, title = max(headers)
        if best and len(rivals := {name for found, _, name in headers if found == best}) > 1:
            raise InputError(
                f"{path} has these columns in several sheets: {', '.join(sorted(rivals))}. Save "
                f"the one you want alone, and set {parameter} to it."
            )
        yield from (row for row in read(title) if row[0] >= -position)
    finally:
        workbook.close()


def _unreadable(path: Path, error: Exception, parameter: str) -> InputError:
    return InputError(
        f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV, or check "
        f"{parameter}."
    )
