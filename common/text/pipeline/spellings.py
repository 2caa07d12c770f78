"""Tell which spellings of a label are one class, which may be, and which mean no label."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from common.errors import InputError

# What spreadsheets, databases and data frames write for a missing value.
_MARKERS = (
    *("#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
    *("nan", "<na>", "n/a", "#n/a", "null", "\\n", "?", "-", "--", "unlabeled", "unlabelled"),
)
# These are also the names of classes, so they count as markers only among numbers.
_DOUBTFUL = ("na", "none", "nil", "unknown", "missing", ".")
_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)(?:\.0+(?:[eE]\+0+)?|,00?)?")
_WIDE_DIGITS = str.maketrans("０１２３４５６７８９", "0123456789")
_SHOWN = 5


def resolve(
    counts: Counter[str], known: Sequence[str] = (), markers: Sequence[str] = (), source: str = ""
) -> dict[str, str | None]:
    """Return the class of each spelling, or None for no label, and print what was decided.

    Args:
        counts: The rows of each spelling.
        known: A model's own labels. They keep their spelling, and stay apart.
        markers: What stands for no label. By default, the usual ones.
        source: If given, a likely slip among the labels is an error that names this file.

    Example:
        >>> resolve(Counter({"1": 2, "1.0": 1, "0": 2, "nan": 1}))
        No label: 'nan' (1 rows). If any is a class, set NO_LABEL to those that are not.
        Merged as one label: '1' and '1.0'.
        {'nan': None, '1': '1', '1.0': '1', '0': '0'}
    """
    unlabelled = markers_among([label for label in counts if label not in known], counts, markers)
    classes: dict[str, str | None] = dict.fromkeys(unlabelled)
    if unlabelled:
        listed = ", ".join(f"{label!r} ({counts[label]:,} rows)" for label in unlabelled[:_SHOWN])
        print(f"No label: {listed}. If any is a class, set NO_LABEL to those that are not.")

    merged = []
    for group in _groups([*known, *(label for label in counts if label not in classes)], same):
        # A whole number goes by its plainest spelling, and a name by its commonest.
        best = min(group, key=lambda s: (s not in known, s != _whole(s), -counts[s], s))
        classes |= {label: label if label in known else best for label in group}
        if others := [label for label in group if label != best and label not in known]:
            merged.append([best, *others])
    if merged:
        print(f"Merged as one label: {_listed(merged)}.")
    labels = sorted({classes[label] or "" for label in counts} - {""})
    if source and not set(labels) <= set(known):
        _refuse_slips(labels, source)
    _warn(labels, has_markers=bool(markers))
    return classes


def markers_among(labels: Sequence[str], every: Iterable[str], markers: Sequence[str]) -> list[str]:
    """Return those of `labels` that mean no label, which may depend on `every` other."""
    if markers:
        named = {same(marker.strip()) for marker in markers}
        return [label for label in labels if same(label) in named]
    rest = [label for label in every if label.casefold() not in _MARKERS + _DOUBTFUL]
    are_numbers = len(rest) > 1 and all(number(label) is not None for label in rest)
    # "-" beside "+", and "?" beside "!", are classes.
    symbols = ("-", "--", "?") if any(not _has_letter_or_digit(label) for label in rest) else ()
    usual = set(_MARKERS + _DOUBTFUL * are_numbers) - set(symbols)
    return [label for label in labels if label.casefold() in usual]


def _refuse_slips(labels: Sequence[str], source: str) -> None:
    """Single letters and numbers are codes, which may differ by as little as `a` and `A`."""
    names = [label for label in labels if number(label) is None]
    alike = _groups((name for name in names if len(name) > 1), _similar)
    if alike := [group for group in alike if len(group) > 1]:
        slip = f"labels that may be one, spelled two ways: {_listed(alike)}. Spell them alike"
    elif 0 < len(names) < len(labels) / 2:
        slip = f"{names[:_SHOWN]} among numbers. Mend them, or put them in NO_LABEL"
    else:
        return
    raise InputError(f"{source} has {slip}. If all are classes, set PROBLEM='single_label'.")


def _warn(labels: Sequence[str], *, has_markers: bool) -> None:
    if alike := [group for group in _groups(labels, _similar) if len(group) > 1]:
        print(
            f"WARNING: these are different classes, but may be one spelled two ways: "
            f"{_listed(alike)}. If so, spell them alike in LABEL_COLUMN."
        )
    numbers = [number(label) for label in labels]
    words = [label for label, own in zip(labels, numbers, strict=True) if own is None]
    are_strays = len(words) < len(labels) / 2
    doubtful = [label for label in words if are_strays or label.casefold() in _DOUBTFUL]
    if [own for own in numbers if own is None or own < 0] == [-1] and 0 in numbers:
        doubtful.append(labels[numbers.index(-1)])
    if (shown := doubtful[:_SHOWN]) and not has_markers:
        print(f"WARNING: {shown} count as classes. If any means no label, put it in NO_LABEL.")


def _groups(labels: Iterable[str], key: Callable[[str], object]) -> list[list[str]]:
    groups = defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[key(label)].append(label)
    return list(groups.values())


def _listed(groups: Sequence[Sequence[str]]) -> str:
    def shown(group: Sequence[str]) -> str:
        # Two Unicode forms look alike, unless they are spelled out.
        looks = {unicodedata.normalize("NFC", label) for label in group}
        return " and ".join(map(repr if len(looks) == len(group) else ascii, group))

    more = f"; and {len(groups) - _SHOWN} more" * (len(groups) > _SHOWN)
    return "; ".join(map(shown, groups[:_SHOWN])) + more


def same(label: str) -> str:
    """Return one text for spellings that are surely one label. `a` and `A` may be two letters."""
    visible = re.sub("[\u200b\u200e\u200f\ufeff]", "", unicodedata.normalize("NFC", label))
    text = " ".join(visible.split())
    return _whole(text) or (unicodedata.normalize("NFC", text.casefold()) if text[1:] else text)


def _similar(label: str) -> object:
    """Return one value for spellings that may be one label."""
    if (value := number(label)) is not None:
        return value
    text = unicodedata.normalize("NFKD", label.casefold())
    bare = re.sub("[\\s_.'\"\u0300-\u036f\u200c\u200d]|(?<=\\w)-(?=\\w)", "", text)
    return {"true": 1.0, "false": 0.0}.get(bare, bare)


def _whole(label: str) -> str:
    found = _WHOLE.fullmatch(label.translate(_WIDE_DIGITS))
    return found[1] if found else ""


def number(label: str) -> float | None:
    """Return the number that `label` is, with a point or a comma for its decimals."""
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", label)
    return float(label.replace(",", ".")) if is_number else None


def _has_letter_or_digit(label: str) -> bool:
    return any(map(str.isalnum, label))
