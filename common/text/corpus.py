"""A stream of examples that is read once, and can then be replayed, split and tokenised."""

import contextlib
import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from common import progress
from common.errors import InputError
from common.files import columns, fingerprints, tables
from common.text import tasks
from common.text.rows import sources, splitting, spool
from common.text.tasks import JOINER, Example, Skipped
from common.text.tokens import token_cache

__all__ = ["read", "splits"]

_ON_TRAINING_DATA = (
    "VALID_DATA is the training data itself, so that is what is scored. The scores say nothing "
    "of new rows."
)


@dataclass(frozen=True)
class Corpus:
    """The first whole pass reads the sources, and later ones a temporary file. Memory stays flat.

    Attributes:
        readers: For each source, what reads it from its start.
        classes: What `problems.choose` made of each spelling of a label. None means no label,
            and an empty text that some of several are missing.
        select: Gives this corpus's part of the rows.
        held: The rows themselves, if they are a few that were held out of large sources.
        held_out: How many of its sources' rows went to validation.
        whole: The corpus that this is a part of, which has read the sources already.
        note: What a reader of its scores has to know.
    """

    readers: Mapping[sources.Source, Callable[[], Iterator[tables.Row]]]
    task: tasks.Task
    classes: dict[str, str | None] = field(default_factory=dict)
    select: Callable[[Iterator[Example | Skipped]], Iterator[Example | Skipped]] = iter
    held: Sequence[Example] = ()
    held_out: int = 0
    whole: "Corpus | None" = None
    note: str = ""

    @property
    def sources(self) -> list[sources.Source]:
        """The files and datasets, in order."""
        return list(self.readers)

    def __str__(self) -> str:
        more = f" and {len(self.sources) - 1} more" if len(self.sources) > 1 else ""
        return self.sources[0].name + more if self.sources else "No data"

    def __bool__(self) -> bool:
        return bool(self.sources)

    def __iter__(self) -> Iterator[Example]:
        return (item for item in self.items() if isinstance(item, Example))

    def items(self) -> Iterator[Example | Skipped]:
        """Give every row as an example or as skipped. Rows without ids are numbered from 0."""
        items = self._as_read()
        return map(self._with_its_class, items) if self.classes else items

    def training_rows(self) -> Iterator[Example | Skipped]:
        """Yield the items, with an example that has several targets once for each."""
        for item in self.items():
            if isinstance(item, Skipped) or len(item.targets) == 1:
                yield item
            else:
                yield from (item._replace(targets=(target,)) for target in item.targets)

    def head(self, count: int = 5) -> list[Example]:
        """Return the first examples."""
        return list(itertools.islice(self, count))

    def ids(self) -> list[str]:
        """Return the id of every example."""
        return [example.id for example in self]

    def filter(self, keep: Callable[[Example], bool]) -> "Corpus":
        """Return the examples for which `keep` is true. Each has a `text` and a `label`."""

        def is_kept(item: Example | Skipped) -> bool:
            return isinstance(item, Skipped) or keep(item)

        return replace(self, select=functools.partial(filter, is_kept), held=(), whole=self)

    @functools.cached_property
    def files_checksum(self) -> int:
        """Of the bytes of its files, which no change in how they are read alters."""
        files = [source.content for source in self.sources if isinstance(source.content, Path)]
        return fingerprints.of_files("", files).checksum

    def part(self, chosen: np.ndarray) -> "Corpus":
        """Return the examples that a boolean marks, which must have one target each."""
        return _Part(self.readers, self.task, whole=self, chosen=chosen)

    def tokenised(self, encode: token_cache.Encoder, *, training: bool) -> token_cache.Tokens:
        """Return the ids of the `training_rows`, or else of the examples. This tokenises once."""
        key = encode, training, repr(sorted(self.classes.items()))
        if key not in self._tokenised:
            rows = self.training_rows if training else self.items
            with progress.waiting(f"Reading {self}"):
                digest = self._spool.digest() + key[2].encode()
            self._tokenised[key] = token_cache.open_or_make(
                lambda: progress.track(rows(), f"Tokenising {self}", "rows"),
                digest,
                encode,
                training,
            )
        return self._tokenised[key]

    @functools.cached_property
    def _tokenised(self) -> dict[Any, token_cache.Tokens]:
        return {}

    @functools.cached_property
    def _spool(self) -> spool.Spool:
        def read() -> Iterator[tuple[Any, ...]]:
            items = self.whole._as_read() if self.whole else self._converted()
            return map(tuple, self.held or self.select(items))

        return spool.Spool(read)

    def _as_read(self) -> Iterator[Example | Skipped]:
        make: Any = tuple.__new__  # Twice as fast as `_make`.
        width = len(Skipped._fields)
        for chunk in self._spool:
            yield from [make(Skipped if len(row) == width else Example, row) for row in chunk]

    def _converted(self) -> Iterator[Example | Skipped]:
        needs_id = "ID_COLUMN" in self.task.required  # So a submission's check finds an empty one.
        numbers = itertools.count()
        for index, (source, read) in enumerate(self.readers.items()):
            for row, number in zip(read(), numbers, strict=False):
                row_id = tasks.row_id(row.cells, "" if needs_id else str(number))
                try:
                    items = list(self.task.convert(row_id, row.cells))
                except tasks.UnusableRowError as error:
                    items = [Skipped(row_id, str(error))]
                if source.is_predicted and not (items and isinstance(items[0], Example)):
                    items = [_for_prediction(self.task, source, row_id, row, items)]
                for item in items:
                    yield tuple.__new__(type(item), (*item[:-1], (index, row.line)))

    def _with_its_class(self, item: Example | Skipped) -> Example | Skipped:
        if isinstance(item, Skipped) or (typed := item.targets[0]) not in self.classes:
            return item
        if (label := self.classes[typed]) is None:
            reason = "no label" if JOINER in typed else f"no label ({typed})"
            return Skipped(item.id, reason, item.place)
        if not label:
            return Skipped(item.id, "some labels are missing", item.place)
        return item._replace(targets=(label,), references=(label,))


