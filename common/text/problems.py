"""Tell from the label columns which problem they pose, and what the head's outputs must be."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import regex

from common import parameters, paths, progress
from common.errors import InputError
from common.text.corpus import Corpus
from common.text.labels import cells, scores, spellings
from common.text.labels.label_columns import LabelColumns
from common.text.targets import MULTI, PROBLEMS, REGRESSION, SINGLE, Targets
from common.text.tasks import JOINER

__all__ = ["choose"]

_MAX_LABELS = 100_000
_FEW_VALUES = 10  # So few different fractions may as well be the names of classes.
_FEW_GRADES, _MOST_NUMBERED = 20, 200  # Between these, classes are numbered from 0 or 1.
_MOST_ADD_UP = 0.9  # If this share of the rows add up to 1, the others may be mistakes.
_FAR_FROM_ONE = 5  # Targets whose standard deviation is this many times off 1 are rescaled.
_LARGEST = 1e18  # Above this, float32 cannot hold a square.
_MEANINGS = {
    SINGLE: "each row has one class",
    MULTI: "a row can have several labels",
    REGRESSION: "they measure something",
}


@progress.waiting("Finding the labels")
def choose(
    train: Corpus,
    valid: Corpus,
    columns: str | Sequence[str],
    problem: str = "auto",
    known: Targets | None = None,
    no_label: Sequence[str] = (),
    keep_labels: Sequence[str] = (),
    decimal_mark: str = "",
) -> Targets:
    """Return the targets, having printed the choice. Rows with no label are skipped from now on.

    Args:
        columns: `LABEL_COLUMN`: one or several.
        problem: `auto` decides where the data is clear, and otherwise raises an error that asks.
        known: Those of the checkpoint's own head, which are kept if they are the data's.
        no_label: The markers for no label. By default, the usual ones.
        keep_labels: Labels to take just as they are written.
        decimal_mark: A point or a comma. By default, the numbers show which.
    """
    problem = parameters.one_of("PROBLEM", problem, ["auto", *PROBLEMS])
    if not (train or known):
        raise InputError(
            "This MODEL has no labels of its own. Set TRAIN_DATA, which supplies them, or set "
            "MODEL to the model folder of a run."
        )
    is_read_again = known and known.is_from_checkpoint and train
    head = known.names if known and not is_read_again else ()
    rows = LabelColumns(train, valid, paths.as_list(columns), problem, head, no_label, keep_labels)
    rows.read_numbers(decimal_mark and parameters.one_of("DECIMAL_MARK", decimal_mark, ".,"))
    if known and not train:
        if problem not in ("auto", known.problem):
            raise InputError(f"MODEL was trained for {known.problem}. Set PROBLEM='auto'.")
        problem, reason = known.problem, "MODEL was trained for it"
    elif problem == "auto":
        problem, reason = _decide(rows, known)
    else:
        reason = "you set it"
        if problem == SINGLE and 0 in rows.numbers and max(rows.numbers) > 1:
            _check_negatives(rows)  # Unlike -1, 0 and 1, these are no scale.
    known = known if known and known.problem == problem else None

    if known and not (train or valid):
        targets = known
    elif problem == SINGLE:
        targets = _classes(rows, known) if len(rows.columns) == 1 else _class_columns(rows, known)
    elif problem == MULTI and len(rows.columns) == 1 and _are_lists(rows, known):
        targets = _listed(rows, known)
    else:
        targets = _numbers(rows, problem, known)
    names = ", ".join(targets.names[:20]) + (" …" if targets.names[20:] else "")
    kind = ("target" if problem == REGRESSION else "label") + ("s" if targets.names[1:] else "")
    print(f"PROBLEM is {problem}, because {reason}.\n{len(targets.names)} {kind}: {names}")
    return targets


def _decide(rows: LabelColumns, known: Targets | None) -> tuple[str, str]:
    """Return the problem, and the reason for it."""
    if known and known.problem != SINGLE and set(known.names) == set(rows.columns):
        return known.problem, f"MODEL was trained for it, on {rows}"
    if not rows.labelled:
        rows.ask("has no labelled row. Check LABEL_COLUMN.")
    _check_negatives(rows)
    if len(rows.columns) == 1:
        return _decide_for_one_column(rows)
    if rows.words:
        advice = f"Check LABEL_COLUMN. {rows.if_unlabelled(rows.words)}"
        rows.refuse(rows.words, f"and each must hold numbers, or one kind of tick. {advice}")
    if rows.are_one_hot():
        rows.ask(f"has a 1 in exactly one of its {rows} in every row.{_offers(SINGLE, MULTI)}")
    if rows.numbers <= {0, 1}:
        return MULTI, f"the {rows} hold only 0 and 1"
    if (adds_up := rows.add_up()).all():
        return SINGLE, f"the {rows} add up to 1 in every row, as the shares of classes do"
    odd = {cell for read in rows.values for cell, number in read.items() if number not in (0, 1)}
    strays = rows.total([row for row in rows.labelled if odd.intersection(row.split(JOINER))])
    if 2 * strays < (total := rows.total(rows.labelled)) and strays <= max(1, total / 100):
        rows.refuse(
            odd, f"among 0s and 1s. Mend it. {rows.if_unlabelled(odd)}{_offers(REGRESSION)}"
        )
    if rows.total([*itertools.compress(rows.labelled, adds_up)]) >= _MOST_ADD_UP * total:
        _refuse_sum(rows, adds_up, f"as most rows' do. Mend it.{_offers(MULTI, REGRESSION)}")
    return REGRESSION, f"the {rows} hold numbers other than 0 and 1"


def _check_negatives(rows: LabelColumns) -> None:
    """Ask about a lone negative number, with which many datasets mark unlabelled rows."""
    negatives = {cell for read in rows.values for cell, number in read.items() if number < 0}
    is_lone = [number for number in rows.numbers if number < 0] in ([-1], [-99], [-100], [-999])
    if is_lone and len(rows.numbers) + len(rows.words) > 2 and not negatives <= rows.kept:
        rows.refuse(
            negatives,
            f"and no other number is negative. {rows.if_unlabelled(negatives)} If it is a class or "
            f"a value like the others, set KEEP_LABELS={[*rows.keep_labels, *sorted(negatives)]}.",
        )


def _decide_for_one_column(rows: LabelColumns) -> tuple[str, str]:
    amounts = {cell: n for cell, n in rows.values[0].items() if cells.amount(cell)[1]}  # No ticks.
    numbers, words, count = set(amounts.values()), rows.cells - amounts.keys(), len(rows.cells)
    lists = cells.lists_among(rows.cells)
    if lists and all(cells.inside(cell) is not None for cell in rows.cells):
        return MULTI, f"{rows} holds lists"
    if example := min(lists, default="") or cells.combination(rows.cells):
        offers = _offers(MULTI, SINGLE) if words else _offers(MULTI, SINGLE, REGRESSION)
        rows.ask(f"has cells such as {example[:60]!r} in {rows}, which may be lists.{offers}")
    if not words:
        rows.check_decimal_mark()
    are_whole, has_many = all(number.is_integer() for number in numbers), count > _FEW_GRADES
    total = rows.total(rows.labelled)
    are_codes = are_whole and not has_many and all(regex.search(r"\p{L}", c) for c in amounts)
    if len(words) > len(numbers) or are_codes:  # Such as 4G, or 2 stars.
        are_numeric = count > _MOST_NUMBERED and all(regex.search(r"\d", cell) for cell in words)
        if has_many and (count > total / 2 or are_numeric) and not rows.cells <= rows.kept:
            finding = f"has {count:,} different labels in {total:,} rows of {rows}"
            rows.ask(f"{finding}. Check LABEL_COLUMN.{_offers(SINGLE)}")
        return SINGLE, f"{rows} holds names"
    if words - rows.kept and (not are_whole or len(words) < len(numbers)):
        advice = f"Mend it, or check LABEL_COLUMN. {rows.if_unlabelled(words)}{_offers(SINGLE)}"
        rows.refuse(words - rows.kept, f"among numbers. {advice}")
    if not are_whole:
        if len(numbers) <= min(_FEW_VALUES, total / 2):
            shown = ", ".join(f"{number:g}" for number in sorted(numbers))
            rows.ask(f"has only the values {shown} in {rows}.{_offers(REGRESSION, SINGLE)}")
        return REGRESSION, f"{rows} holds {len(numbers):,} different numbers, fractions among them"
    if has_many and any(regex.search(r"[\p{Sc}%]", cell) for cell in rows.cells):
        return REGRESSION, f"{rows} holds prices or percentages"
    if len(numbers) > _FEW_VALUES and not rows.cells <= rows.kept:
        low, high = min(numbers), max(numbers)
        is_numbering = low in (0, 1) and 0.9 * high <= len(numbers) < _MOST_NUMBERED
        if total < 2 * len(numbers) or (has_many and not is_numbering) or (low, high) == (0, 100):
            finding = f"has {len(numbers):,} different whole numbers in {total:,} rows of {rows}"
            rows.ask(f"{finding}, from {low:g} to {high:g}.{_offers(REGRESSION, SINGLE)}")
    return SINGLE, f"{rows} holds {'whole numbers' if len(numbers) > 2 else 'two values'}"


def _offers(*problems: str) -> str:
    return "".join(f" Set PROBLEM={problem!r} if {_MEANINGS[problem]}." for problem in problems)


def _class_columns(rows: LabelColumns, known: Targets | None) -> Targets:
    """Return the classes of columns that each stand for one, with a row's 1 or its share."""
    names, table = _column_names(rows, known), rows.table()
    if rows.are_one_hot():
        places = zip(rows.labelled, table.argmax(axis=1), strict=True)
        rows.read_as({row: rows.columns[place] for row, place in places})
        return Targets.of(names)
    if rows.words:
        rows.refuse(rows.words, f"and each must hold numbers. {rows.if_unlabelled(rows.words)}")
    if not (adds_up := rows.add_up()).all():
        advice = f"as PROBLEM='single_label' needs. Check LABEL_COLUMN.{_offers(MULTI)}"
        _refuse_sum(rows, adds_up, advice)
    rows.check_decimal_mark()
    shares = zip(rows.labelled, (table / table.sum(axis=1, keepdims=True)).tolist(), strict=True)
    rows.read_as({row: JOINER.join(map(str, numbers)) for row, numbers in shares})
    outputs_of = {place: names.index(column) for place, column in enumerate(rows.columns)}
    return Targets(SINGLE, names, outputs_of=outputs_of, is_soft=True)


