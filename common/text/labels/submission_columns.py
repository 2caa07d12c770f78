"""Choose what a classifier puts in each column of a sample submission, from its name and cells."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from common.files import columns
from common.submissions import NULLS, AvailableColumns, Column, ColumnSource, UnclearColumnError
from common.text.labels import cells, scores, spellings

_TRUTHS = ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t")
_OPPOSITES = *_TRUTHS, ("0", "1"), ("-1", "1"), ("negative", "positive"), ("neg", "pos")
_CHANCE = r"prob(?:a|ability)?"
# What may stand before or after a class in a column's name, as in is_spam.
_AFFIX = re.compile(
    rf"^(?i:is|has|p|{_CHANCE}(?:[\W_]of)?|class|label|pred|predicted)"
    rf"(?:[\W_]+?|(?<=[a-z])(?=[A-Z\d]))|[\W_](?i:{_CHANCE}|score|pred)$|\)$"
)
_SAYS_CHANCE = re.compile(rf"(?i)probabilit(?:y|ies)|(?<![a-z]){_CHANCE}s?(?![a-z])")
_GENERIC = re.compile(rf"(?:target|label|class|y|pred(?:icted|iction)?|score|{_CHANCE})+s?")
_TOP = re.compile(r"top([1-9]\d{0,5})")
_BETWEEN = ", ", ",", "; ", ";", " | ", "|", " "
_CASES: Sequence[Callable[[str], str]] = str, str.lower, str.upper, str.capitalize, str.title


class _Results(NamedTuple):
    """The probabilities or values, and the whole numbers that they decide on: `(rows, outputs)`."""

    soft: np.ndarray
    hard: np.ndarray


class _ListForm(NamedTuple):
    """How a list is written, and the length of the sample's longest."""

    between: str
    brackets: str = ""
    quote: str = ""
    length: int = 0

    def write(self, names: Sequence[str]) -> str:
        if self.quote == '"':
            names = [json.dumps(name, ensure_ascii=False) for name in names]
        inside = self.between.join(map(repr, names) if self.quote == "'" else names)
        return self.brackets[:1] + inside + self.brackets[1:]


class Values(AvailableColumns):
    """A regression's values, which are rounded only if `SUBMIT` says so."""

    def __init__(self, names: Sequence[str], grades: Sequence[int]) -> None:
        soft = _each(names, "{}", "the value of {!r}", "soft")
        hard = _each(names, "{} rounded", "{!r}, rounded", "hard")
        self._grades = grades
        if len(names) > 1:
            super().__init__(soft | hard)
        else:
            general = {"value": soft[names[0]], "rounded": hard[f"{names[0]} rounded"]}
            super().__init__(general | soft, "value")

    def choose(self, column: Column, *, is_alone: bool) -> ColumnSource | None:
        """Return the target that a column is named after, or the only one."""
        source = super().choose(column, is_alone=is_alone)
        if source and (mismatch := self.mismatch(column, pd.Series([0.5]))):
            raise UnclearColumnError(mismatch, self.output_of(column) or self.usual)
        return source

    def prepare(self, results: np.ndarray) -> _Results:
        """Return the values beside their nearest whole numbers."""
        return _Results(results, scores.rounded(results, self._grades))

    def mismatch(self, column: Column, written: pd.Series) -> str:
        """Return a complaint if the sample's column holds anything but numbers."""
        words = _words([cell for cell in column.examples if cell not in NULLS])
        return f"holds {words[0][:40]!r}, and the model gives numbers" if words else ""


