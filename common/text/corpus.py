"""A stream of examples that is read once, and can then be replayed, split and tokenised."""

import copy
import functools
import hashlib
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from common import progress
from common.errors import InputError
from common.files import columns, fingerprints, tables
from common.text import tasks
from common.text.pipeline import sources, spool, token_cache
from common.text.tasks import JOINER, Example, Skipped

__all__ = ["read", "splits"]

HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 1000


@dataclass(frozen=True)
class Corpus:
    """The first whole pass reads the sources, and later ones a temporary file. Memory stays flat.

    Attributes:
        readers: For each source, what reads it from its start.
        classes: What `problems.choose` made of each spelling of a label. None means no label.
        keep: Chooses this corpus's part of the rows.
        held: The rows themselves, if they are a few that were held out of large sources.
        whole: The corpus that this is a part of, which has read the sources already.
    """

    readers: Mapping[sources.Source, Callable[[], Iterator[tables.Row]]]
    task: tasks.Task
    classes: dict[str, str | None] = field(default_factory=dict)
    keep: Callable[[Example | Skipped], bool] | None = None
    held: Sequence[Example] = ()
    whole: "Corpus | None" = None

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

        return replace(self, keep=is_kept, held=(), whole=self)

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
            return map(tuple, self.held or filter(self.keep, items))

        return spool.Spool(read)

    def _as_read(self) -> Iterator[Example | Skipped]:
        make: Any = tuple.__new__  # Twice as fast as `_make`.
        width = len(Skipped._fields)
        for chunk in self._spool:
            yield from [make(Skipped if len(row) == width else Example, row) for row in chunk]

    def _converted(self) -> Iterator[Example | Skipped]:
        rows = itertools.chain.from_iterable(read() for read in self.readers.values())
        needs_id = "ID_COLUMN" in self.task.required  # So a submission's check finds an empty one.
        for number, (_, cells) in enumerate(rows):
            row_id = tasks.row_id(cells, "" if needs_id else str(number))
            try:
                yield from list(self.task.convert(row_id, cells))
            except tasks.UnusableRowError as error:
                yield Skipped(row_id, str(error))

    def _with_its_class(self, item: Example | Skipped) -> Example | Skipped:
        if isinstance(item, Skipped) or (typed := item.targets[0]) not in self.classes:
            return item
        if (label := self.classes[typed]) is None:
            return Skipped(item.id, "no label" if JOINER in typed else f"no label ({typed})")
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


def read(data: Any, task: tasks.Task, parameter: str, code_page: str = "") -> Corpus:
    """Return the corpus in a data parameter, having checked the columns of every source.

    Args:
        code_page: The encoding of the files that are not Unicode. By default it is detected.
    """
    found = sources.find(data, parameter, code_page)
    try:
        readers = {each: sources.reader(each, task.required, task.optional) for each in found}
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
) -> tuple[Corpus, Corpus]:
    """Return the training and validation corpora.

    Args:
        hold_out: With no `valid_data`, take some training rows for it. Folds have no need to.
    """
    train = read(train_data, task, "TRAIN_DATA", code_page)
    valid = read(valid_data, task, "VALID_DATA", code_page)
    if not valid:
        return _hold_out(train) if train and hold_out else (train, valid)
    taken = set(map(_identity, valid.sources))
    own = [source for source in train.sources if _identity(source) not in taken]
    if train and not own:
        print("TRAIN_DATA and VALID_DATA are the same, so the scores will flatter the model.")
    elif len(own) < len(train.sources):
        print("TRAIN_DATA takes in the files of VALID_DATA, which are left out of training.")
        train = replace(train, readers={source: train.readers[source] for source in own})
    return train, valid


def _identity(source: sources.Source) -> object:
    return source.content.resolve() if isinstance(source.content, Path) else id(source.content)


def _rank(example: Example) -> bytes:
    return hashlib.blake2b((example.group or example.text).encode(), digest_size=8).digest()


@progress.waiting("Splitting the data")
def _hold_out(whole: Corpus) -> tuple[Corpus, Corpus]:
    """Take the groups with the lowest hashes: the same ones in any order, under any seed."""
    lowest: Counter[bytes] = Counter()
    total = 0
    for example in progress.track(whole, "Choosing rows to hold out", "rows"):
        total += 1
        lowest[_rank(example)] += 1
        if len(lowest) > 4 * MAX_HELD_OUT:
            lowest = Counter(dict(sorted(lowest.items())[:MAX_HELD_OUT]))
    if len(lowest) < 2:
        raise InputError(
            f"{whole} has {total} usable rows and too few different texts or groups to hold some "
            "out. Check TRAIN_DATA and its columns, or set VALID_DATA."
        )
    held = 0
    for cutoff in sorted(lowest)[:-1]:
        held += lowest[cutoff]
        if held >= min(total * HELD_OUT_SHARE, MAX_HELD_OUT):
            break
    print(f"There is no VALID_DATA, so {held:,} of the {total:,} rows are held out.")

    def is_held(item: Example | Skipped) -> bool:
        return isinstance(item, Example) and _rank(item) <= cutoff

    train = replace(whole, keep=lambda item: not is_held(item), whole=whole)
    return train, replace(whole, held=list(filter(is_held, whole)))