def _refuse_sum(rows: LabelColumns, adds_up: np.ndarray, advice: str) -> NoReturn:
    odd = set(itertools.compress(rows.labelled, ~adds_up))
    data, example = next(
        (data, row) for data in (rows.train, rows.valid) for row in data if row.targets[0] in odd
    )
    raise InputError(
        f"{data}, row {example.id}, has {example.label[:60]} in its {rows}. They do not add up to "
        f"1, {advice}"
    )


def _classes(rows: LabelColumns, known: Targets | None) -> Targets:
    """Return the classes of one column. From then on, the corpora give each one spelling."""
    names, spelled = _label_names(rows, {row: [row] for row in rows.labelled}, known)
    if len(names) < 2:
        rows.ask(
            f"has the labels {names}, and needs two. Check LABEL_COLUMN. If an empty cell means "
            "no, set PROBLEM='multi_label'."
        )
    rows.read_as(spelled)
    return Targets.of(names)


def _are_lists(rows: LabelColumns, known: Targets | None) -> bool:
    """Return whether a multi-label problem's one column names labels, and is not one."""
    if known and not rows.train:
        return bool(known.separator) or len(known.names) > 1
    are_shares = not rows.words and all(0 <= number <= 1 for number in rows.numbers)
    return not are_shares or bool(cells.combination(rows.cells))


