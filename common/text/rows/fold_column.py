"""Read the folds that a user's own column gives the training rows."""

from collections.abc import Iterable

import numpy as np

from common.errors import InputError
from common.text.labels import spellings
from common.text.tasks import Example

_MOST_FOLDS = 20  # Unless FOLDS says so, more would mean that it is another kind of column.


def read(rows: Iterable[Example], asked: int) -> tuple[np.ndarray, list[str]]:
    """Return each row's fold from 1, and the folds' names: by value if numbers, or else by name.

    Args:
        rows: The training corpus.
        asked: `FOLDS`, which may be left at 1.
    """
    keys: list[float | str] = []
    spelled: dict[float | str, str] = {}
    fold_of_group: dict[str, float | str] = {}
    for row in rows:
        number = spellings.number(row.fold)
        key = spellings.same(row.fold).casefold() if number is None else float(number)
        if key not in spelled and (spellings.markers([row.fold], ()) or (number or 0) < 0):
            raise InputError(
                f"{rows}, line {row.place[1]}, has {row.fold!r} in FOLD_COLUMN, which names no "
                "fold. Give every labelled row one, or clear FOLD_COLUMN and set FOLDS."
            )
        if row.group and fold_of_group.setdefault(row.group, key) != key:
            raise InputError(
                f"{rows}, line {row.place[1]}, puts the group {row.group[:60]!r} in a second "
                "fold. Mend FOLD_COLUMN, or clear it or GROUP_COLUMN."
            )
        spelled.setdefault(key, row.fold if number is None else f"{key:.15g}")
        keys.append(key)

    order = sorted(spelled, key=lambda key: (isinstance(key, str), key))
    names, count = [spelled[key] for key in order], len(order)
    finding = f"FOLD_COLUMN has {count:,} different values in {rows}, such as {names[:5]}."
    if count < 2:
        raise InputError(f"{finding} Cross-validation needs two. Check FOLD_COLUMN.")
    if asked != count and (asked > 1 or count > _MOST_FOLDS):
        raise InputError(f"{finding} If each is a fold, set FOLDS={count}. Or check FOLD_COLUMN.")
    numbers = {key: number for number, key in enumerate(order, 1)}
    return np.array([numbers[key] for key in keys], np.int32), names
