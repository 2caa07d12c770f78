"""Tell which spellings of a label are one class, which may be, and which mean no label."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

# What spreadsheets, databases and data frames write for a missing value.
_MARKERS = (
    *("#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
    *("nan", "<na>", "n/a", "#n/a", "null", "\\n", "?", "-", "--", "unlabeled", "unlabelled"),
)
# These are also the names of classes, so they count as markers only among numbers.
_DOUBTFUL = ("na", "none", "nil", "unknown", "missing", ".")
_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)(?:\.0*(?:[eE]\+0+)?|,00?)?")
_WIDE_DIGITS = str.maketrans("０１２３４５６７８９", "0123456789")


def markers(labels: Collection[str], named: Collection[str]) -> set[str]:
    """Return the labels that mean no label: the empty one, and the `named` or else the usual."""
    if named:
        keys = {same(marker.strip()) for marker in [*named, ""]}
        return {label for label in labels if same(label) in keys}
    rest = [label for label in labels if label.casefold() not in ("", *_MARKERS, *_DOUBTFUL)]
    usual = {"", *_MARKERS}
    if len(rest) > 1 and all(number(label.strip("$€£% ")) is not None for label in rest):
        usual |= {*_DOUBTFUL}
    if not all(any(map(str.isalnum, label)) for label in rest):
        usual -= {"-", "--", "?"}  # "-" beside "+", and "?" beside "!", are classes.
    return {label for label in labels if label.casefold() in usual}


def merge(counts: Counter[str], kept: Collection[str]) -> dict[str, str]:
    """Return the class of each spelling. Those that are `kept` stay as they are, and apart.

    Example:
        >>> merge(Counter(["1.0", "1", "CO", "Co"]), kept=[])
        {'1.0': '1', '1': '1', 'CO': 'CO', 'Co': 'Co'}
    """
    words = {"no", "ok", *map(same, kept)}

    def key(label: str) -> str:  # In a short code, letter case may matter: CO is not Co.
        is_code = len(label) <= 2 and label.isalpha() and same(label) not in words
        return label if is_code else same(label)

    classes: dict[str, str] = {}
    for group in _groups([*sorted(kept), *counts], key):
        # A whole number goes by its plainest spelling, and a name by its commonest.
        best = min(group, key=lambda s: (s not in kept, s != _whole(s), -counts[s], s))
        classes |= {label: label if label in kept else best for label in group if label in counts}
    return classes


def doubt(labels: Collection[str], kept: Collection[str]) -> tuple[str, list[str]] | None:
    """Return what is unclear about a column's labels, if anything is, and the labels concerned."""
    groups = _groups(sorted(labels), _similar)
    if alike := [group for group in groups if len(group) > 1 and not set(group) <= set(kept)]:
        first, second, *_ = alike[0]
        remedy = f"set KEEP_LABELS={[first]}" if same(first) == same(second) else "spell them alike"
        finding = f"labels that may be one, spelled two ways: {alike[:5]}. If so, {remedy}."
        return finding, [label for group in alike for label in group]
    if "NA" in labels and "NA" not in kept and sum(map(str.isupper, labels)) == 1:
        return "the label 'NA', and no other code like it.", ["NA"]
    return None


def same(label: str) -> str:
    """Return one text for spellings that differ in letter case, spacing or a number's form."""
    visible = re.sub("[\u200b\u200e\u200f\ufeff]", "", unicodedata.normalize("NFC", label))
    text = " ".join(visible.split())
    return _whole(text) or (unicodedata.normalize("NFC", text.casefold()) if text[1:] else text)


def number(label: str) -> float | None:
    """Return the number that `label` is, with a point or a comma for its decimals."""
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", label)
    return float(label.replace(",", ".")) if is_number else None


def _groups(labels: Iterable[str], key: Callable[[str], object]) -> list[list[str]]:
    groups = defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[key(label)].append(label)
    return list(groups.values())


def _similar(label: str) -> object:
    if (value := number(label)) is not None:
        return value
    text = unicodedata.normalize("NFKD", label.casefold())
    bare = re.sub("[\\s_.'\"\u0300-\u036f\u200c\u200d]|(?<=\\w)-(?=\\w)", "", text)
    return {"true": 1.0, "false": 0.0}.get(bare, bare)


def _whole(label: str) -> str:
    match = _WHOLE.fullmatch(label.translate(_WIDE_DIGITS))
    return match[1] if match else ""
