"""Turn the rows of each task's layout into examples, or into reasons for skipping them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from common import parameters
from common.files import columns, json_files, tables

__all__ = ["apps", "apps_input", "classification", "pairs", "squad", "squad_input"]

Cells = dict[str, Any]

_QUESTION = "question: {} context: "
_OTHER_COLUMNS = "For columns of your own, set TASK='pairs', INPUT_COLUMN and TARGET_COLUMN."


class Example(NamedTuple):
    """One row.

    Attributes:
        pair: A classifier's second text.
        targets: What to train on, each as a row of its own. Empty if there is no label.
        references: Every answer that counts as right.
        needed: How many characters of `text` must survive truncation for the row to be
            worth training on.
        group: Rows that share one are held out together. Empty means the text.
        flaw: What is odd about a row that is used all the same.
    """

    id: str
    text: str
    pair: str = ""
    targets: tuple[str, ...] = ()
    references: tuple[str, ...] = ()
    needed: int = 0
    group: str = ""
    flaw: str = ""


class Skipped(NamedTuple):
    """A row, or part of one, that is not used."""

    id: str
    reason: str


class UnusableRowError(Exception):
    """The message is the reason for skipping the row."""


class Task(NamedTuple):
    """The columns to read, and how to turn a row's id and cells into an example."""

    required: columns.Columns
    optional: columns.Columns
    convert: Callable[[str, Cells], Iterator[Example | Skipped]]
    advice: str = ""  # What to add to the error for a missing column.
    prompt: Callable[[str, str], str] = lambda question, context: question  # For a typed input.


def squad_input(question: str, context: str) -> str:
    """Return the text that T5 was pretrained to answer. Truncation takes the context's end."""
    return _QUESTION.format(question) + context


def apps_input(question: str, starter_code: str = "") -> str:
    """Return a problem as one text, starter code first so that truncation spares it."""
    starter = f"starter code: {starter_code}\n" if starter_code.strip() else ""
    return f"{starter}problem: {question}"


def squad() -> Task:
    """Questions on a context. The target of one that has no answer is the empty text."""

    def convert(row_id: str, cells: Cells) -> Iterator[Example]:
        question, context = _filled(cells, "question"), _filled(cells, "context")
        answers = _answers(cells.get("answers"), context)
        needed = len(_QUESTION.format(question))
        if answers:
            needed += answers[0][1] + len(answers[0][0])
        references = tuple(dict.fromkeys(text for text, _ in answers)) or ("",)
        text = squad_input(question, context)
        is_absent = bool(answers) and answers[0][0] not in context
        flaw = "answer not in its context" * is_absent
        yield Example(row_id, text, "", references[:1], references, needed, context, flaw)

    required = _named("question", "context", "answers")
    return Task(required, _named("id"), convert, _OTHER_COLUMNS, squad_input)


def apps(max_solutions: int) -> Task:
    """Programming problems, each with up to `max_solutions` targets."""
    parameters.at_least(1, MAX_SOLUTIONS=max_solutions)

    def convert(row_id: str, cells: Cells) -> Iterator[Example | Skipped]:
        text = apps_input(_filled(cells, "question"), _text(cells.get("starter_code")))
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
    required = _named("question", "solutions")
    return Task(required, optional, convert, _OTHER_COLUMNS, lambda text, _: apps_input(text))


def pairs(input_column: str, target_column: str, prefix: str = "") -> Task:
    """Any two columns. `prefix` goes before every input, exactly as it is written."""

    def convert(row_id: str, cells: Cells) -> Iterator[Example]:
        text = prefix + _filled(cells, "INPUT_COLUMN", "input")
        targets = (_filled(cells, "TARGET_COLUMN", "target"),)
        yield Example(row_id, text, "", targets, targets)

    required = {"INPUT_COLUMN": [input_column], "TARGET_COLUMN": [target_column]}
    return Task(required, _named("id"), convert, prompt=lambda text, _: prefix + text)


def classification(text_column: str, label_column: str | None, pair_column: str = "") -> Task:
    """Texts, or pairs of them, with labels.

    Args:
        label_column: None reads unlabelled rows, and keeps even those with no text.
    """

    def convert(row_id: str, cells: Cells) -> Iterator[Example]:
        text, pair = _text(cells.get("TEXT_COLUMN")), _text(cells.get("PAIR_COLUMN"))
        if label_column is None:
            yield Example(row_id, text, pair)
            return
        if not (text.strip() or pair.strip()):
            raise UnusableRowError("empty text")
        labels = (_filled(cells, "LABEL_COLUMN", "label").strip(),)
        yield Example(row_id, text, pair, labels, labels)

    required = {"TEXT_COLUMN": [text_column]}
    required |= {"PAIR_COLUMN": [pair_column]} if pair_column else {}
    required |= {} if label_column is None else {"LABEL_COLUMN": [label_column]}
    return Task(required, _named("id"), convert)


def row_id(cells: Cells, fallback: str) -> str:
    """Return the row's own id, if it has one."""
    try:
        return _text(cells.get("id")) or fallback
    except UnusableRowError:
        return fallback


def _named(*names: str) -> columns.Columns:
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