def _listed(rows: LabelColumns, known: Targets | None) -> Targets:
    """Return the targets of one column that lists each row's labels. An empty cell lists none."""
    separator, doubtful = cells.separator_of(rows.cells, rows.kept)
    if doubtful:
        rows.ask(
            f"has {doubtful!r} in {rows}. If that is one label, set KEEP_LABELS={[doubtful]}. If "
            f"it is several, set KEEP_LABELS={cells.labels(doubtful, separator)}."
        )
    used = [*rows.cells] if "" in rows.no_label else [*rows.cells, ""]
    split = {row: cells.labels(row, separator) for row in used}
    if odd := {row for row, parts in split.items() if cells.are_values(parts)}:
        rows.refuse(odd, "which does not name labels. Give LABEL_COLUMN a column for each label.")
    listed = {part for parts in split.values() for part in parts}
    if odd := cells.still_joined(listed) - rows.kept:
        rows.ask(
            f"separates labels by {separator!r} in {rows}, and also has {min(odd)!r}. Use one "
            f"separator. If it is one label, set KEEP_LABELS={[*rows.keep_labels, *sorted(odd)]}."
        )
    markers = rows.markers_among(listed)
    split = {row: [part for part in parts if part not in markers] for row, parts in split.items()}
    names, spelled = _label_names(rows, split, known)
    rows.read_as({row: row for row in used})
    places = {name: place for place, name in enumerate(names)}
    outputs_of = {part: places[spelled[part]] for part in sorted(spelled)}
    totals = np.zeros(len(names))
    for row, parts in split.items():
        totals[[outputs_of[part] for part in parts]] += rows.in_train[row]
    means = totals / max(sum(rows.in_train[row] for row in used), 1)
    return Targets(MULTI, tuple(names), separator, (), outputs_of, tuple(means.tolist()))


