"""Tell from the label columns which problem they pose, and what the head's outputs must be."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from common import parameters, paths, progress
from common.errors import InputError
from common.text.corpus import Corpus
from common.text.pipeline import cells, scores, spellings
from common.text.targets import MULTI, PROBLEMS, REGRESSION, SINGLE, Targets
from common.text.tasks import JOINER

__all__ = ["choose"]

_MAX_LABELS = 100_000
_NONE_OF_ITS_OWN = (
    "This MODEL has no labels of its own. Set TRAIN_DATA, which supplies them, or set MODEL to the "
    "model folder of a run."
)
_FEW_VALUES = 10  # So few different fractions may as well be the names of classes.
_FAR_FROM_ONE = 5  # Targets whose standard deviation is this many times off 1 are rescaled.
_LARGEST = 1e18  # Above this, float32 cannot hold a square.


@progress.waiting("Finding the labels")
def choose(
    train: Corpus,
    valid: Corpus,
    columns: str | Sequence[str],
    problem: str = "auto",
    known: Targets | None = None,
    no_label: Sequence[str] = (),
) -> Targets:
    """Return the targets, having printed the choice. Rows with no label are skipped from now on.

    Args:
        columns: `LABEL_COLUMN`: one or several.
        problem: `auto` decides where the data is clear, and otherwise raises an error that asks.
        known: Those of the checkpoint's own head, which are kept if they suit the data.
        no_label: The markers for no label. By default, the usual ones.
    """
    problem = parameters.one_of("PROBLEM", problem, ["auto", *PROBLEMS])
    if not (train or known):
        raise InputError(_NONE_OF_ITS_OWN)
    rows = _Rows(train, valid, paths.as_list(columns), no_label)
    rows.is_auto = problem == "auto"
    if known and not train:
        if problem not in ("auto", known.problem):
            raise InputError(f"MODEL was trained for {known.problem}. Set PROBLEM='auto'.")
        problem, reason = known.problem, "MODEL was trained for it"
    elif problem == "auto":
        problem, reason = _decide(rows, known)
    else:
        reason = "you set it"
    known = known if known and known.problem == problem else None

    if known and not (train or valid):
        found = known
    elif problem == SINGLE:
        found = _classes(rows, known)
    elif problem == MULTI and len(rows.columns) == 1 and rows.are_lists(known):
        found = _listed(rows, known)
    else:
        found = _numbers(rows, problem, known)
    names = ", ".join(found.names[:20]) + " …" * (len(found.names) > 20)
    print(f"PROBLEM is {problem}, because {reason}.")
    kind = ("target" if problem == REGRESSION else "label") + "s" * (len(found.names) > 1)
    print(f"{len(found.names)} {kind}: {names}")
    return found


class _Rows:
    """The different contents of the label columns, with how many rows have each.

    Attributes:
        counts: Those of training, and those of validation.
        labelled: Both together, less the rows that have a marker for no label in any column.
        cells: The same, a cell at a time.
        is_auto: The user has not said which problem they pose.
    """

    is_auto = False

    def __init__(
        self, train: Corpus, valid: Corpus, columns: list[str], no_label: Sequence[str]
    ) -> None:
        self.train, self.valid, self.columns, self.no_label = train, valid, columns, no_label
        self.counts = _count(train), _count(valid)
        every = self.counts[0] + self.counts[1]
        found = {cell for row in every for cell in row.split(JOINER)}
        self.markers = {"", *spellings.markers_among(list(found), found - {""}, no_label)}
        self.labelled = Counter(
            {row: n for row, n in every.items() if self.markers.isdisjoint(row.split(JOINER))}
        )
        self.cells = {cell for row in self.labelled for cell in row.split(JOINER)}
        self.values = {cells.value(cell) for cell in self.cells}

    def __str__(self) -> str:
        return repr(self.columns[0]) if len(self.columns) == 1 else f"{len(self.columns)} columns"

    def are_lists(self, known: Targets | None) -> bool:
        """Return whether a multi-label problem's one column names labels, and is not one."""
        if known and not self.train:
            return bool(known.separator) or len(known.names) > 1
        are_shares = all(value is not None and 0 <= value <= 1 for value in self.values)
        return not are_shares or bool(cells.combination(self.labelled))

    def are_one_hot(self) -> bool:
        """Return whether every row has a 1 in just one of its columns, and a 0 in the others."""
        ones = (list(map(cells.value, row.split(JOINER))).count(1) for row in self.labelled)
        return self.values <= {0, 1} and all(count == 1 for count in ones)

    def skip(self, unlabelled: Collection[str]) -> None:
        """Have both corpora skip the rows with these contents."""
        for data in (self.train, self.valid):
            data.classes.update(dict.fromkeys(unlabelled))

    def skip_unlabelled(self) -> None:
        """Have both corpora skip all but the `labelled` rows."""
        self.skip({*self.counts[0], *self.counts[1]} - self.labelled.keys())

    def refuse(self, odd: Collection[str], complaint: str) -> NoReturn:
        """Raise an error about the first row that has one of the `odd` cells or labels."""
        for data in (self.train, self.valid):
            for example in data:
                parts = example.targets[0].split(JOINER)
                for column, cell in zip(self.columns, parts, strict=False):
                    if cell in odd:
                        where = f"{data}, row {example.id}, has {cell[:60]!r} in {column!r}"
                        raise InputError(f"{where}, {complaint}")
        raise InputError(f"{self.train or self.valid} has no labelled row. Check LABEL_COLUMN.")


