"""Fill in a competition's sample submission: its header, its ids and their order."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from common import outputs, parameters, paths
from common.errors import InputError
from common.files import columns, scored_copy, tables, text_files

__all__ = ["NAME", "read_sample"]

NAME = "submission.csv"
_PARAMETER, _SHOWN = "SAMPLE_SUBMISSION", 6
_EXAMPLE_ROWS = 1000  # These show what each column looks like.
_ID_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|key|index)$)|[a-z]I[dD]$")
_FRACTION = re.compile(r"-?\d*[.,]\d+(?:[eE]-?\d+)?")
# What `pandas.read_csv` takes for a missing value, even in quotes.
NULLS = frozenset(
    [
        *("", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "None", "NULL", "null"),
        *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
    ]
)


class Column(NamedTuple):
    """One of the sample's columns: its header, and the different cells of its first rows."""

    name: str
    examples: tuple[str, ...] = ()


class ColumnSource(NamedTuple):
    """What a column can hold, in words, and how to take its cells from a model's results."""

    description: str
    cells: Callable[[Any], Any]


class UnclearColumnError(Exception):
    """The arguments are what is unclear, and then each name for `SUBMIT` that would settle it."""


class AvailableColumns:
    """All that a model can put into a submission. A classifier's also goes by the sample's cells.

    Args:
        sources: By the name that a column, or `SUBMIT`, has for each.
        usual: The one for a lone column of any other name. Empty if there is none.
        classes: These are the competition's own words, so its scorer takes even one such as `None`.
    """

    def __init__(
        self, sources: Mapping[str, ColumnSource], usual: str = "", classes: Sequence[str] = ()
    ) -> None:
        self.sources, self.usual, self.classes = sources, usual, classes
        self._names: dict[object, str] = {}
        for name in sources:
            self._names[_key(name)] = "" if _key(name) in self._names else name

    def named(self, name: str) -> str:
        """Return the one source of that name, in any letter case or spelling of a number."""
        return name if name in self.sources else self._names.get(_key(name), "")

    def output_of(self, column: Column) -> str:
        """Return the source that a column is named after, if there is one."""
        return self.named(column.name)

    def choose(self, column: Column, *, is_alone: bool) -> ColumnSource | None:
        """Return what fills a column when `SUBMIT` is empty."""
        return self.sources.get(self.output_of(column) or (self.usual if is_alone else ""))

    def as_told(self, column: Column, name: str) -> ColumnSource | None:
        """Return what fills a column when `SUBMIT` has `name` for it."""
        return self.sources.get(self.named(name))

    def prepare(self, results: Any) -> Any:
        """Return a model's results as the sources take them."""
        return results

    def mismatch(self, column: Column, written: pd.Series) -> str:
        """Return how the cells that are `written` differ in kind from the sample's, if they do."""
        return ""


@dataclass(frozen=True)
class Submission:
    """A checked plan for `submission.csv`. With no sample, it has no columns.

    Attributes:
        rows: For each of the sample's ids, its place among the rows that are predicted.
        sources: One for each column, with None for that of the ids.
        null_words: Words such as `None`, which this scorer is known to take.
        like: By their places, the sample's columns that the finished ones must resemble.
    """

    header: Sequence[str] = ()
    ids: Sequence[str] = ()
    rows: Sequence[int] = ()
    sources: Sequence[ColumnSource | None] = ()
    null_words: frozenset[str] = frozenset()
    offer: AvailableColumns = field(default_factory=lambda: AvailableColumns({}))
    like: Mapping[int, Column] = field(default_factory=dict)

    def write(self, results: Any, folder: Path) -> None:
        """Check and write the file. With no sample, move aside any that is of an earlier model."""
        if not self.header:
            outputs.move_aside(folder, [NAME])
            return
        if len(results) != len(self.rows):
            raise InputError(
                f"There are {len(results):,} predictions for the {len(self.rows):,} ids of "
                f"{_PARAMETER}. Run the cell that plans the submission again."
            )
        results, rows = self.offer.prepare(results), pd.Index(self.rows)
        table = pd.DataFrame(
            {
                place: pd.Series(source.cells(results)).to_numpy()[rows] if source else self.ids
                for place, source in enumerate(self.sources)
            }
        )
        for place, column in self.like.items():
            if mismatch := self.offer.mismatch(column, table[place]):
                raise InputError(f"The sample's column {column.name!r} {mismatch}. Set SUBMIT.")
        table = without_nulls(table, self.sources.index(None), self.null_words)
        outputs.write_csv(folder / NAME, table.set_axis(self.header, axis=1))
        print(f"Wrote {folder / NAME}, with {len(table):,} rows.")
        hand_in(folder / NAME)


