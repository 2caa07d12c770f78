"""Fill in a competition's sample submission: its header, its ids and their order."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from common import outputs, parameters, paths
from common.errors import InputError
from common.files import columns, tables, text_files

__all__ = ["NAME", "read_sample"]

NAME = "submission.csv"
_PARAMETER, _SHOWN = "SAMPLE_SUBMISSION", 6
# What `pandas.read_csv` takes for a missing value, even in quotes.
_NULLS = frozenset(
    [
        *("", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "None", "NULL", "null"),
        *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
    ]
)


class Filling(NamedTuple):
    """What a column can hold, in words, and how to take its cells from a model's results."""

    description: str
    cells: Callable[[Any], Sequence[Any]]


class Offer(NamedTuple):
    """All that a model can put into a submission.

    Attributes:
        fillings: By the name that a column, or `SUBMIT`, has for each.
        usual: The one for a lone column of any other name. Empty if there is none.
        for_fractions: The one that takes its place if the sample holds fractions.
        classes: These are the competition's own words, so its scorer takes even one such as `None`.
    """

    fillings: Mapping[str, Filling]
    usual: str = ""
    for_fractions: str = ""
    classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Submission:
    """A checked plan for `submission.csv`. With no sample, it has no columns.

    Attributes:
        rows: For each of the sample's ids, its place among the rows that are predicted.
        fillings: One for each column, with None for that of the ids.
        null_words: Words such as `None`, which this scorer is known to take.
    """

    header: Sequence[str] = ()
    ids: Sequence[str] = ()
    rows: Sequence[int] = ()
    fillings: Sequence[Filling | None] = ()
    null_words: frozenset[str] = frozenset()

    def write(self, results: Any, folder: Path) -> None:
        """Write the file. With no sample, move aside any that is of an earlier model."""
        if not self.header:
            outputs.move_aside(folder, [NAME])
            return
        table = pd.DataFrame(
            {
                place: pd.Series(own.cells(results)).to_numpy()[self.rows] if own else self.ids
                for place, own in enumerate(self.fillings)
            }
        )
        table = without_nulls(table, self.fillings.index(None), self.null_words)
        outputs.write_csv(folder / NAME, table.set_axis(self.header, axis=1))
        print(f"Wrote {folder / NAME}, with {len(table):,} rows.")


@dataclass(frozen=True)
class Sample:
    """A sample submission, or with no `path`, the lack of one.

    Attributes:
        id_column: The column that holds the ids in the data. None means the usual one.
        has_fractions: Whether any of its other cells is a number that is not whole.
        null_words: Those of its other cells that are words such as `None`. Its scorer takes these.
    """

    id_column: str | None
    path: Path | None = None
    header: Sequence[str] = ()
    id_place: int = 0
    ids: Sequence[str] = ()
    has_fractions: bool = False
    null_words: frozenset[str] = frozenset()

    def plan(
        self,
        ids: Iterable[str],
        offer: Offer,
        overruled: Sequence[str] = (),
        source: str = "TEST_DATA",
    ) -> Submission:
        """Check that every row and column can be filled, and print with what.

        Args:
            ids: Of the rows to be predicted, in their order.
            overruled: `SUBMIT`: a filling's name for each column but the ids', or one for all.
            source: The parameter that gives those rows.
        """
        if self.path is None:
            if overruled:
                raise InputError(f"SUBMIT is set, so set {_PARAMETER} too, or clear SUBMIT.")
            return Submission()
        rows = self._rows([own.strip() for own in ids], source)
        wanted = [name for place, name in enumerate(self.header) if place != self.id_place]
        names = _as_told(wanted, offer, overruled) if overruled else self._by_name(wanted, offer)
        fillings: list[Filling | None] = [offer.fillings[name] for name in names]
        print(f"{NAME} will have the {len(rows):,} ids of {self.path.name}, and:")
        for column, name in list(zip(wanted, names, strict=True))[:_SHOWN]:
            print(f"- {column!r}: {offer.fillings[name].description}")
        if len(wanted) > _SHOWN:
            print(f"- {len(wanted) - _SHOWN} more columns, chosen in the same way")
        taken = {offer.fillings[name].description for name in names}
        if others := [name for name, own in offer.fillings.items() if own.description not in taken]:
            print(f"For anything else, set SUBMIT. It also takes {_listed(others)}.")
        fillings.insert(self.id_place, None)
        return Submission(self.header, self.ids, rows, fillings, self.null_words | {*offer.classes})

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

    def _by_name(self, wanted: Sequence[str], offer: Offer) -> list[str]:
        names = [_match(column, offer) for column in wanted]
        if len(names) == 1 and names[0] in ("", offer.usual):
            names = [(self.has_fractions and offer.for_fractions) or offer.usual]
        if unknown := [column for column, name in zip(wanted, names, strict=True) if not name]:
            remedy = f"Set SUBMIT to one of those for each of the {len(wanted)} columns, or check"
            raise InputError(
                f"{self.path} has columns that cannot be filled: {_listed(unknown)}. The model "
                f"gives {_listed(list(offer.fillings))}. "
                f"{remedy if len(offer.fillings) > 1 else 'Check'} {_PARAMETER} and ID_COLUMN."
            )
        return names


