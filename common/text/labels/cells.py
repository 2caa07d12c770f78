"""Read the numbers, the ticks or the list of labels in a row's label columns."""

import ast
import contextlib
import functools
import heapq
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection

import regex

from common.text.labels import spellings

TICKS = dict.fromkeys(["true", "yes", "t", "y", *"x×+*•●✓✔☑✅√"], 1.0)
TICKS |= dict.fromkeys(["false", "no", "f", "n", *"-✗✘❌☐"], 0.0)
SEPARATORS = (*";|,\n\t；，、",)
IN_NAMES = "/", "+", " & ", " and ", " "  # These may also be part of one label's name.
_PLAIN = str.maketrans("−－．’\u00a0\u202f", "--.'  ", "\ufe0f")
_AMOUNT = regex.compile(
    r"([+-]?)([A-Z]{0,2}\p{Sc}|[A-Z]{3} |Rs\.?|) ?(-?[\d.,' ]*\d\.?(?:[eE][+-]?\d+)?) ?(\D{0,12})"
)
_HAS_ONE_READING = regex.compile(r"-?[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})").fullmatch
_GROUPED = regex.compile(r"[+-]?(?!0)\d{1,3}([.,' ])(?:\d{2,3}\1)*\d{3}")  # As 1,200 or 1,20,000.
_LIST = regex.compile(
    r"(?s)(?|(?:\w+\.)?(?:array|tensor|list|tuple|set|frozenset)\((?:[\[{(](.*)[\]})])?[^\]})]*\)"
    r"|\[(.*)\]|c?\((.*)\)|\{(.*)\})"
)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NO_LABEL = regex.compile(r"-?0\.\d*[1-9]\d*|:.*|\[[^]]*")
_IS_NUMBER = regex.compile(r"^(\d+),\1$|,0\d|[\p{Sc}%]").search  # No list is 3,3 or 1,050.
_MARK = regex.compile(r"(?<=[^\W_])(?!\.\d) ?(?:[^\w\s]|_)+ ?(?=[^\W_])")
_IN_QUOTES = regex.compile(r"""^\s*(['"])([^'"]*)\1\s*$""")
_ITEM = regex.compile(rf"(?<![\w'\"])(?|np\.\w+\(({_QUOTED}|[^()]*)\)|({_QUOTED}))")


@functools.lru_cache(4096)
def value(cell: str) -> float | None:
    """Return a tick's 1 or 0, or a number that has no unit and no mark for thousands."""
    return TICKS.get(cell.translate(_PLAIN).casefold(), spellings.number(cell))


@functools.lru_cache(4096)
def amount(cell: str) -> tuple[str, dict[str, float]]:
    """Return a number's unit, and its value with each decimal mark that makes sense of it.

    Example:
        >>> amount("1.200"), amount("1 200,5 €")
        (('', {'.': 1.2, ',': 1200.0}), ('€', {',': 1200.5}))
    """
    if _HAS_ONE_READING(cell):
        return "", {".": float(cell)}
    if not (match := _AMOUNT.fullmatch(cell.translate(_PLAIN))):
        return "", {}
    sign, before, digits, after = match.groups()
    readings = {}
    for mark in ".,":
        whole, _, fraction = (sign + digits).partition(mark)
        if grouped := _GROUPED.fullmatch(whole):
            whole = whole.replace(grouped[1], "")
        with contextlib.suppress(ValueError):
            readings[mark] = float(f"{whole}.{fraction}" if mark in digits else whole)
    return (before + after).strip(), readings


def decimal_mark(cells: Collection[str]) -> tuple[str, str]:
    """Return the decimal mark, and a cell such as `1,200` if the others leave it in doubt."""
    readings = {cell: amount(cell)[1] for cell in cells}
    shown = {mark for marks in readings.values() if len(marks) == 1 for mark in marks}
    doubtful = sorted(cell for cell, marks in readings.items() if len(set(marks.values())) > 1)
    if len(shown) == 1 or not doubtful:
        return max(shown, default="."), ""
    are_dollars = all(cell[0] in "$£₹¥" and "," in cell for cell in doubtful)
    # Scores to three decimals are not all round, and have no whole numbers among them.
    are_scores = all("." in cell and not amount(cell)[0] for cell in doubtful) and not (
        all(cell.endswith("0") for cell in doubtful) or any(map(str.isdigit, {*cells} - {"0"}))
    )
    return ".", "" if not shown and (are_dollars or are_scores) else doubtful[0]


def values(cells: Collection[str], mark: str) -> dict[str, float]:
    """Return the number of each of a column's cells that has one. They must share their unit."""
    amounts = {cell: amount(cell) for cell in sorted(cells) if amount(cell)[1]}
    units = Counter(unit for unit, _ in amounts.values())
    usual = {unit for unit, _ in units.most_common(1)}
    if regex.fullmatch(r"\p{Sc}", "".join(units)):  # A currency's sign is often left out.
        usual = set(units)
    numbers = {
        cell: readings.get(mark, max(readings.values()))
        for cell, (unit, readings) in amounts.items()
        if unit in usual or not any(readings.values())
    }
    if set(numbers.values()) <= {0, 1}:
        numbers |= {
            cell: tick for cell in {*cells} - {*amounts} if (tick := value(cell)) is not None
        }
        if any(number and cell not in "xX×" for cell, number in numbers.items()):
            # Beside another way to say yes, a cross may say no.
            numbers = {cell: number for cell, number in numbers.items() if cell not in "xX×"}
    return numbers


