"""Split a text table into cells, however it was separated and quoted."""

import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from common.errors import InputError
from common.files import headers, text_files
from common.files.headers import Cells

MAX_CELL_CHARACTERS = 16 * 2**20
MAX_ROW_LINES, MAX_ROW_SEPARATORS = 2**20, 2**22
_SEARCHED_CHARACTERS = 2**20
_DELIMITERS = "\t,;|"
_RAW_DELIMITERS = "\t|"  # Common Voice, FLEURS and LJSpeech write quotes as they are.
_QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')
# A table that came out of a workbook may spell the carriage return of a line break as Excel does.
_ESCAPED_RETURN = re.compile(r"_x000[Dd]_(?=[\r\n])")
_ROW_LIKE_SHARE, _SURE_LINES, _LINES_IN_ONE_COLUMN = 0.8, 10, 20
_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 2000, 100
_MOST_STRAY_PAIRS = 10  # More quotes than this do not pair up by accident.


class DelimitedTable:
    """A CSV file or the like.

    Attributes:
        start: None if the file is empty.
    """

    def __init__(self, file: text_files.TextFile, search: headers.Search) -> None:
        csv.field_size_limit(MAX_CELL_CHARACTERS)
        self._file, self.start = file, None
        lines = _first_lines(file)
        if not (splits := _splits(lines, search.has_header)):
            return
        self._delimiter, _, rows = _choose(file, splits, search)
        self.start = start = search.start(file, rows)
        self._line, self._width = start.line, len(start.header)
        if self._width == 1:
            self._delimiter = "," if file.suffix == ".csv" else "\t"
        self._is_spaced = 0 < lines[start.line - 1].count(f"{self._delimiter} ") == self._width - 1
        self._may_be_raw = self._delimiter in ("\t" if start.has_header else _RAW_DELIMITERS)

    def rows(self) -> Iterator[Cells]:
        """Yield every line from the start on, as the cells of a row. An empty line has none."""
        if self._may_be_raw and not self._is_quoted:
            return self._raw_rows()
        return self._checked_for_stray_quotes()

    def _lines(self) -> Iterator[tuple[int, str]]:
        return itertools.islice(enumerate(self._file.lines(), 1), self._line - 1, None)

    def _raw_rows(self) -> Iterator[Cells]:
        for number, line in self._lines():
            if len(line) > MAX_ROW_SEPARATORS and line.count(self._delimiter) > MAX_ROW_SEPARATORS:
                raise self._too_large(number)
            text = line.rstrip("\r\n")
            yield number, text.split(self._delimiter) if text else []

    def _quoted_rows(self) -> Iterator[tuple[int, int, list[str]]]:
        """Yield each row's first line, its last, and its cells, by the rules of CSV."""
        first, last, characters, separators = self._line, 0, 0, 0

        def within_limits() -> Iterator[str]:
            nonlocal last, characters, separators
            for last, line in self._lines():
                characters += len(line)
                separators += line.count(self._delimiter)
                if (
                    characters > text_files.MAX_LINE_CHARACTERS
                    or separators > MAX_ROW_SEPARATORS
                    or last - first > MAX_ROW_LINES
                ):
                    raise self._too_large(first)
                yield line

        try:
            for cells in csv.reader(
                within_limits(),
                delimiter=self._delimiter,
                strict=True,
                skipinitialspace=self._is_spaced,
            ):
                yield first, last, cells
                first, characters, separators = last + 1, 0, 0
        except csv.Error as error:
            raise _QuotingError(self._file, first, error) from None

    def _checked_for_stray_quotes(self) -> Iterator[Cells]:
        """Two stray quotes are valid CSV: they make one cell of all the rows between them."""
        sample: list[list[str]] = []
        spanning: list[tuple[int, int, list[str]]] = []
        for first, last, cells in self._quoted_rows():
            if len(sample) < _SAMPLED_ROWS:
                sample.append([cell[:_SAMPLED_CHARACTERS] for cell in cells])
            if last > first:
                if len(spanning) <= _MOST_STRAY_PAIRS:
                    spanning.append((first, last, cells))
                cells = [_ESCAPED_RETURN.sub("\r", cell) for cell in cells]
            yield first, cells
        if len(spanning) > _MOST_STRAY_PAIRS:
            return
        suspects = [row for row in spanning if self._holds_rows(row[2], sample)]
        if suspects and 2 * len(suspects) >= len(spanning):
            raise self._stray_quotes(*suspects[0][:2])

    def _holds_rows(self, cells: list[str], sample: list[list[str]]) -> bool:
        """Return whether the lines of one row would, without its quotes, be rows themselves."""
        lines = [line for line in self._delimiter.join(cells).splitlines() if line.strip()]
        if self._width == 1:
            return len(lines) >= _LINES_IN_ONE_COLUMN
        # Prose has a space after its commas, and code indents its lines.
        separator = re.compile(re.escape(self._delimiter) + ("" if self._is_spaced else "(?! )"))
        splits = (separator.split(line) for line in lines if not line[0].isspace())
        rows = [row for row in splits if len(row) == self._width]
        if all(row[-1].strip() for row in sample if row):  # Verse ends its lines with commas.
            rows = [row for row in rows if row[-1].strip()]
        if len(rows) < _SURE_LINES:  # So few must also have ids or labels like the other rows'.
            others = [
                at for at, cell in enumerate(cells[: self._width]) if not re.search("[\r\n]", cell)
            ]
            seen = {(at, _shape(row[at])) for row in sample for at in others if at < len(row)}
            rows = [row for row in rows if any((at, _shape(row[at])) in seen for at in others)]
        return len(rows) > 1 and len(rows) >= _ROW_LIKE_SHARE * len(lines)

    @functools.cached_property
    def _is_quoted(self) -> bool:
        """Tell a CSV-quoted file from one whose quotes are part of its text.

        Common Voice has released TSVs of both kinds. A file counts as quoted only if all its quotes
        obey CSV's rules and one of them is something that only a CSV writer would produce.
        """
        evidence = ragged = quoted_commas = bare_commas = malformed = False
        for number, cells in self._raw_rows():
            ragged |= len(cells) != self._width and bool("".join(cells).strip())
            evidence |= len(cells) > 1 and all(map(_QUOTED_CELL.fullmatch, cells))
            for cell in cells:
                if not cell.startswith('"'):
                    bare_commas |= "," in cell
                    malformed |= '"' in cell
                elif _QUOTED_CELL.fullmatch(cell):
                    is_header = number == self._line and bool(self.start and self.start.has_header)
                    evidence |= is_header or cell == '""' or '""' in cell[1:-1]
                    quoted_commas |= "," in cell
                else:
                    malformed = True
            if malformed and ragged:
                # Quoted cells may hold tabs or line breaks. If so, CSV's rules even out the rows.
                try:
                    filled = (row for _, _, row in self._quoted_rows() if "".join(row).strip())
                    return all(len(row) == self._width for row in filled)
                except _QuotingError:
                    return False
        if malformed and self._width == 1:  # One column has no ragged rows to tell by.
            with contextlib.suppress(_QuotingError):
                spans = [(first, last) for first, last, _ in self._quoted_rows() if last > first]
                if spans and not evidence:
                    raise self._stray_quotes(*spans[0])
                return bool(spans)
        # Excel also quotes every cell that holds a comma.
        return not malformed and (evidence or (quoted_commas and not bare_commas))

    def _stray_quotes(self, first: int, last: int) -> InputError:
        return InputError(
            f"{self._file.path}, line {first}, opens a quote that closes on line {last}, which "
            f"makes one cell of {last - first + 1:,} lines that look like rows. If they are rows, "
            "remove the two quotes. If it is one cell, save the table as xlsx, Parquet or JSON "
            f"Lines. Or check {self._file.parameter}."
        )

    def _too_large(self, line: int) -> InputError:
        return InputError(
            f"{self._file.path}, line {line}, starts a row of over "
            f"{text_files.MAX_LINE_CHARACTERS:,} characters, {MAX_ROW_LINES:,} lines or "
            f"{MAX_ROW_SEPARATORS:,} separators. Look for a quote that is never closed, or check "
            f"{self._file.parameter}."
        )