def read_sample(source: paths.PathLike, id_column: str = "", code_page: str = "") -> Sample:
    """Return the sample submission in a table of any format. `source` may be empty.

    Args:
        id_column: The column of ids in the data. It is the sample's too, if the sample has one
            of that name. Otherwise the sample's first column is.
    """
    if not str(source):
        return Sample(id_column or None)
    path, *more = paths.find_tables(source, tables.SUFFIXES, _PARAMETER)
    if more:
        raise InputError(f"{_PARAMETER} matches {path} and {more[0]}. Set it to one file.")
    file = text_files.TextFile(path, _PARAMETER, code_page)
    table = tables.UserTable(file, [], is_wide=True)
    header = list(table.header)
    while header and not header[-1].strip():  # A spreadsheet may add empty columns.
        header.pop()
    if len(header) < 2:
        raise InputError(
            f"{path} has the header {header}, and needs a column of ids and one to fill. Check "
            f"{_PARAMETER}."
        )
    named = table.find({}, {"ID_COLUMN": [id_column]}) if id_column else {}
    place, ids, has_fractions = named.get("ID_COLUMN", 0), [], False
    nulls: frozenset[str] = frozenset()
    for _, cells in table.rows({str(at): at for at in range(len(header))}):
        ids.append(cells.pop(str(place)))
        has_fractions = has_fractions or any(map(_is_fraction, cells.values()))
        nulls |= _NULLS.intersection(cells.values())
    _check_ids(list(map(str.strip, ids)), path, f"Check {_PARAMETER} and ID_COLUMN.")
    in_data = header[place] if named or not id_column else id_column
    return Sample(in_data, path, header, place, ids, has_fractions, nulls - {""})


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
        is_null = table[column].isin(_NULLS - taken)
        padded.loc[is_null, column] += " "
        count += is_null.sum()
    if count:
        print(
            f"{count:,} cells are empty or a word such as NA, which Kaggle would refuse as null. "
            "Each is written with a space after it."
        )
    return padded


def _as_told(wanted: Sequence[str], offer: Offer, told: Sequence[str]) -> list[str]:
    if len(told) == 1 and len(wanted) > 1:  # Such as `label`, for columns named after classes.
        own = [_match(f"{_match(column, offer)} {told[0]}", offer) for column in wanted]
        if all(own):
            return own
    if len(told) != len(wanted):
        raise InputError(
            f"SUBMIT has {len(told)} entries, and {_PARAMETER} has {len(wanted)} columns to fill: "
            f"{_listed(wanted)}. Give SUBMIT one for each."
        )
    for name in told:
        if not _match(name, offer):
            raise InputError(
                f"SUBMIT has {name!r}, which the model does not give."
                f"{parameters.suggest(name, offer.fillings)} Choose from "
                f"{_listed(list(offer.fillings))}."
            )
    return [_match(name, offer) for name in told]


def _match(name: str, offer: Offer) -> str:
    """Return the one filling of that name, in any letter case or spelling of a number."""

    def compared(text: str) -> object:
        with contextlib.suppress(ValueError):
            return float(text)
        return columns.plain(text)

    if name in offer.fillings:
        return name
    found = [own for own in offer.fillings if compared(own) == compared(name)]
    return found[0] if len(found) == 1 else ""


def _check_ids(ids: Sequence[str], holder: object, remedy: str) -> None:
    if not ids:
        raise InputError(f"{holder} has no rows. {remedy}")
    if "" in ids:
        raise InputError(f"{holder} has no id in its row {ids.index('') + 1}. {remedy}")
    if repeated := [own for own, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{holder} repeats {len(repeated):,} ids: {_listed(repeated)}. {remedy}")


def _is_fraction(cell: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(cell.replace(",", ".")) % 1 > 0
    return False


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN)
    return ", ".join(repr(name[:40]) for name in names[:_SHOWN]) + more