@dataclass(frozen=True)
class Sample:
    """A sample submission, or with no `path`, the lack of one.

    Attributes:
        id_column: The column that holds the ids in the data. None means the usual one.
        to_fill: Its other columns, by their places.
        null_words: Those of their cells that are words such as `None`. Its scorer takes these.
    """

    id_column: str | None
    path: Path | None = None
    header: Sequence[str] = ()
    ids: Sequence[str] = ()
    to_fill: Mapping[int, Column] = field(default_factory=dict)
    null_words: frozenset[str] = frozenset()

    def plan(
        self,
        ids: Iterable[str],
        offer: AvailableColumns,
        overruled: str | Sequence[str] = (),
        source: str = "TEST_DATA",
    ) -> Submission:
        """Check that every row and column can be filled, and print with what.

        Args:
            ids: Of the rows to be predicted, in their order.
            overruled: `SUBMIT`: a source's name for each column but the ids', or one for all.
            source: The parameter that gives those rows.
        """
        told = [overruled] if overruled and isinstance(overruled, str) else list(overruled)
        if self.path is None:
            if told:
                raise InputError(f"SUBMIT is set, so set {_PARAMETER} too, or clear SUBMIT.")
            return Submission()
        rows = self._rows([row_id.strip() for row_id in ids], source)
        chosen = self._sources(offer, self._one_for_each(offer, told) if told else [])
        print(f"{NAME} will have the {len(rows):,} ids of {self.path.name}, and:")
        for place, column in itertools.islice(chosen.items(), _SHOWN):
            print(f"- {self.header[place]!r}: {column.description}")
        if len(chosen) > _SHOWN:
            print(f"- {len(chosen) - _SHOWN} more columns, chosen in the same way")
        taken = {column.description for column in chosen.values()}
        if others := [name for name, own in offer.sources.items() if own.description not in taken]:
            print(f"For anything else, set SUBMIT. It also takes {_listed(others)}.")
        sources = [chosen.get(place) for place in range(len(self.header))]
        taken_words, like = self.null_words | {*offer.classes}, {} if told else self.to_fill
        return Submission(self.header, self.ids, rows, sources, taken_words, offer, like)

    def _rows(self, ids: Sequence[str], source: str) -> list[int]:
        if not ids:
            raise InputError(
                f"{_PARAMETER} is set, and there are no rows to predict. Set {source}."
            )
        _check_ids(ids, source, f"Check {source} and ID_COLUMN.")
        places, wanted = {own: row for row, own in enumerate(ids)}, list(map(str.strip, self.ids))
        for absent, holder, other in (
            ([own for own in wanted if own not in places], self.path, source),
            (sorted(places.keys() - set(wanted), key=places.__getitem__), source, self.path),
        ):
            if absent:
                raise InputError(
                    f"{holder} has {len(absent):,} ids that {other} lacks: {_listed(absent)}. "
                    f"Check that {_PARAMETER} and {source} are of one test set, and ID_COLUMN."
                )
        return [places[own] for own in wanted]

    def _one_for_each(self, offer: AvailableColumns, told: list[str]) -> list[str]:
        wanted = self.to_fill.values()
        if len(told) == 1 and len(wanted) > 1:  # Such as `label`, for columns named after classes.
            names = [offer.named(f"{offer.output_of(column)} {told[0]}") for column in wanted]
            if all(names) and all(map(offer.output_of, wanted)):
                return names
        if len(told) != len(wanted):
            raise InputError(
                f"SUBMIT has {len(told)} entries, and {_PARAMETER} has {len(wanted)} columns to "
                f"fill: {_listed([column.name for column in wanted])}. Give SUBMIT one for each."
            )
        return told

    def _sources(self, offer: AvailableColumns, told: Sequence[str]) -> dict[int, ColumnSource]:
        chosen, is_alone = {}, len(self.to_fill) == 1
        for number, (place, column) in enumerate(self.to_fill.items()):
            try:
                if told:
                    source = offer.as_told(column, told[number])
                else:
                    source = offer.choose(column, is_alone=is_alone)
            except UnclearColumnError as error:
                doubt, *names = error.args
                line = "set SUBMIT={!r}" if is_alone else "give it {!r} in SUBMIT"
                choices = "".join(
                    f" For {choice.description}, {line.format(name)}."
                    for name in names
                    if (choice := offer.as_told(column, name))
                )
                raise InputError(
                    f"In {self.path}, the column {column.name!r} {doubt}.{choices}"
                ) from None
            if source:
                chosen[place] = source
            elif told:
                raise InputError(
                    f"SUBMIT has {told[number]!r}, which the model does not give."
                    f"{parameters.suggest(told[number], offer.sources)} Choose from "
                    f"{_listed(list(offer.sources))}."
                )
        if unknown := [self.header[place] for place in self.to_fill if place not in chosen]:
            remedy = f"Set SUBMIT to one of those for each of the {len(self.to_fill)} columns, or"
            raise InputError(
                f"{self.path} has columns that cannot be filled: {_listed(unknown)}. The model "
                f"gives {_listed(list(offer.sources))}. "
                f"{f'{remedy} check' if len(offer.sources) > 1 else 'Check'} {_PARAMETER} and "
                "ID_COLUMN."
            )
        return chosen