def inside(cell: str) -> str | None:
    """Return what a list holds, as `1 3` of `array([1 3])`, or None if it has no brackets."""
    match = _LIST.fullmatch(cell)
    return (match[1] or "") if match else None


def labels(cell: str, separator: str) -> list[str]:
    """Return the labels that a cell lists.

    Example:
        >>> labels("joy; anger", ";"), labels("['a, b', 3]", ","), labels("(1 3)", " ")
        (['joy', 'anger'], ['a, b', '3'], ['1', '3'])
    """
    parts = []
    if (items := inside(cell)) is None:
        parts = cell.split(separator)
        if "'" in cell or '"' in cell:
            parts = [_IN_QUOTES.sub(r"\2", part) for part in parts]
    else:
        pieces = _ITEM.split(items)  # The quoted items are in the odd places.
        is_spaced = separator == " " or not regex.search(r"[^\d\s.,-]", items)
        for place, piece in enumerate(pieces):
            between = r"[,;|\s]" if is_spaced else "[,;|]"
            parts += [_unquoted(piece)] if place % 2 else regex.split(between, piece)
    return [part.strip() for part in parts if part.strip()]


def separator_of(cells: Collection[str], known: Collection[str] = ()) -> tuple[str, str]:
    """Return what stands between the labels of a cell, and a cell that leaves it in doubt.

    Args:
        known: Labels that are known to be whole.
    """
    plain = {cell for cell in cells if inside(cell) is None}
    for separator in SEPARATORS:
        if any(separator in cell and cell not in known for cell in plain):
            return separator, ""
    texts = _shortest(plain | {_ITEM.sub("", inside(cell) or "").strip() for cell in cells})
    if any("," in text for text in texts):
        return ";", ""
    if (separator := _other_separator(texts)) and not any(separator in label for label in known):
        return separator, ""
    for separator in IN_NAMES:
        parts = {text: labels(text, separator) for text in sorted(texts)}
        several = [text for text in parts if len(parts[text]) > 1]
        if not several or any(text in known for text in several):
            continue
        places = defaultdict(set)
        for text in parts:
            for part in parts[text]:
                places[part].add(text)
        # Labels combine freely. The words of a name occur once, or always together.
        recurring = [frozenset(where) for where in places.values() if len(where) > 1]
        alone = texts.intersection(places)
        if (
            (len(alone) > 1 and len(set(recurring)) == len(recurring) > len(places) / 2)
            or all(spellings.number(part) is not None for part in places)
            or any(all(part in known for part in parts[text]) for text in several)
        ):
            return separator, ""
        if len(recurring) > len(places) / 3 or any(texts & {*parts[text]} for text in several):
            return separator, several[0]
    return ";", ""


def lists_among(cells: Collection[str]) -> list[str]:
    """Return the cells that are lists in brackets, which `(A)` and `[spam]` need not be."""
    bracketed = [cell for cell in cells if inside(cell) is not None]
    separator, _ = separator_of(bracketed)
    is_code = regex.compile(r"""\w|.['"]|\[\d|.*,\)$""").match
    return [cell for cell in bracketed if is_code(cell) or len(labels(cell, separator)) != 1]


def are_values(parts: Collection[str]) -> bool:
    """Return whether a list holds a 0 or 1 for each label, or is a vector, a dict or a matrix."""
    are_flags = len(set(parts)) < len(parts) and {*map(value, parts)} <= {0, 1}
    return are_flags or any(map(_NO_LABEL.fullmatch, parts))


def combination(cells: Collection[str]) -> str:
    """Return a cell that seems to list several labels, if the column as a whole looks so."""
    cells = _shortest(cells)
    for separator in filter(None, (*SEPARATORS, *IN_NAMES, _other_separator(cells))):
        joined = sorted(cell for cell in cells if separator in cell)
        if not joined or any(_IS_NUMBER(cell) and amount(cell)[1] for cell in joined):
            continue
        split = {cell: labels(cell, separator) for cell in cells}
        if not (several := [cell for cell in joined if split[cell][1:]]):
            continue
        alone = {parts[0] for parts in split.values() if len(parts) == 1}
        also_alone = [cell for cell in several if alone.issuperset(split[cell])]
        parts = set().union(*split.values())
        recur = len(parts) * (1 if separator in SEPARATORS else 2) < len(cells)
        if recur or 2 * len(also_alone) > len(several):
            return several[0]
    return ""


def still_joined(listed: Collection[str]) -> set[str]:
    """Return the labels that are others with a separator between them."""
    splits = ((label, labels(label, separator)) for label in listed for separator in SEPARATORS)
    return {label for label, parts in splits if parts[1:] and all(p in listed for p in parts)}


def _shortest(cells: Collection[str]) -> set[str]:
    """Return enough cells to judge a column by. Its lone labels are among the shortest."""
    return set(heapq.nsmallest(10_000, cells, key=lambda cell: (len(cell), cell)))


def _other_separator(cells: Collection[str]) -> str:
    """Return any mark, such as `::`, which mostly joins labels that also occur alone."""
    marks = Counter(mark for cell in cells for mark in _MARK.findall(cell))
    for mark in sorted(marks, key=lambda mark: (-marks[mark], mark))[:3]:
        joined = [cell.split(mark) for cell in cells if mark in cell]
        if 2 * sum(all(part in cells for part in parts) for parts in joined) > len(joined) > 1:
            return mark
    return ""


def _unquoted(item: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return str(ast.literal_eval(item))
    return item