def _decide(rows: _Rows, known: Targets | None) -> tuple[str, str]:
    """Return the problem, and the reason for it."""
    if known and known.problem != SINGLE and set(known.names) == set(rows.columns):
        return known.problem, f"MODEL was trained for it, on {rows}"
    numbers = {value for value in rows.values if value is not None}
    words = {cell for cell in rows.cells if cells.value(cell) is None}
    if len(rows.columns) > 1:
        if words or not numbers:
            rows.refuse(words, "and several label columns must hold numbers. Check LABEL_COLUMN.")
        if rows.are_one_hot():
            _ask(rows, "has a 1 in exactly one of its label columns in every row", SINGLE, MULTI)
        if numbers == {-1, 0, 1}:
            rows.refuse(
                {cell for cell in rows.cells if cells.value(cell) == -1},
                "beside 0 and 1. If it means no label, put it in NO_LABEL. If it is a quantity, "
                "set PROBLEM='regression'.",
            )
        if numbers <= {0, 1}:
            return MULTI, f"the {rows} hold only 0 and 1"
        return REGRESSION, f"the {rows} hold numbers other than 0 and 1"

    if rows.cells and all(cells.as_list(cell) is not None for cell in rows.cells):
        return MULTI, f"{rows} holds lists"
    if example := cells.combination(rows.labelled):
        choices = [MULTI, SINGLE, *[REGRESSION] * (not words)]
        _ask(rows, f"has cells such as {example[:60]!r} in {rows}, which may be lists", *choices)
    are_whole = all(number.is_integer() for number in numbers)
    if are_whole and not cells.in_thousands(rows.cells - words):
        if words or len(numbers) <= 2:
            return SINGLE, f"{rows} holds {'names' if words else 'two values'}"
        return SINGLE, f"{rows} holds whole numbers. If they measure something, set 'regression'"
    if len(words) > len(numbers):
        return SINGLE, f"{rows} holds mostly names"
    if words:
        rows.refuse(
            words,
            "among fractions. Mend it, or if it means no label, put it in NO_LABEL. If all are "
            "the names of classes, set PROBLEM='single_label'.",
        )
    if len(numbers) <= min(_FEW_VALUES, sum(rows.counts[0][row] for row in rows.labelled) / 2):
        shown = ", ".join(f"{number:g}" for number in sorted(numbers))
        _ask(rows, f"has only the values {shown} in {rows}", REGRESSION, SINGLE)
    return REGRESSION, f"{rows} holds {len(numbers):,} different numbers, fractions among them"