def _label_names(
    rows: LabelColumns, split: dict[str, list[str]], head: Targets | None
) -> tuple[list[str], dict[str, str]]:
    """Return the labels in the order of the outputs, and the label of each spelling.

    Args:
        split: The labels of each content, as they are spelled there.
    """
    counts: Counter[str] = Counter()
    for row, parts in split.items():
        counts.update(dict.fromkeys(parts, rows.counts[row]))
    if not 0 < len(counts) <= _MAX_LABELS:
        rows.ask(f"has {len(counts):,} labels in {rows}. Check LABEL_COLUMN.")
    spelled = spellings.merge(counts, rows.kept)
    is_one_file = rows.train.sources == rows.valid.sources  # Holding out may take a rare label.
    trained = {
        spelled[part] for row in split if is_one_file or rows.in_train[row] for part in split[row]
    }
    every = set(spelled.values())
    if rows.train and rows.problem != SINGLE and (doubt := spellings.doubt(every, rows.kept)):
        finding, labels = doubt
        advice = "" if labels[1:] else rows.if_unlabelled(labels) + " "
        line = "PROBLEM='single_label'"
        if rows.problem == MULTI or cells.lists_among(rows.cells):
            line = f"KEEP_LABELS={[*rows.keep_labels, *labels]}"
        rows.ask(f"has {finding} {advice}To take the labels as they are written, set {line}.")

    own = [name for name in head.names if spelled.get(name, name) == name] if head else []
    own = [name for name in own if name not in rows.markers]
    is_kept = head and every <= set(own) and _is_kept(head, every, trained, rows.keep_labels)
    if rows.train and not is_kept and rows.kept != set(rows.keep_labels):
        rows.kept = set(rows.keep_labels)  # A new head takes the data's own spellings.
        return _label_names(rows, split, None)
    if merged := [f"{label!r} as {name!r}" for label, name in spelled.items() if label != name]:
        shown = ", ".join(merged[:5]) + (f" and {len(merged) - 5} more" if merged[5:] else "")
        print(f"Reading {shown}. To keep labels apart, list them in KEEP_LABELS.")
    if is_kept:
        return own, spelled
    if unseen := sorted(every - (trained if rows.train else set(own))):
        if rows.train:
            known, advice = sorted(trained), "Add such rows to TRAIN_DATA"
        else:
            known, advice = own, "Write the labels of VALID_DATA as those are"
        rows.refuse(
            {row for row in split if unseen[0] in map(spelled.get, split[row])},
            f"and {'training never shows' if rows.train else 'MODEL does not know'} "
            f"{unseen[:20]}.{parameters.suggest(unseen[0], known)} Its labels are {known[:100]}. "
            f"{advice}, or check LABEL_COLUMN."
            + (f" {rows.if_unlabelled(unseen)}" if len(unseen) < len(every) else ""),
        )
    try:
        return sorted(sorted(trained), key=float), spelled
    except ValueError:
        return sorted(trained), spelled