class _QuotingError(InputError):
    """A row breaks the rules of CSV."""

    def __init__(self, file: text_files.TextFile, line: int, error: csv.Error) -> None:
        if "field limit" in str(error):
            super().__init__(
                f"{file.path}, line {line}, has a cell of over {MAX_CELL_CHARACTERS:,} characters, "
                f"or a quote that is never closed. Mend that row, or check {file.parameter}."
            )
        else:
            super().__init__(
                f"{file.path}, line {line}: a quoted cell is not closed properly ({error}). Put "
                "the whole cell in quotes and double the quotes inside it, or check "
                f"{file.parameter}."
            )


def _shape(cell: str) -> str:
    """Return one text for all numbers and codes, and any other cell as it is."""
    return "0" if re.fullmatch(r"(?=.*\d)\S+", cell.strip()) else cell.strip()


def _first_lines(file: text_files.TextFile) -> list[str]:
    lines = []
    for line in itertools.islice(file.lines(), headers.SEARCH_LINES):
        lines.append(line[:_SEARCHED_CHARACTERS])
        if len(line) > _SEARCHED_CHARACTERS:
            break
    return lines


class _Split(NamedTuple):
    """A table's first filled rows, as one delimiter cuts them. If it is raw, quotes are text."""

    delimiter: str
    is_raw: bool
    rows: list[Cells]