def _ask(rows: _Rows, finding: str, *choices: str) -> NoReturn:
    meanings = {
        SINGLE: "each row has one class",
        MULTI: "a row can have several labels",
        REGRESSION: "they measure something",
    }
    options = ", or ".join(f"{choice!r} if {meanings[choice]}" for choice in choices)
    raise InputError(f"{rows.train} {finding}. Set PROBLEM to {options}.")


def _classes(rows: _Rows, known: Targets | None) -> Targets:
    if len(rows.columns) == 1:
        return Targets.of(_class_names(rows, known))
    if not rows.are_one_hot():
        raise InputError(
            f"With PROBLEM='single_label' and {rows}, each row of {rows.train or rows.valid} needs "
            "a 1 in one of them and a 0 in the others. Set PROBLEM='multi_label', or check "
            "LABEL_COLUMN."
        )
    rows.skip_unlabelled()
    for row in rows.labelled:
        place = [cells.value(cell) for cell in row.split(JOINER)].index(1)
        rows.train.classes[row] = rows.valid.classes[row] = rows.columns[place]
    return Targets.of(_own_if_same(rows, known))


def _class_names(rows: _Rows, head: Targets | None) -> list[str]:
    """Return the classes of one column: those of the `head`, if they cover the training data's.

    From then on, both corpora give each label one spelling, and skip the rows that have none.
    """
    train, valid, (in_train, in_valid) = rows.train, rows.valid, rows.counts
    for data, counts in ((train, in_train), (valid, in_valid)):
        if len(counts) > _MAX_LABELS:
            raise InputError(f"{data} has over {_MAX_LABELS:,} labels. Check LABEL_COLUMN.")
    known = head.names if head else ()
    is_read_again = head and head.is_from_checkpoint and train
    kept, source = () if is_read_again else known, str(train) if rows.is_auto and train else ""
    classes = spellings.resolve(in_train + in_valid, kept, rows.no_label, source)
    known = tuple(label for label in known if classes.get(label, label) == label)
    for data in (train, valid):
        data.classes.update({typed: own for typed, own in classes.items() if own != typed})
    found, validated = (
        {own for typed in counts if (own := classes.get(typed, typed))}
        for counts in (in_train, in_valid)
    )
    if valid.sources == train.sources:  # Holding out may have taken all of a rare label.
        if only_held := sorted(validated - found):
            print(f"These labels have no training row left: {', '.join(only_held)}")
        found |= validated
    if known and found <= set(known):
        labels = list(known)
    elif not train:
        raise InputError(_NONE_OF_ITS_OWN)
    else:
        labels = _ordered(found)
    if len(labels) < 2:
        raise InputError(f"{train} has the labels {labels}, and needs two. Check LABEL_COLUMN.")

    if unseen := sorted(validated - set(labels)):
        example = next(example for example in valid if example.targets[0] in unseen)
        raise InputError(
            f"{valid}, row {example.id}, has the label {example.targets[0]!r}, which training "
            f"never shows.{parameters.suggest(example.targets[0], labels)} The unseen labels are "
            f"{unseen[:20]}. Add such rows to TRAIN_DATA, or take them out of VALID_DATA. If they "
            "mean no label, put them in NO_LABEL."
        )
    return labels