def _is_kept(head: Targets, labels: set[str], trained: set[str], keep: Sequence[str]) -> bool:
    """Return whether the data's labels, which are among those of a head, are really the head's."""
    if labels | set(keep) >= set(head.names) or not trained:
        return True
    if all(name.isdigit() for name in head.names):  # Any task has a class 0 and a class 1.
        return False
    # A head of this notebook's is in a later stage. One class alone cannot train a new head.
    return head.is_from_run or head.is_from_checkpoint or len(trained) < 2 or trained < labels


def _numbers(rows: LabelColumns, problem: str, known: Targets | None) -> Targets:
    """Return the targets of columns that each hold one output's number."""
    low, high = (0, 1) if problem == MULTI else (-_LARGEST, _LARGEST)
    odd = {cell for read in rows.values for cell in read if not low <= read[cell] <= high}
    if (odd := odd | rows.words) or not rows.labelled:
        wanted = "a number from 0 to 1" if problem == MULTI else "a usable number"
        advice = f"Mend it, or check PROBLEM. {rows.if_unlabelled(odd)}"
        rows.refuse(odd, f"which is not {wanted} in the unit of the others. {advice}")
    rows.check_decimal_mark()
    names, table = _column_names(rows, known), rows.table()
    plain = {}
    for row, numbers in zip(rows.labelled, table.tolist(), strict=True):
        is_plain = [cells.value(cell) or 0 for cell in row.split(JOINER)] == numbers
        plain[row] = row if is_plain else JOINER.join(map(str, numbers))
    rows.read_as(plain)
    places = [names.index(column) for column in rows.columns] if len(names) > 1 else [0]
    targets = Targets(problem, names, outputs_of=dict(enumerate(places)))
    if not (repeats := np.array([rows.in_train[row] for row in rows.labelled])).any():
        return replace(targets, grades=known.grades if known else ())

    table, repeats = table[repeats > 0][:, np.argsort(places)], repeats[repeats > 0]
    means = np.average(table, 0, repeats)
    spreads = np.sqrt(np.average((table - means) ** 2, 0, repeats))
    is_far = (spreads > _FAR_FROM_ONE) | ((spreads < 1 / _FAR_FROM_ONE) & (np.ptp(table, 0) > 0))
    if problem == REGRESSION and is_far.any():
        targets = replace(targets, scales=tuple(np.where(is_far, spreads, 1).tolist()))
    is_scale = problem == REGRESSION and not (table % 1).any() and np.ptp(table) < scores.MAX_GRADES
    grades = (int(table.min()), int(table.max())) if is_scale else ()
    return replace(targets, grades=grades, means=tuple(means.tolist()))


def _column_names(rows: LabelColumns, known: Targets | None) -> tuple[str, ...]:
    """Return the columns' names, in the order of a head that has the same ones."""
    if known and set(known.names) == set(rows.columns):
        return known.names
    if known and not rows.train:
        if len(known.names) == len(rows.columns) == 1:
            return known.names
        raise InputError(f"MODEL predicts {list(known.names)}. Set LABEL_COLUMN to that list.")
    return tuple(rows.columns)