@dataclass(frozen=True)
class _Part(Corpus):
    """Some of a corpus, such as a fold. Nothing is read or tokenised again for it."""

    chosen: Any = None

    def items(self) -> Iterator[Example | Skipped]:
        return itertools.compress(self.whole or (), self.chosen)

    def tokenised(self, encode: token_cache.Encoder, *, training: bool) -> token_cache.Tokens:
        assert self.whole is not None
        part = copy.copy(self.whole.tokenised(encode, training=True))
        part.rows = part.rows[self.chosen]
        checksum = zlib.crc32(np.packbits(self.chosen).tobytes(), part.findings.checksum)
        part.findings = replace(part.findings, checksum=checksum)
        return part


def read(
    data: Any,
    task: tasks.Task,
    parameter: str,
    code_page: str = "",
    *,
    has_header: bool | None = None,
) -> Corpus:
    """Return the corpus in a data parameter, having checked the columns of every source.

    Args:
        code_page: The encoding of the files that are not Unicode. By default it is detected.
        has_header: Whether the tables start with their columns' names. With None, each table's
            first lines decide, or an error asks.
    """
    found = sources.find(data, parameter, code_page)
    try:
        readers = {
            source: sources.reader(source, task.required, task.optional, has_header)
            for source in found
        }
    except columns.MissingColumnError as error:
        raise InputError(f"{error} {task.advice}".strip()) from None
    return Corpus(readers, task)


