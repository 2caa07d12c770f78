"""Tokenise a corpus once before training, keeping only counts: lengths, cuts and skips."""

from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from common import batching, parallel
from common.errors import InputError
from common.text import corpus, encoding
from common.text.tasks import Example, Skipped

_CHUNK_ROWS = 1024
_LENGTH_MULTIPLE = 8
_SHOWN_IDS = 3

Shapes = dict[int, int]  # Each bucket's input length, and its target length.


@dataclass
class Survey:
    """What one pass found. Its size does not depend on the number of rows.

    Attributes:
        lengths: How many of the rows in use have each input length.
        longest_target: The longest target at each input length.
        events: How many rows were skipped or truncated, by reason.
        first_ids: A few rows for each of those reasons.
    """

    lengths: Counter[int] = field(default_factory=Counter)
    longest_target: Counter[int] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    first_ids: dict[str, list[str]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The number of rows in use."""
        return self.lengths.total()

    def shapes(self, num_buckets: int) -> Shapes:
        """Return the padded lengths that waste the least. Each costs one compilation."""
        if not self.rows:
            return {}
        lengths, repeats = zip(*self.lengths.items(), strict=True)
        shapes = {}
        for bucket in batching.choose_buckets(lengths, num_buckets, _LENGTH_MULTIPLE, repeats):
            target = max(size for length, size in self.longest_target.items() if length <= bucket)
            shapes[bucket] = 1 if target <= 1 else target + -target % _LENGTH_MULTIPLE
        return shapes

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
    found = Survey()
    items = parallel.progress(data.items(), None, "rows", after_seconds=20)
    for chunk in parallel.chunked(items, _CHUNK_ROWS):
        examples: list[Example] = []
        for item in chunk:
            if isinstance(item, Skipped):
                found.note(f"skipped: {item.reason}", item.id)
            elif training and len(item.targets) > 1:
                examples += [item._replace(targets=(target,)) for target in item.targets]
            else:
                examples.append(item)
        for example, row in zip(examples, encode(examples), strict=True):
            if row.answer_lost:
                found.note(f"{'skipped' if training else 'used'}: answer cut off", example.id)
                if training:
                    continue
            for part, cut in (("input", row.input_cut), ("target", row.target_cut)):
                if cut:
                    found.note(f"used: {part} truncated", example.id)
            length = len(row.tokens)
            found.lengths[length] += 1
            found.longest_target[length] = max(found.longest_target[length], len(row.targets))
    if data and not found.rows:
        raise InputError(
            f"{data} has no usable row: {dict(found.events) or 'there are none'}. Check "
            f"{data.sources[0].parameter}, its columns and MAX_INPUT_TOKENS."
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
