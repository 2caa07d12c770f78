"""Count what the label columns hold: markers for no label, numbers, ticks and words."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NoReturn, Protocol

import numpy as np

from common.errors import InputError
from common.text.labels import cells, spellings
from common.text.tasks import JOINER, Example

_MOST_ROUNDED = 0.1  # Three shares of 0.3.


class Rows(Protocol):
    """What is needed here of a `Corpus`."""

    @property
    def classes(self) -> dict[str, str | None]: ...
    @property
    def note(self) -> str: ...
    @property
    def sources(self) -> Sequence[object]: ...
    def __iter__(self) -> Iterator[Example]: ...


class LabelColumns:
    """The different contents of the label columns, with how many rows have each.

    Attributes:
        counts: Those of training and validation together.
        kept: The labels that are taken as written: the user's, and those of the model's head.
        labelled: The contents that have no marker for no label.
        values: For each column, the number of each cell that has one.
        words: The cells that are neither markers nor numbers.
    """

    def __init__(
        self,
        train: Rows,
        valid: Rows,
        columns: list[str],
        problem: str,
        head: Sequence[str],
        no_label: Sequence[str],
        keep_labels: Sequence[str],
    ) -> None:
        self.train, self.valid, self.columns, self.problem = train, valid, columns, problem
        self.no_label, self.keep_labels = no_label, keep_labels
        train.classes.clear()  # The cell may have run before.
        valid.classes.clear()
        self.in_train = Counter(example.targets[0] for example in train)
        in_valid = Counter(example.targets[0] for example in valid)
        # With a note, the rows that validate are the training rows.
        self.counts = self.in_train | in_valid if valid.note else self.in_train + in_valid
        self.kept = {*keep_labels, *head}
        self.cells = {cell for row in self.counts for cell in row.split(JOINER)}
        self.markers = self.markers_among(self.cells)
        self.cells -= self.markers
        self.labelled = [row for row in self.counts if self.markers.isdisjoint(row.split(JOINER))]

    def __str__(self) -> str:
        return repr(self.columns[0]) if len(self.columns) == 1 else f"{len(self.columns)} columns"

    def markers_among(self, labels: Collection[str]) -> set[str]:
        """Return those that mean no label."""
        markers = spellings.markers(labels, self.no_label)
        return markers if self.no_label else markers - (self.kept - {""})

    def read_numbers(self, mark: str) -> None:
        """Find the `values` and the `words`, and in columns of ticks, what the blanks mean."""
        mark, self.doubtful_number = (mark, "") if mark else cells.decimal_mark(self.cells)
        by_column = [*map(set, zip(*(row.split(JOINER) for row in self.counts), strict=True))]
        self.values = [cells.values(column - self.markers, mark) for column in by_column]
        self.numbers = {number for column in self.values for number in column.values()}
        pairs = zip(by_column, self.values, strict=True)
        self.words = {cell for column, read in pairs for cell in column - {*read}} - self.markers
        may_be_ticks = self.problem != "regression" and (
            self.problem == "multi_label" or by_column[1:]
        )
        if may_be_ticks and self.markers and not self.words and {1} <= self.numbers <= {0, 1}:
            self.labelled += self._rows_whose_blanks_mean_no()

    def _rows_whose_blanks_mean_no(self) -> list[str]:
        """A blank means no in a column that never says no, and elsewhere that a label is absent."""
        blank = min(self.markers)  # The empty cell, or if there is none, what stands for it.
        has_no = [0 in column.values() for column in self.values]
        empty: list[str] = []
        ticked: list[str] = []
        mixed: list[str] = []
        for row in self.counts:
            parts = row.split(JOINER)
            if set(parts) == {blank}:
                empty.append(row)
            elif self.markers & set(parts) == {blank}:
                is_mixed = blank in itertools.compress(parts, has_no)
                (mixed if is_mixed else ticked).append(row)
        if "" in self.keep_labels:
            return empty + ticked + mixed
        if blank in self.no_label or self.problem == "single_label":
            return ticked
        skip = f"set NO_LABEL={sorted(self.markers)}."
        if not blank and self.total(mixed) > max(5, self.counts.total() / 10):
            self.ask(
                f"has {self.total(mixed):,} rows with empty cells among the 0s and 1s of its "
                f"{self}. If those mean 0, set KEEP_LABELS={[*self.keep_labels, '']}. If they are "
                f"missing labels, and the rows are to be skipped, {skip}"
            )
        if empty and not any(has_no) and self.problem == "auto":
            self.ask(
                f"has {self.total(empty):,} rows with no tick in its {self}. If no label applies "
                f"to them, set PROBLEM='multi_label'. If they have not been labelled, {skip}"
            )
        return ticked if any(has_no) else empty + ticked

    def total(self, rows: Collection[str]) -> int:
        """Return how many rows have these contents."""
        return sum(self.counts[row] for row in rows)

    def table(self) -> np.ndarray:
        """Return the numbers of the `labelled` contents, as `(contents, columns)`."""
        pairs = (zip(self.values, row.split(JOINER), strict=True) for row in self.labelled)
        table = [[column.get(cell, 0.0) for column, cell in row] for row in pairs]
        return np.reshape(table, (-1, len(self.columns)))

    def are_one_hot(self) -> bool:
        """Return whether every row has a 1 in just one of its columns, and a 0 in the others."""
        return not self.words and self.numbers <= {0, 1} and all(self.table().sum(axis=1) == 1)

    def add_up(self) -> np.ndarray:
        """Return for each of the `labelled` contents whether it is shares of 1, or of 100%."""
        table = self.table() / (100 if any("%" in cell for cell in self.cells) else 1)
        # Each share may have been rounded to the digits that the file has.
        digits = next((n for n in range(1, 6) if np.allclose(table, table.round(n), 0, 1e-9)), 6)
        slack = min(len(self.columns) * 0.5 * 10.0**-digits, _MOST_ROUNDED) + 1e-6
        return (abs(table.sum(axis=1) - 1) <= slack) & (table >= 0).all(axis=1)

    def read_as(self, labels: Mapping[str, str]) -> None:
        """Have both corpora give these contents as these labels, and skip all others."""
        changes = {row: labels.get(row) for row in self.counts if labels.get(row) != row}
        unused = self.counts.keys() - labels.keys()
        # A row with some of its labels is a loss, unless the user has said how it is marked.
        usual = self.markers.difference(self.no_label)
        for row in unused:
            if (parts := set(row.split(JOINER))) & usual and parts - self.markers:
                changes[row] = ""
        self.train.classes.update(changes)
        self.valid.classes.update(changes)
        if unused:
            print(
                f"Skipping {self.total(unused):,} rows that lack a label, marked by "
                f"{sorted(self.markers)}. If any of those is a label, list it in KEEP_LABELS."
            )

    def ask(self, question: str) -> NoReturn:
        """Raise an error about the data as a whole."""
        raise InputError(f"{self.train or self.valid} {question}")

    def refuse(self, odd: Collection[str], complaint: str) -> NoReturn:
        """Raise an error about the first row that has one of the `odd` cells."""
        for data in (self.train, self.valid):
            for example in data:
                for column, cell in zip(
                    self.columns, example.targets[0].split(JOINER), strict=True
                ):
                    if cell in odd:
                        where = f"{data}, row {example.id}, has {cell[:60]!r} in {column!r}"
                        raise InputError(f"{where}, {complaint}")
        self.ask("has no labelled row. Check LABEL_COLUMN.")

    def if_unlabelled(self, odd: Collection[str]) -> str:
        """Return the advice for cells that may be markers."""
        markers = sorted({*self.no_label, *self.markers - {""}, *sorted(odd)[:20]})
        return f"If it means no label, set NO_LABEL={markers}."

    def check_decimal_mark(self) -> None:
        """Ask if a number has two readings."""
        if self.doubtful_number:
            readings = cells.amount(self.doubtful_number)[1]
            self.refuse(
                {self.doubtful_number},
                "where the mark in LABEL_COLUMN may be for thousands or decimals. "
                + " ".join(f"For {n:g}, set DECIMAL_MARK={m!r}." for m, n in readings.items()),
            )