def _listed(rows: _Rows, known: Targets | None) -> Targets:
    """Return the targets of one column that lists each row's labels. An empty cell lists none."""
    rows.skip(rows.markers - {""})
    separator = cells.separator_of(rows.cells)
    split = {row: cells.labels(row, separator) for row in rows.labelled}
    are_flags = {row for row, parts in split.items() if set(parts) <= {"0", "1"}}
    if odd := {row for row in are_flags if len(set(split[row])) < len(split[row])}:
        rows.refuse(odd, "which does not name labels. Give LABEL_COLUMN a column for each label.")
    in_train: Counter[str] = Counter()
    every: Counter[str] = Counter()
    for row, parts in split.items():
        in_train.update(dict.fromkeys(parts, rows.counts[0][row]))
        every.update(dict.fromkeys(parts, rows.labelled[row]))
    own = known.names if known else ()
    spelled = spellings.resolve(every, own, rows.no_label)
    is_one_file = rows.train.sources == rows.valid.sources
    found = {name for part in (every if is_one_file else +in_train) if (name := spelled[part])}
    names = list(own) if own and found <= set(own) else _ordered(found)
    if not 0 < len(names) <= _MAX_LABELS:
        raise InputError(f"{rows.train} has {len(names):,} labels in {rows}. Check LABEL_COLUMN.")
    places = {name: place for place, name in enumerate(names)}
    if unseen := {part for part in every if spelled[part] and spelled[part] not in places}:
        rows.refuse(
            {row for row, parts in split.items() if unseen.intersection(parts)},
            f"and training never shows {sorted(unseen)[:20]}. Add such rows to TRAIN_DATA, or put "
            "those labels in NO_LABEL.",
        )
    outputs_of = {part: places[name] for part in sorted(every) if (name := spelled[part])}
    totals = np.bincount(list(outputs_of.values()), [in_train[p] for p in outputs_of], len(names))
    means = totals / max(sum(rows.counts[0][row] for row in {*split, ""}), 1)
    return Targets(MULTI, tuple(names), separator, (), outputs_of, tuple(means.tolist()))


def _numbers(rows: _Rows, problem: str, known: Targets | None) -> Targets:
    """Return the targets of columns that each hold one output's number."""
    rows.skip_unlabelled()
    low, high = (0, 1) if problem == MULTI else (-_LARGEST, _LARGEST)
    odd = {c for c in rows.cells if (value := cells.value(c)) is None or not low <= value <= high}
    if odd or not rows.cells:
        wanted = "a number from 0 to 1" if problem == MULTI else "a usable number"
        rows.refuse(odd, f"which is not {wanted}. Mend it, put it in NO_LABEL, or check PROBLEM.")
    if cell := cells.in_thousands(rows.cells):
        rows.refuse(
            {cell},
            "where the comma may mark thousands or decimals. Save LABEL_COLUMN with no mark for "
            "thousands, and a point for decimals.",
        )
    names = _own_if_same(rows, known)
    places = [names.index(column) for column in rows.columns] if len(names) > 1 else [0]
    found = Targets(problem, names, outputs_of=dict(enumerate(places)))
    if not (trained := [row for row in rows.counts[0] if row in rows.labelled]):
        return replace(found, grades=known.grades if known else ())

    table, repeats = (
        np.array(list(map(found.numbers, trained))),
        [rows.counts[0][r] for r in trained],
    )
    means = np.average(table, 0, repeats)
    spreads = np.sqrt(np.average((table - means) ** 2, 0, repeats))
    is_far = (spreads > _FAR_FROM_ONE) | ((spreads < 1 / _FAR_FROM_ONE) & (np.ptp(table, 0) > 0))
    if problem == REGRESSION and is_far.any():
        found = replace(found, scales=tuple(np.where(is_far, spreads, 1).tolist()))
    is_scale = problem == REGRESSION and not (table % 1).any() and np.ptp(table) < scores.MAX_GRADES
    grades = (int(table.min()), int(table.max())) if is_scale else ()
    return replace(found, grades=grades, means=tuple(means.tolist()))


def _own_if_same(rows: _Rows, known: Targets | None) -> tuple[str, ...]:
    """Return the columns' names, in the order of a head that has the same ones."""
    if known and set(known.names) == set(rows.columns):
        return known.names
    if known and not rows.train:
        if len(known.names) == len(rows.columns) == 1:
            return known.names
        raise InputError(f"MODEL predicts {list(known.names)}. Set LABEL_COLUMN to that list.")
    return tuple(rows.columns)


def _count(data: Corpus) -> Counter[str]:
    """Return the rows of each label as it was typed, having undone what `choose` did."""
    data.classes.clear()
    return Counter(example.targets[0] for example in data)


def _ordered(labels: Collection[str]) -> list[str]:
    """Return numbers by value, and names by spelling."""
    try:
        return sorted(sorted(labels), key=float)
    except ValueError:
        return sorted(labels)