class Labels(AvailableColumns):
    """Classes or labels: the likeliest, a list of them, or their probabilities.

    Args:
        is_single: A row has exactly one.
        separator: What stands between the labels of a list, if the sample does not show it.
        top_ks: Gains the length of each ranked list that is chosen, so that it is scored.
    """

    def __init__(
        self, names: Sequence[str], is_single: bool, separator: str, top_ks: set[int]
    ) -> None:
        self._is_single, self._top_ks = is_single, top_ks
        self._is_binary = len(names) == (2 if is_single else 1)
        self._separator = separator or (";" if " " in "".join(names) else " ")
        self.classes, self._keys = names, set(map(_key, names))
        self._soft = _each(names, "{}", "the probability of {!r}", "soft")
        self._hard = _each(names, "{} label", "1 for {!r}, and otherwise 0", "hard")
        general = {"label": self._label(Column(""))}
        super().__init__(general | self._soft | self._hard, "label", names)

    def output_of(self, column: Column) -> str:
        """Return the class that a column is named after, as `spam` and `is_spam` are."""
        names = self.named(column.name), self.named(_AFFIX.sub("", column.name.strip()))
        return next((name for name in names if name in self._soft), "")

    def choose(self, column: Column, *, is_alone: bool) -> ColumnSource | None:
        """Return what looks like the sample's column, or raise an error that asks."""
        if source := self._suited(column, is_alone):
            trial = self.prepare(np.eye(2, len(self.classes)))
            if mismatch := self.mismatch(column, pd.Series(source.cells(trial))):
                raise UnclearColumnError(mismatch, *self._choices(column))
        return source

    def as_told(self, column: Column, name: str) -> ColumnSource | None:
        """Return a source by its name, which may also be `probability`, or `top` and a number."""
        plain, named = columns.plain(name), self.named(name)
        if named in self._hard:
            return self._decided(column, named)
        if named and (named != "label" or named in self._soft):
            return self.sources[named]
        if top := _TOP.fullmatch(plain):
            return self._ranked(column, int(top[1]))
        if plain == "probability" and self._is_binary:
            return self._soft[self._positive(column)]
        return self._label(column) if named else None

    def prepare(self, results: np.ndarray) -> _Results:
        """Return the probabilities beside a 1 for each label that is predicted."""
        places = np.arange(results.shape[1])
        hard = results.argmax(axis=1)[:, None] == places if self._is_single else results >= 0.5
        return _Results(results, hard.astype(np.int8))

    def mismatch(self, column: Column, written: pd.Series) -> str:
        """Return how a column fails to keep the sample's words, numbers or lists, if it does."""
        shown, is_numeric = self._shown(column), pd.api.types.is_numeric_dtype(written)
        if not (words := _words(shown)) and (is_numeric or len(shown) < 2):
            return ""  # A constant number is only a placeholder.
        texts, form = list(map(str, written.unique())), self._list_form(shown)
        if form and self._is_single:
            length = (self._list_form(texts) or _ListForm("")).length
            is_alike = length == min(form.length, len(self.classes))
        elif form or self._are_labels(shown):
            is_alike = not is_numeric
        elif words:
            is_placeholder = len(shown) == 1 and not re.search(r"[\s,;|\[]", words[0])
            is_alike = bool(_words(texts)) and (is_placeholder or bool(_truths([*shown, *texts])))
        else:
            is_alike = False
        example = (words or shown)[0][:40]
        return "" if is_alike else f"holds {example!r}, and would get such as {texts[0][:40]!r}"

    def _suited(self, column: Column, is_alone: bool) -> ColumnSource | None:
        shown, output = self._shown(column), self.output_of(column)
        if output and not _words(shown):
            return self._soft[output]
        if _truths(shown) and not self._are_labels(shown) and (output or self._is_binary):
            return self._decided(column, f"{self._positive(column, ' label')} label")
        if (named := self.named(column.name)) in self._hard:
            return self._decided(column, named)
        says_chance = _SAYS_CHANCE.search if is_alone else _SAYS_CHANCE.fullmatch
        if self._is_binary and says_chance(column.name.strip()) and not _words(shown):
            return self._soft[self._positive(column)]
        if not (is_alone or named == "label"):
            return None
        if (form := self._list_form(shown)) and self._is_single:
            return self._ranked(column, form.length)
        return self._label(column) if form or _words(shown) else self._for_numbers(column, shown)

    def _for_numbers(self, column: Column, shown: Sequence[str]) -> ColumnSource:
        """Return the label or its probability, for a column whose name says neither."""
        numbers = [spellings.number(cell) or 0 for cell in shown]
        has_fractions = any(number % 1 for number in numbers)
        if has_fractions and self._are_labels(shown):
            return self._label(column)
        if self._is_binary and any(re.search("[.,eE]", cell) for cell in shown):
            if all(0 <= number <= 1 for number in numbers) and (has_fractions or not shown[1:]):
                return self._soft[self._positive(column)]
        elif not has_fractions or (_words(self.classes) and not shown[1:]):
            return self._label(column)
        doubt = f"holds {shown[0]!r}, which may stand for a label or for a measure"
        if not self._is_binary:
            doubt += ". If the labels measure something, set PROBLEM='regression'"
        raise UnclearColumnError(doubt, *self._choices(column))

    def _choices(self, column: Column) -> list[str]:
        """Return the names for `SUBMIT` that an unclear column is likeliest to need."""
        output = self.output_of(column)
        names = [output] if output else list(self.classes) if self._is_binary else []
        length = max(len(re.split(r"[\s,;|]+", cell)) for cell in column.examples)
        ranked = [f"top{length}"] if length > 1 else []
        return ["label", *ranked, *names, *(f"{name} label" for name in names)]

    def _positive(self, column: Column, suffix: str = "") -> str:
        """Return the class that a column is for. If it is not evident, offer each with `suffix`."""
        if (output := self.output_of(column)) or not self._is_single:
            return output or self.classes[0]
        name = columns.plain(column.name)
        is_reversed = re.search(r"(?i)(?<![a-z])(?:no[tn]?(?![a-z])|neg)", column.name)
        for classes in () if is_reversed else (self.classes, self.classes[::-1]):
            negative, positive = (spellings.same(label).casefold() for label in classes)
            is_negated = re.fullmatch(rf"no[tn]?[\W_]?{re.escape(positive)}", negative)
            if (negative, positive) in _OPPOSITES or (is_negated and _GENERIC.fullmatch(name)):
                return classes[1]
        choices = (label + suffix for label in self.classes)
        raise UnclearColumnError("is for one class, and does not say which", *choices)

    def _decided(self, column: Column, name: str) -> ColumnSource:
        """Return a label's 1 or 0, or the sample's words for those."""
        shown, source = self._shown(column), self._hard[name]
        if not (truths := _truths(shown)):
            return source
        no, yes = _in_case_of(shown, truths)
        return ColumnSource(
            f"{yes} for {name.removesuffix(' label')!r}, and otherwise {no}",
            lambda results: np.where(source.cells(results), yes, no),
        )

    def _label(self, column: Column) -> ColumnSource:
        shown = self._shown(column)
        if self._is_single:
            names = np.array(_in_case_of(shown, self.classes), object)
            return ColumnSource(
                "the predicted label", lambda results: names[results.soft.argmax(1)]
            )
        if self._is_binary and not _words(shown):
            return self._hard[f"{self.classes[0]} label"]
        form, names = self._list_style(shown)
        return ColumnSource(
            f"the labels that have a probability of a half, as in {form.write(names[:2])!r}",
            lambda results: [form.write(names[row > 0]) for row in results.hard],
        )

    def _ranked(self, column: Column, k: int) -> ColumnSource:
        form, names = self._list_style(self._shown(column))

        def written(results: _Results) -> list[str]:
            return [form.write(row) for row in names[scores.ranked(results.soft, k)]]

        self._top_ks.add(k)
        return ColumnSource(
            f"the {k} likeliest labels, as in {form.write(names[:k])[:60]!r}", written
        )

    def _list_style(self, shown: Sequence[str]) -> tuple[_ListForm, Any]:
        """Return how to write a list as the sample does, and the labels in its letter case."""
        form = self._list_form(shown, of_labels=False) or _ListForm(self._separator)
        items = [item for cell in shown for item in cells.labels(cell, form.between)]
        return form, np.array(_in_case_of(items, self.classes), object)

    def _list_form(self, shown: Sequence[str], *, of_labels: bool = True) -> _ListForm | None:
        """Return the form of the lists among these cells, if there are any."""
        shown = [cell for cell in shown if _key(cell) not in self._keys]
        if not (_words(shown) or (shown and not (self._is_single or self._is_binary))):
            return None
        text, brackets, quote = "\n".join(shown), "", ""
        marks = [mark for mark in _BETWEEN if mark in text]
        if text[0] + text[-1] in ("[]", "()", "{}"):
            brackets, marks = text[0] + text[-1], [*marks, ", "]
            if quoted := re.search(r"""(?m)^.\s*(['"])""", text):
                quote = quoted[1]
            elif shown == [brackets] and _words(self.classes):
                quote = '"'
        for between in marks:
            lists = [cells.labels(cell, between) for cell in shown]
            items = [item for parts in lists for item in parts]
            # A sample may list numbers that are none of the training data's classes.
            are_numbered = all(map(str.isdigit, [*items, *self.classes])) and bool(_words(shown))
            if not (of_labels and items) or self._are_labels(items) or are_numbered:
                return _ListForm(between, brackets, quote, max(1, *map(len, lists)))
        return None

    def _shown(self, column: Column) -> list[str]:
        return [cell for cell in column.examples if cell not in NULLS or cell in self.classes]

    def _are_labels(self, shown: Collection[str]) -> bool:
        """Return whether most are the model's. The training data may lack a rare one."""
        return 2 * sum(_key(cell) in self._keys for cell in shown) > len(shown)


def _each(names: Sequence[str], key: str, description: str, kind: str) -> dict[str, ColumnSource]:
    def column(place: int, results: _Results) -> np.ndarray:
        return getattr(results, kind)[:, place]

    return {
        key.format(name): ColumnSource(description.format(name), partial(column, place))
        for place, name in enumerate(names)
    }


def _key(label: str) -> object:
    number = spellings.number(label)
    return spellings.same(label).casefold() if number is None else number


def _words(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if spellings.number(text) is None]


def _truths(texts: Sequence[str]) -> Sequence[str]:
    """Return the words for no and yes, if the texts are only those."""
    return next((pair for pair in _TRUTHS if texts and {*map(str.lower, texts)} <= {*pair}), ())


def _in_case_of(shown: Collection[str], names: Sequence[str]) -> list[str]:
    """Return `names` in the letter case that the sample gives them."""
    cased = ([*map(case, names)] for case in _CASES)
    return max(cased, key=lambda spelled: len({*shown}.intersection(spelled)))
