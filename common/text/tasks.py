"""Turn the rows of each task's layout into examples, or into reasons for skipping them."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from common import parameters, paths
from common.errors import InputError
from common.files import columns, json_files, tables

__all__ = ["apps", "classification", "pairs", "squad"]

Cells = dict[str, Any]
Place = tuple[int, int]

# Rows that have no label, or that are left out on purpose, do not count against `MAX_REJECTED`.
_NO_LOSSES = (
    *("empty label", "empty target", "no label", "no solutions"),
    *("solution past MAX_SOLUTIONS", "also in VALID_DATA"),
)
JOINER = "\x1f"  # Stands between the cells of several label columns.
_QUESTION = "question: {} context: "
_OTHER_COLUMNS = "For columns of your own, set TASK='pairs', INPUT_COLUMN and TARGET_COLUMN."


class AnyOf(tuple[str, ...]):
    """The names that one column may have, best first."""


Column = str | AnyOf


class Example(NamedTuple):
    """One row.

    Attributes:
        pair: A classifier's second text.
        targets: What to train on, each as a row of its own. Empty if there is no label.
        references: Every answer that counts as right.
        needed: How many characters of `text` must survive truncation for the row to be
            worth training on.
        group: Rows that share one are held out together, as copies are.
        flaw: What is odd about a row that is used all the same.
        more_texts: A classifier's texts after the second.
        fold: Its cell in `FOLD_COLUMN`.
        place: The number of its source in the corpus, and its line there.
    """

    id: str
    text: str
    pair: str = ""
    targets: tuple[str, ...] = ()
    references: tuple[str, ...] = ()
    needed: int = 0
    group: str = ""
    flaw: str = ""
    more_texts: tuple[str, ...] = ()
    fold: str = ""
    place: Place = (0, 0)

    @property
    def texts(self) -> tuple[str, ...]:
        """Its text, its pair, which may be empty, and any more."""
        return self.text, self.pair, *self.more_texts

    @property
    def shown(self) -> str:
        """Its texts as one, for a table."""
        return " | ".join(filter(None, self.texts))

    def with_texts(self, texts: Sequence[str]) -> "Example":
        """Return it with other `texts`: any number of them."""
        text, pair, *more = [*texts, "", ""][: max(len(texts), 2)]
        return self._replace(text=text, pair=pair, more_texts=tuple(more))

    @property
    def label(self) -> str:
        """The first target, with commas between the cells of several label columns."""
        return "".join(self.targets[:1]).replace(JOINER, ", ")


class Skipped(NamedTuple):
    """A row, or part of one, that is not used."""

    id: str
    reason: str
    place: Place = (0, 0)


class UnusableRowError(Exception):
    """The message is the reason for skipping the row."""


class Task(NamedTuple):
    """The columns to read, and how to turn a row's id and cells into an example."""

    required: columns.Columns
    optional: columns.Columns
    convert: Callable[[str, Cells], Iterator[Example | Skipped]]
    advice: str = ""  # What to add to the error for a missing column.
    prompt: Callable[[str, str], str] = lambda question, context: question  # For a typed input.
    problem: str = ""  # A classifier's `PROBLEM`, which decides whether splits are stratified.
    paired: bool = False  # Whether a classifier's rows have several texts.

    def with_ids(self, column: str | None, *, required: bool = False) -> "Task":
        """Return the task with its ids in `column`, or as it is for None.

        Args:
            required: A file that lacks the column is an error. Otherwise it has the usual ids.
        """
        named = {} if column is None else {"ID_COLUMN": [column]}
        if required and named:
            return self._replace(required={**self.required, **named})
        return self._replace(optional={**self.optional, **named})


def _squad_input(question: str, context: str) -> str:
    """Return the text that T5 was pretrained to answer. Truncation takes the context's end."""
    return _QUESTION.format(question) + context


def _apps_input(question: str, starter_code: str = "") -> str:
    """Return a problem as one text, starter code first so that truncation spares it."""
    starter = f"starter code: {starter_code}\n" if starter_code.strip() else ""
    return f"{starter}problem: {question}"