def _splits(lines: list[str], has_header: bool | None) -> list[_Split]:
    splits = []
    for delimiter, is_raw in itertools.product(_DELIMITERS, (False, True)):
        quote = None if is_raw else '"'
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        rows: list[Cells] = []
        first = 1
        for cells in reader:
            is_empty_text = cells == [""] and (rows or has_header is False)
            if "".join(cells).replace('""', "").strip() or is_empty_text:
                rows.append((first, cells))
            first = reader.line_num + 1
        if rows:
            splits.append(_Split(delimiter, is_raw, rows))
    return splits


def _choose(file: text_files.TextFile, splits: list[_Split], search: headers.Search) -> _Split:
    """Return the split that shows the wanted names, or else the one that gives even rows."""

    def naming(split: _Split) -> tuple[int, int, int]:
        count, negated = search.named(split.rows)
        line, cells = split.rows[-negated]
        return count, -line, len(cells)

    def evenness(split: _Split) -> tuple[bool, float, int, bool]:
        rows, width = [cells for _, cells in split.rows], headers.usual_width(split.rows)
        body = list(itertools.dropwhile(lambda cells: len(cells) == 1, rows))
        share = sum(len(cells) == width for cells in body) / len(body) if width > 1 else 0
        is_possible = not split.is_raw or split.delimiter in _RAW_DELIMITERS
        if share < _ROW_LIKE_SHARE or 2 * len(body) <= len(rows) or not is_possible:
            return False, 0, 0, False
        has_rows = bool(search.is_row and any(map(search.is_row, body)))
        return has_rows, share, len(body), split.delimiter == "\t"

    if naming(best := max(splits, key=naming))[0]:
        return best
    ranks = list(map(evenness, splits))
    if not max(ranks)[1]:  # One column, or rows that a later error will name.
        usual = "," if file.suffix == ".csv" else "\t"
        return next((split for split in splits if split.delimiter == usual), splits[0])
    evenest = [split for split, rank in zip(splits, ranks, strict=True) if rank == max(ranks)]
    if (first := evenest[0].delimiter) != (last := evenest[-1].delimiter):
        raise InputError(
            f"{file.path} splits into even rows at both {first!r} and {last!r}, and none of its "
            "lines names the wanted columns. Give it a header and name the columns as that does, "
            f"or check {file.parameter}."
        )
    return evenest[0]
