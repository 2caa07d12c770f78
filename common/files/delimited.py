"""Split a text table into cells, however it was encoded, separated and quoted."""

import codecs
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from common.errors import InputError

Cells = tuple[int, list[str]]  # A row's first line number, and its cells.

MAX_CELL_CHARACTERS, MAX_LINE_CHARACTERS = 16 * 2**20, 64 * 2**20
HEADER_SEARCH_LINES = 30
_HEADER_CHARACTERS = 2**20
_DELIMITERS = "\t,;|"
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


def encoding_of(path: Path) -> str:
    """Return the codec of `path`: UTF-16 or UTF-32 where it shows, and otherwise UTF-8."""
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8-sig"


def lines(path: Path, parameter: str, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Yield the lines of a text file, with their line ends. None may exceed `limit` characters."""
    encoding = encoding_of(path)
    # Escaped bytes let the error name its line; the decoder itself reads far ahead.
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    number = 0
    try:
        with path.open(encoding=encoding, errors=errors, newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise InputError(
                        f"{path}, line {number}, has over {limit:,} characters, the most for one "
                        f"row. Check that it is a text file, and {parameter}."
                    )
                line.encode()
                yield line
    except UnicodeError:
        raise InputError(
            f"{path}, line {number}, is not UTF-8 or UTF-16 text. Save it as UTF-8 (in Excel, "
            f'"CSV UTF-8"), or check {parameter}.'
        ) from None


def read(path: Path, parameter: str, score: Callable[[list[str]], int]) -> Iterator[Cells]:
    """Yield the header and then every row. Lines above the header are passed over.

    Args:
        score: How many of the wanted columns a list of cells names.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    start = list(itertools.islice(lines(path, parameter), HEADER_SEARCH_LINES))
    candidates = [
        (score(cells), -number, len(cells), delimiter)
        for number, line in enumerate(start)
        if line.strip()
        for delimiter in _DELIMITERS
        for cells in csv.reader(
            [line[:_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True
        )
    ]
    if not candidates:
        return
    _, position, width, delimiter = max(candidates, key=lambda candidate: candidate[:3])
    skip = -position
    if width == 1:
        delimiter = "," if path.suffix.lower() == ".csv" else "\t"

    def body() -> Iterator[str]:
        return itertools.islice(lines(path, parameter), skip, None)

    if delimiter == "\t" and not _tabs_are_quoted(body, width):
        for number, line in enumerate(body(), skip + 1):
            yield number, line.rstrip("\r\n").split("\t")
        return
    spaced = width > 1 and start[skip].count(f"{delimiter} ") == width - 1
    reader = csv.reader(body(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    number = skip + 1
    try:
        for cells in reader:
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, line {number}, has a cell of over {MAX_CELL_CHARACTERS:,} characters, or "
                f"a quote that is never closed. Mend that row, or check {parameter}."
            ) from None
        raise InputError(
            f"{path}, line {number}: a quoted cell is not closed properly ({error}). Put the "
            f"whole cell in quotes and double the quotes inside it, or check {parameter}."
        ) from None


def _tabs_are_quoted(body: Callable[[], Iterator[str]], width: int) -> bool:
    """Tell a CSV-quoted TSV from one whose quotes are part of its text.

    Common Voice has released both. A file counts as quoted only if all its quotes obey
    CSV's rules and one of them is something that only a CSV writer would produce.
    """
    evidence = ragged = quoted_commas = bare_commas = malformed = False
    for number, line in enumerate(body()):
        cells = line.rstrip("\r\n").split("\t")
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
            rows = csv.reader(body(), delimiter="\t", strict=True)
            return all(len(cells) == width for cells in rows if "".join(cells).strip())
        except csv.Error:
            return False
    # Excel also quotes every cell that holds a comma.
    return not malformed and (evidence or (quoted_commas and not bare_commas))