def squad(*, labelled: bool = True) -> Task:
    """Questions on a context. The target of one that has no answer is the empty text.

    Args:
        labelled: Here as in the other tasks, False reads only the inputs, and keeps empty ones.
    """

    def convert(row_id: str, cells: Cells) -> Iterator[Example]:
        if not labelled:
            question, context = _text(cells.get("question")), _text(cells.get("context"))
            yield Example(row_id, _squad_input(question, context), group=context)
            return
        question, context = _filled(cells, "question"), _filled(cells, "context")
        answers = _answers(cells.get("answers"), context)
        needed = len(_QUESTION.format(question))
        if answers:
            needed += answers[0][1] + len(answers[0][0])
        references = tuple(dict.fromkeys(text for text, _ in answers)) or ("",)
        text = _squad_input(question, context)
        is_absent = bool(answers) and answers[0][0] not in context
        flaw = "answer not in its context" if is_absent else ""
        yield Example(row_id, text, "", references[:1], references, needed, context, flaw)

    required = _named("question", "context") | (_named("answers") if labelled else {})
    return Task(required, _named("id"), convert, _OTHER_COLUMNS, _squad_input)


def apps(max_solutions: int, *, labelled: bool = True) -> Task:
    """Programming problems, each with up to `max_solutions` targets."""
    parameters.at_least(1, MAX_SOLUTIONS=max_solutions)

    def convert(row_id: str, cells: Cells) -> Iterator[Example | Skipped]:
        question = _filled(cells, "question") if labelled else _text(cells.get("question"))
        text = _apps_input(question, _text(cells.get("starter_code")))
        if not labelled:
            yield Example(row_id, text)
            return
        listed = _nested(cells.get("solutions"), "solutions") or []
        if not isinstance(listed, list):
            raise UnusableRowError("solutions is not a list")
        solutions = [code for code in map(_text, listed) if code.strip()]
        if not solutions:
            raise UnusableRowError("no solutions")
        kept = tuple(solutions[:max_solutions])
        yield Example(row_id, text, "", kept, kept)
        yield from [Skipped(row_id, "solution past MAX_SOLUTIONS")] * (len(solutions) - len(kept))

    optional = {"id": ["problem_id", "id"], **_named("starter_code")}
    required = _named("question") | (_named("solutions") if labelled else {})
    return Task(required, optional, convert, _OTHER_COLUMNS, lambda text, _: _apps_input(text))


def pairs(input_column: Column, target_column: str | None, prefix: str = "") -> Task:
    """Any two columns. `prefix` goes before every input, exactly as it is written.

    Args:
        target_column: None reads only the inputs, and keeps even empty ones.
    """

    def convert(row_id: str, cells: Cells) -> Iterator[Example]:
        if target_column is None:
            yield Example(row_id, prefix + _text(cells.get("INPUT_COLUMN")))
            return
        targets = (_filled(cells, "TARGET_COLUMN", "target"),)
        text = prefix + _filled(cells, "INPUT_COLUMN", "input")
        yield Example(row_id, text, "", targets, targets)

    required = {"INPUT_COLUMN": _names(input_column)}
    required |= {} if target_column is None else {"TARGET_COLUMN": [target_column]}
    return Task(required, _named("id"), convert, prompt=lambda text, _: prefix + text)