def read_sample(source: paths.PathLike, id_column: str = "", code_page: str = "") -> Sample:
    """Return the sample submission in a table of any format. `source` may be empty.

    Args:
        id_column: The name or number of the column of ids in the data. It is the sample's too, if
            the sample has one of that name. Otherwise the sample's cells show which is.
    """
    if not str(source):
        return Sample(id_column or None)
    path, *more = paths.find_tables(source, tables.SUFFIXES, _PARAMETER)
    if more:
        raise InputError(f"{_PARAMETER} matches {path} and {more[0]}. Set it to one file.")
    table = tables.UserTable(text_files.TextFile(path, _PARAMETER, code_page), [], has_header=True)
    header = list(table.header)
    while header and not header[-1].strip():  # A spreadsheet may add empty columns.
        header.pop()
    if len(header) < 2:
        raise InputError(
            f"{path} has the header {header}, and needs a column of ids and one to fill. Check "
            f"{_PARAMETER}."
        )
    places = {str(place): place for place in range(len(header))}
    # Values, since as text a Parquet file's 0.0 would be 0.
    first = [row.cells for row in itertools.islice(table.values(places), _EXAMPLE_ROWS)]
    to_fill = {}
    for key, place in places.items():
        examples = (str(cells[key]).strip() for cells in first if cells[key] is not None)
        to_fill[place] = Column(header[place], tuple(dict.fromkeys(filter(None, examples))))

    is_name = id_column and not columns.is_number(id_column)
    named = table.find({}, {"ID_COLUMN": [id_column]}) if is_name else {}
    place = named.get("ID_COLUMN", max(to_fill, key=lambda at: _like_ids(to_fill[at], len(first))))
    del to_fill[place]
    ids: list[str] = []
    nulls: frozenset[str] = frozenset()
    for _, cells in table.rows(places):
        ids.append(cells.pop(str(place)))
        nulls |= NULLS.intersection(cells.values())
    _check_ids(list(map(str.strip, ids)), path, f"Check {_PARAMETER} and ID_COLUMN.")
    in_data = header[place] if named or not id_column else id_column
    return Sample(in_data, path, header, ids, to_fill, nulls - {""})


def hand_in(path: Path) -> None:
    """On Kaggle, also put a finished `submission.csv` where a competition looks for it."""
    with outputs.writing(Path(NAME).absolute()):
        scored_copy.make(path)


def without_nulls(
    table: pd.DataFrame, id_column: str | int, taken: frozenset[str] = frozenset()
) -> pd.DataFrame:
    """Return a submission with a space after each text that a scorer would read as missing.

    Kaggle refuses a file with a null cell, though no text at all may be the right prediction.

    Args:
        taken: Words that this scorer is known to read as they are.
    """
    padded, count = table.copy(), 0
    for column in table.select_dtypes(exclude=["number", "bool"]).columns.difference([id_column]):
        is_null = table[column].isin(NULLS - taken)
        padded.loc[is_null, column] += " "
        count += is_null.sum()
    if count:
        print(
            f"{count:,} cells are empty or a word such as NA, which Kaggle would refuse as null. "
            "Each is written with a space after it."
        )
    return padded


def _like_ids(column: Column, rows: int) -> tuple[bool, ...]:
    """Return the signs that a column holds the ids, strongest first."""
    is_varied = len(column.examples) > rows / 2
    are_fractions = bool(column.examples) and all(map(_FRACTION.fullmatch, column.examples))
    is_named = bool(_ID_NAME.search(column.name.strip()))
    return is_varied and is_named, is_varied and not are_fractions, is_named, is_varied


def _key(name: str) -> object:
    try:
        return float(name) if any(map(str.isdigit, name)) else columns.plain(name)
    except ValueError:
        return columns.plain(name)


def _check_ids(ids: Sequence[str], holder: object, remedy: str) -> None:
    if not ids:
        raise InputError(f"{holder} has no rows. {remedy}")
    if "" in ids:
        raise InputError(f"{holder} has no id in its row {ids.index('') + 1}. {remedy}")
    if repeated := [own for own, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{holder} repeats {len(repeated):,} ids: {_listed(repeated)}. {remedy}")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(repr(name[:40]) for name in names[:_SHOWN]) + more