def splits(
    train_data: Any,
    valid_data: Any,
    task: tasks.Task,
    code_page: str = "",
    *,
    hold_out: bool = True,
    has_header: bool | None = None,
) -> tuple[Corpus, Corpus]:
    """Return the training and validation corpora. No row of the second has a copy in the first.

    Args:
        hold_out: With no `valid_data`, take some training rows for it. Folds have no need to.
    """
    train = read(train_data, task, "TRAIN_DATA", code_page, has_header=has_header)
    wanted = {field: names for field, names in task.required.items() if field != "FOLD_COLUMN"}
    valid_task = task._replace(required=wanted)
    valid = read(valid_data, valid_task, "VALID_DATA", code_page, has_header=has_header)
    if not valid:
        hold_out &= "FOLD_COLUMN" not in task.required
        return _hold_out(train) if train and hold_out else (train, valid)
    taken = set(map(_identity, valid.sources))
    own = [source for source in train.sources if _identity(source) not in taken]
    if train and (not own or _are_same_files(train, valid)):
        print(_ON_TRAINING_DATA)
        return train, replace(valid, note=_ON_TRAINING_DATA)
    if len(own) < len(train.sources):
        print("TRAIN_DATA takes in the files of VALID_DATA, which are left out of training.")
        train = replace(train, readers={source: train.readers[source] for source in own})
    return _without_copies(train, valid) if train else train, valid


def _for_prediction(
    task: tasks.Task, source: sources.Source, row_id: str, row: tables.Row, skipped: list[Any]
) -> Example:
    """Return a test row that holds no proper text as the text that a CSV file would have."""
    reason = skipped[0].reason if skipped else "no input"
    with contextlib.suppress(tasks.UnusableRowError):
        for item in task.convert(row_id, tasks.as_texts(row.cells)):
            if isinstance(item, Example):
                return item._replace(flaw=reason)
    raise InputError(
        f"{source.name}, line {row.line}, cannot be predicted ({reason}), and every test row needs "
        f"a prediction. Mend it, or check {source.parameter}."
    )


def _are_same_files(first: Corpus, second: Corpus) -> bool:
    are_files = all(isinstance(each.content, Path) for each in (*first.sources, *second.sources))
    return are_files and first.files_checksum == second.files_checksum


def _identity(source: sources.Source) -> object:
    return source.content.resolve() if isinstance(source.content, Path) else id(source.content)


@progress.waiting("Looking for validation rows among the training rows")
def _without_copies(train: Corpus, valid: Corpus) -> Corpus:
    scored = set(map(splitting.input_key, valid))
    is_copy = np.fromiter((splitting.input_key(row) in scored for row in train), bool)
    if not is_copy.any():
        return train
    if is_copy.all():
        raise InputError(
            f"Every row of {train} has a copy in {valid}, so none is left to train on. Clear "
            "VALID_DATA to hold some out. To score the training rows themselves, set VALID_DATA "
            "to the same files as TRAIN_DATA."
        )
    print(
        f"{is_copy.sum():,} of the {len(is_copy):,} training rows have a copy in VALID_DATA, so "
        "they are left out of training."
    )
    return replace(train, select=_omitting(is_copy, "also in VALID_DATA"), whole=train)


@progress.waiting("Splitting the data")
def _hold_out(whole: Corpus) -> tuple[Corpus, Corpus]:
    cluster_of, hashes = splitting.clusters(progress.track(whole, "Finding copies", "rows"))
    if len(hashes) < 2:
        raise InputError(
            f"{whole} has {len(cluster_of)} usable rows and too few different texts or groups to "
            "hold some out. Check TRAIN_DATA and its columns, or set VALID_DATA."
        )
    classes = splitting.classes_of(whole, whole.task.problem)
    is_held = splitting.hold_out(cluster_of, hashes, classes)
    print(
        f"There is no VALID_DATA, so {is_held.sum():,} of the {len(is_held):,} rows are held out."
    )
    train = replace(whole, select=_omitting(is_held), held_out=int(is_held.sum()), whole=whole)
    return train, replace(whole, held=list(itertools.compress(whole, is_held)))


def _omitting(
    is_omitted: np.ndarray, reason: str = ""
) -> Callable[[Iterator[Example | Skipped]], Iterator[Example | Skipped]]:
    """Return what takes out the marked examples. With a `reason`, they count as skipped."""

    def select(items: Iterator[Example | Skipped]) -> Iterator[Example | Skipped]:
        marks = iter(is_omitted)
        for item in items:
            if isinstance(item, Skipped) or not next(marks):
                yield item
            elif reason:
                yield Skipped(item.id, reason, item.place)

    return select