def classification(
    text_column: Column | Sequence[str],
    label_column: str | Sequence[str] | None,
    pair_column: Column = "",
    *,
    group_column: str = "",
    problem: str = "auto",
    fold_column: str = "",
) -> Task:
    """One or several texts in each row, with labels. `problems.choose` says what those mean.

    Args:
        text_column: One, or a list of several. Any `pair_column` comes after them.
        label_column: One or several. None reads unlabelled rows, and keeps even those with no text.
        group_column: Rows that have one value in it are held out together.
        problem: With `multi_label`, an empty cell is a row to which no label applies.
        fold_column: Names each training row's fold.
    """
    problem = problem.strip().lower()
    is_one = isinstance(text_column, str | AnyOf)
    texts = _fields("TEXT_COLUMN", [text_column] if is_one else list(text_column) or [""])
    texts |= {"PAIR_COLUMN": _names(pair_column)} if pair_column else {}
    labels = (
        {} if label_column is None else _fields("LABEL_COLUMN", paths.as_list(label_column) or [""])
    )

    def convert(row_id: str, cells: Cells) -> Iterator[Example]:
        text, *others = [_text(cells.get(field)) for field in texts]
        pair, more = "".join(others[:1]), tuple(others[1:])
        if label_column is None:
            yield Example(row_id, text, pair, more_texts=more)
            return
        typed = [_label(cells.get(field)) for field in labels]
        if typed == [""] and problem != "multi_label":  # Among several, it may mean 0.
            raise UnusableRowError("empty label")
        if not (text.strip() or any(map(str.strip, others))):
            raise UnusableRowError("empty text")
        targets = (JOINER.join(typed),)
        group = _text(cells.get("GROUP_COLUMN")).strip() if group_column else ""
        fold = _text(cells.get("FOLD_COLUMN")).strip() if fold_column else ""
        yield Example(row_id, text, pair, targets, targets, 0, group, "", more, fold)

    required = texts | labels
    required |= {"GROUP_COLUMN": [group_column]} if group_column else {}
    required |= {"FOLD_COLUMN": [fold_column]} if fold_column else {}
    is_joined = any(
        "," in required.get(field, [""])[0] for field in ("TEXT_COLUMN", "LABEL_COLUMN")
    )
    advice = 'Give several as a list: ["a", "b"].' if is_joined else ""
    return Task(required, _named("id"), convert, advice, problem=problem, paired=len(texts) > 1)


def row_id(cells: Cells, fallback: str) -> str:
    """Return the row's own id, even an empty one, or the `fallback` if it has no such cell."""
    cell = cells.get("ID_COLUMN")
    if cell is None and (cell := cells.get("id")) is None:
        return fallback
    return _any_text(cell)


def is_loss(reason: str) -> bool:
    """Return whether a row that is skipped for this reason was meant to be used."""
    return not reason.startswith(_NO_LOSSES)


def as_texts(cells: Cells) -> Cells:
    """Return a row in which every cell is text, as it would be in a CSV file."""
    return {field: _any_text(cell) for field, cell in cells.items()}


def _any_text(value: Any) -> str:
    with contextlib.suppress(ValueError):
        return tables.as_text(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def _fields(parameter: str, named: Sequence[Any]) -> dict[str, list[str]]:
    """Return the field of each of a parameter's columns, with the names that it may have."""
    if len(named) == 1:
        return {parameter: _names(named[0])}
    if len(set(map(columns.plain, named))) < len(named):
        raise InputError(f"{parameter}={named} names a column twice. Take one out.")
    return {f"{parameter}[{number}]": [name] for number, name in enumerate(named)}


def _names(column: Column) -> list[str]:
    return [column] if isinstance(column, str) else list(column)


def _label(value: Any) -> str:
    if isinstance(value, list):
        return json.dumps(list(map(_text, value)), ensure_ascii=False)
    return _text(value).replace(JOINER, " ").strip()


def _named(*names: str) -> dict[str, list[str]]:
    return {name: [name] for name in names}


def _text(value: Any) -> str:
    try:
        return tables.as_text(value)
    except ValueError as error:
        raise UnusableRowError(str(error)) from None


def _filled(cells: Cells, field: str, name: str = "") -> str:
    if not (text := _text(cells.get(field))).strip():
        raise UnusableRowError(f"empty {name or field}")
    return text


def _nested(value: Any, name: str) -> Any:
    """Return a list or object, which a table can hold only as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json_files.parse(value) if value.strip() else None
    except ValueError:
        raise UnusableRowError(f"{name} is not valid JSON") from None


def _answers(cell: Any, context: str) -> list[tuple[str, int]]:
    """Return each answer's text and start, from SQuAD's layout or that of `datasets`."""
    answers = _nested(cell, "answers")
    try:
        if isinstance(answers, dict):
            starts = answers.get("answer_start") or [None] * len(answers["text"])
            found = list(zip(answers["text"], starts, strict=True))
        else:
            found = [(answer["text"], answer.get("answer_start")) for answer in answers]
        return [(_text(text), _start(_text(text), start, context)) for text, start in found]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UnusableRowError("answers is missing or not in SQuAD's layout") from None


def _start(answer: str, stated: Any, context: str) -> int:
    """Return where the answer starts: as stated, unless the context shows otherwise."""
    if (digits := _text(stated).strip()).isdecimal() and context.startswith(answer, int(digits)):
        return int(digits)
    return max(context.find(answer), 0)
