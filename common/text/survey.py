"""Tokenise a corpus once before training, keeping only counts: lengths, cuts and skips."""

import itertools
import struct
import zlib
from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from common import batching, progress
from common.data import parallel
from common.errors import InputError
from common.files.fingerprints import Fingerprint
from common.text import corpus, encoding
from common.text.pipeline import padding
from common.text.pipeline.tokenizer import MOST_UNKNOWN
from common.text.tasks import Example, Skipped

__all__ = ["of", "table"]

_CHUNK_ROWS = 1024
_SHOWN_IDS = 3


@dataclass
class Survey:
    """What one pass found.

    Attributes:
        lengths: How many of the rows in use have each input length.
        sizes: How many round to each shape.
        tokens: Of their inputs and targets together.
        events: How many rows were skipped, truncated or flawed, by reason.
        first_ids: A few rows for each of those reasons.
        unused: The numbers of the training rows that truncation has made useless.
        checksum: Of the ids of every row in use, in order.
    """

    training: bool
    lengths: Counter[int] = field(default_factory=Counter)
    sizes: Counter[padding.Shape] = field(default_factory=Counter)
    tokens: int = 0
    events: Counter[str] = field(default_factory=Counter)
    first_ids: dict[str, list[str]] = field(default_factory=dict)
    unused: set[int] = field(default_factory=set)
    checksum: int = 0

    @property
    def rows(self) -> int:
        """The number of rows in use."""
        return self.lengths.total()

    @property
    def fingerprint(self) -> Fingerprint:
        """What identifies these rows as the model sees them."""
        return Fingerprint(f"{self.rows:,} rows", self.checksum)

    def shapes(self, num_buckets: int) -> padding.Shapes:
        """Return the pairs of input and target lengths to pad to. Each costs a compilation.

        Args:
            num_buckets: 0 takes the fewest that keep the padding low.
        """
        if not self.rows:
            return []
        if self.training:
            return padding.choose(self.sizes, self.tokens, num_buckets)
        # Scoring's work is in generating, to which the targets' lengths are nothing.
        inputs: Counter[padding.Shape] = Counter()
        for shape, rows in self.sizes.items():
            inputs[shape._replace(targets=0)] += rows
        count = batching.scoring_count(num_buckets, self.rows * max(self.lengths))
        chosen = padding.choose(inputs, sum(self.lengths.elements()), count)
        return [
            padding.Shape(length, max(size.targets for size in self.sizes if size.tokens <= length))
            for length, _ in chosen
        ]

    def note(self, event: str, row_id: str) -> None:
        """Count something that happened to a row."""
        self.events[event] += 1
        shown = self.first_ids.setdefault(event, [])
        if len(shown) < _SHOWN_IDS and row_id not in shown:
            shown.append(row_id)


def of(data: corpus.Corpus, encode: encoding.Encoder, *, training: bool) -> Survey:
    """Read all of `data`, which also brings out any error in its files.

    Args:
        training: Count a row for each target, and skip rows whose answer was cut off.
            Otherwise they stay, and count against the model.
    """
    found, numbers, unknown = Survey(training), itertools.count(), 0
    items = data.training_rows() if training else data.items()
    items = progress.track(items, f"Tokenising {data}", "rows")
    for chunk in parallel.chunked(items, _CHUNK_ROWS):
        examples: list[Example] = []
        for item in chunk:
            if isinstance(item, Skipped):
                found.note(f"skipped: {item.reason}", item.id)
            else:
                examples.append(item)
        for example, row, number in zip(examples, encode(examples), numbers, strict=False):
            if row.answer_lost:
                found.note(f"{'skipped' if training else 'used'}: answer cut off", example.id)
                if training:
                    found.unused.add(number)
                    continue
            ids = struct.pack(
                f"<{len(row.tokens) + len(row.targets) + 1}i", *row.tokens, -1, *row.targets
            )
            found.checksum = zlib.crc32(ids, found.checksum)
            flaws = {"input truncated": row.input_cut, "target truncated": row.target_cut}
            flaws |= {"input has unknown tokens": row.unknown > 0, example.flaw: bool(example.flaw)}
            for flaw in itertools.compress(flaws, flaws.values()):
                found.note(f"used: {flaw}", example.id)
            unknown += row.unknown
            lengths = len(row.tokens), len(row.targets)
            found.lengths[lengths[0]] += 1
            found.sizes[padding.Shape(*map(padding.rounded, lengths))] += 1
            found.tokens += sum(lengths)
    if data and not found.rows:
        raise InputError(
            f"{data} has no usable row: {dict(found.events) or 'there are none'}. Check "
            f"{data.sources[0].parameter}, its columns and MAX_INPUT_TOKENS."
        )
    if (share := unknown / max(sum(found.lengths.elements()), 1)) > MOST_UNKNOWN:
        print(
            f"WARNING: {share:.0%} of the input tokens of {data} are unknown to the tokenizer, so "
            "the model cannot read that text. Choose a MODEL that knows its script."
        )
    if training and found.rows > (most := corpus.SHUFFLE_ROWS * corpus.MAX_SWEEPS):
        print(f"Rows are shuffled {most:,} at a time. If {data} is sorted, shuffle it first.")
    return found


def table(**surveys: Survey) -> pd.DataFrame:
    """Return the counts of the named surveys, with some ids to look up."""
    lines = []
    for name, found in surveys.items():
        lines.append((name, "used", found.rows, ""))
        lines += [
            (name, event, count, ", ".join(found.first_ids[event]))
            for event, count in sorted(found.events.items(), reverse=True)
        ]
    return pd.DataFrame(lines, columns=["data", "rows", "count", "first ids"])
