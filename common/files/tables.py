"""Read a user's table a row at a time, whatever its format."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import InputError
from common.files import columns, delimited, headers, structured, text_files, workbooks
from common.files.columns import Columns

# What a folder is searched for. A `.json` file there is more often settings than rows.
SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".parquet")
HEADER_ROWS = 100  # JSON has no header, so the keys of this many rows stand for one.


class Row(NamedTuple):
    """A row's line number, and its cell for each field that the table has."""

    line: int
    cells: dict[str, Any]


class UserTable:
    """A CSV, TSV, xlsx, JSON or Parquet file, which may be gzipped or zipped.

    Headers match in any case and spacing, and may have a title above them. A nested column
    is named with dots, as `translation.en`.

    Args:
        wanted: The names that each of the main columns may have, by which the header is found,
            or the column's number.
        is_row: Recognises a row, and so a table that has no header.
        has_header: `HAS_HEADER`. With None, the first lines decide, or an error asks.

    Attributes:
        header: For a table that has none, the columns' numbers.
    """

    def __init__(
        self,
        file: text_files.TextFile,
        wanted: Sequence[Sequence[str]],
        is_row: headers.IsRow | None = None,
        *,
        has_header: bool | None = None,
    ) -> None:
        self.file, self.has_header = file, True
        self.header: list[str] = []
        self._keys: list[structured.Keys] = []
        if file.suffix in (".xls", ".ods", ".numbers", ".tar"):
            raise InputError(
                f"{file.path} is in a format that is not read. Save it as xlsx or CSV for "
                f"{file.parameter}."
            )
        if file.suffix == ".parquet":
            self._keys = structured.parquet_keys(file)
        elif file.suffix in structured.JSON_SUFFIXES:
            first = itertools.islice(structured.json_objects(file), HEADER_ROWS)
            self._keys = structured.keys_in(row for _, row in first)
        else:
            search = headers.Search(wanted, is_row, has_header)
            kind = workbooks.Sheet if file.suffix == ".xlsx" else delimited.DelimitedTable
            self._flat: workbooks.Sheet | delimited.DelimitedTable = kind(file, search)
            if self._flat.start:
                _, self.header, self.has_header = self._flat.start
        self.header += [".".join(keys) for keys in self._keys]
        if not self.header:
            raise InputError(f"{file.path} is empty. Check {file.parameter}.")

    def find(self, required: Columns, optional: Columns | None = None) -> dict[str, int]:
        """Return the place in `header` of each field that the table has."""
        file = self.file
        return columns.find(file.path, self.header, required, optional or {}, file.parameter)

    def values(
        self, places: Mapping[str, int], late: Columns | None = None, *, by_position: bool = False
    ) -> Iterator[Row]:
        """Yield the rows, but for empty ones. Only JSON and Parquet hold more than text.

        Args:
            late: Fields that a JSON row may have, although the first rows do not.
            by_position: The rows are known by their order alone, so a line that may be an empty
                row is an error.
        """
        if not self._keys:
            yield from self._flat_rows(places, by_position)
            return
        keys = {field: self._keys[place] for field, place in places.items()}
        if self.file.suffix == ".parquet":
            objects = structured.parquet_objects(self.file, list(keys.values()))
        else:
            objects = structured.json_objects(self.file)
            keys = {field: (names[0],) for field, names in (late or {}).items()} | keys
        for line, row in objects:
            yield picked(row, keys, line, self.file.path, self.file.parameter)

    def rows(self, places: Mapping[str, int]) -> Iterator[Row]:
        """Yield the `values` as text. Nothing is converted, so `NA` and `007` stay as they are."""
        for line, cells in self.values(places):
            for field, cell in cells.items():
                try:
                    cells[field] = as_text(cell)
                except ValueError as error:
                    raise InputError(
                        f"{self.file.path}, row {line}, has {error} in its column "
                        f"{self.header[places[field]]!r}. Check {self.file.parameter}."
                    ) from None
            yield Row(line, cells)

    def _flat_rows(self, places: Mapping[str, int], by_position: bool) -> Iterator[Row]:
        path, parameter = self.file.path, self.file.parameter
        width = max((n for n, name in enumerate(self.header, 1) if name.strip()), default=0)
        lines = self._flat.rows()
        if self.has_header:
            next(lines)
        if by_position and width == 1:
            lines = _without_gaps(self.file, lines, is_first_a_row=not self.has_header)
        for line, cells in lines:
            # A lone cell is always a row: it may be an empty text, or the header's own word.
            is_row = width == len(cells) == 1 or "".join(cells).strip()
            if not is_row or (width > 1 and self.has_header and cells == self.header):
                continue
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{path}, line {line}, has {len(cells)} cells, but the table has {width}. Put "
                    f"quotes around any cell that holds the separator, or check {parameter}."
                )
            cells += [""] * (len(self.header) - len(cells))
            own = {field: cells[place] for field, place in places.items()}
            yield _within_limit(Row(line, own), path, parameter)


def rows(
    path: Path,
    required: Columns,
    optional: Columns | None = None,
    *,
    parameter: str,
    code_page: str = "",
) -> Iterator[Row]:
    """Yield the rows of a table that is read once, with every cell as text."""
    table = UserTable(text_files.TextFile(path, parameter, code_page), list(required.values()))
    return table.rows(table.find(required, optional))


def picked(
    row: Mapping[str, Any],
    keys: Mapping[str, structured.Keys],
    line: int,
    source: object,
    parameter: str,
) -> Row:
    """Return the value of each field in a nested row."""
    cells = {field: structured.value_at(row, own) for field, own in keys.items()}
    return _within_limit(Row(line, cells), source, parameter)


def as_text(value: Any) -> str:
    """Return a cell as text: a missing value is empty, and the number 1.0 is `1`.

    Raises:
        ValueError: With what the cell holds in place of text.
    """
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeError:  # JSON can spell half of a surrogate pair.
            raise ValueError("text that is not valid Unicode") from None
        return str(value)  # Plain, if it was NumPy's.
    if isinstance(value, dict):
        raise ValueError(f"nested columns in place of text, such as .{next(iter(value), '')}")
    if isinstance(value, list | bytes):
        raise ValueError(f"a {type(value).__name__} in place of text")
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _without_gaps(
    file: text_files.TextFile, lines: Iterator[headers.Cells], *, is_first_a_row: bool
) -> Iterator[headers.Cells]:
    """Refuse an empty line between the rows of one column, unless there is one before each."""
    yield from itertools.islice(lines, int(is_first_a_row))
    empty, gap, has_adjacent = 0, 0, False
    for line, cells in lines:
        if not cells:
            empty = empty or line
            continue
        gap, has_adjacent, empty = gap or empty, has_adjacent or not empty, 0
        if gap and has_adjacent:
            raise InputError(
                f"{file.path}, line {gap}, is empty. That may be a row with no text, or no row, "
                "and the ids of all later rows depend on it. Delete the line, or give "
                f"{file.parameter} a column of ids."
            )
        yield line, cells


def _within_limit(row: Row, source: object, parameter: str) -> Row:
    waiting = list(row.cells.values())
    while waiting:
        if isinstance(value := waiting.pop(), str):
            if len(value) > delimited.MAX_CELL_CHARACTERS:
                raise InputError(
                    f"{source}, line {row.line}, has a cell of over "
                    f"{delimited.MAX_CELL_CHARACTERS:,} characters. Check {parameter}."
                )
        elif isinstance(value, list | dict):
            waiting += value.values() if isinstance(value, dict) else value
    return row
