"""Tokenise a corpus before training, and count what that finds: lengths, cuts and skips."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from common import batching, outputs
from common.errors import InputError
from common.files import rejections
from common.files.fingerprints import Fingerprint, Origin
from common.text import corpus, encoding, tasks
from common.text.tokens import padding

__all__ = ["generation_limit", "of", "table", "write_rejected"]

_MOST_UNKNOWN = 0.05  # Of the input tokens. In English Wikipedia, T5 has a twentieth of that.
_SKIPPED = "skipped: "
_HEADROOM, _SHORTEST_LIMIT = 1.5, 32  # A new row's output may be longer than any target.


@dataclass
class Survey:
    """What one pass found.

    Attributes:
        lengths: How many of the rows in use have each input length.
        sizes: How many round to each shape.
        tokens: Of their inputs and targets together.
        events: How many rows were skipped, truncated or flawed, by reason.
        first_ids: A few rows for each of those reasons.
        first_lines: The lines of those rows.
        unused: The numbers of the training rows that truncation has made useless, and why.
        checksum: Of the ids of every row in use, in order.
        files_checksum: Of the files that they were read from.
    """

    training: bool
    lengths: Counter[int] = field(default_factory=Counter)
    sizes: Counter[padding.Shape] = field(default_factory=Counter)
    tokens: int = 0
    events: Counter[str] = field(default_factory=Counter)
    first_ids: dict[str, list[str]] = field(default_factory=dict)
    first_lines: dict[str, list[int]] = field(default_factory=dict)
    unused: dict[int, str] = field(default_factory=dict)
    checksum: int = 0
    files_checksum: int = 0
    data: corpus.Corpus | None = field(default=None, compare=False, repr=False)

    @property
    def rows(self) -> int:
        """The number of rows in use."""
        return self.lengths.total()

    @property
    def input_tokens(self) -> int:
        """The tokens of the inputs alone."""
        return sum(length * rows for length, rows in self.lengths.items())

    @property
    def fingerprint(self) -> Fingerprint:
        """What identifies these rows as the model sees them."""
        skipped = sum(count for event, count in self.events.items() if event.startswith(_SKIPPED))
        origin = Origin(self.files_checksum, self.rows + skipped, self.rows)
        return Fingerprint(f"{self.rows:,} rows", self.checksum, origin)

    def skipped(self) -> Iterator[tuple[str, int, str, str]]:
        """Yield the file, line, id and reason of every row that is not used."""
        if not (self.data and any(event.startswith(_SKIPPED) for event in self.events)):
            return
        sources, numbers = self.data.sources, itertools.count()
        for item in self.data.training_rows() if self.training else self.data.items():
            if isinstance(item, tasks.Skipped):
                reason = item.reason
            else:
                reason = self.unused.get(next(numbers), "")
            if reason:
                yield sources[item.place[0]].name, item.place[1], item.id, reason

    def shapes(self, num_buckets: int | batching.Budget) -> padding.Shapes:
        """Return the pairs of input and target lengths to pad to. Each costs a compilation.

        Args:
            num_buckets: A number, or what `runs.plan_buckets` gives for training.
        """
        if self.training and self.rows:
            return padding.choose(self.sizes, self.tokens, num_buckets)
        return self.scoring_shapes(batching.Budget.of(num_buckets).count)

    def scoring_shapes(self, num_buckets: int) -> padding.Shapes:
        """Return the `shapes` in which to score these rows, even if they also train."""
        if not self.rows:
            return []
        # Scoring's work is in generating, to which the targets' lengths are nothing.
        inputs: Counter[padding.Shape] = Counter()
        for shape, rows in self.sizes.items():
            inputs[shape._replace(targets=0)] += rows
        count = batching.scoring_budget(num_buckets, self.rows * max(self.lengths))
        chosen = padding.choose(inputs, self.input_tokens, count)
        return [
            padding.Shape(length, max(size.targets for size in self.sizes if size.tokens <= length))
            for length, _ in chosen
        ]


def of(
    data: corpus.Corpus,
    encode: encoding.Encoder,
    *,
    training: bool,
    quiet: bool = False,
    allow_unknown: bool = False,
    max_rejected: float = rejections.MAX_REJECTED,
) -> Survey:
    """Tokenise all of `data`, which also brings out any error in its files.

    Args:
        training: Count a row for each target, and skip rows whose answer or target is cut.
            Otherwise they stay, and count against the model.
        quiet: Say nothing, as for rows that have been surveyed before.
        allow_unknown: Go on even if the tokenizer cannot read the text.
        max_rejected: The share of the rows that may be lost. Unlabelled ones are no losses.
    """
    tokens = data.tokenised(encode, training=training)
    noted = tokens.findings
    found = Survey(
        training,
        events=Counter(noted.events),
        first_ids=noted.first_ids,
        first_lines=noted.first_lines,
        unused=dict(noted.unused),
        checksum=noted.checksum,
        files_checksum=data.files_checksum,
        data=data,
    )
    for lengths, rows in tokens.sizes().items():
        found.lengths[lengths[0]] += rows
        found.sizes[padding.Shape(*map(padding.rounded, lengths))] += rows
        found.tokens += sum(lengths) * rows
    if data and not found.rows and training and noted.cut_targets:
        raise InputError(
            f"No target of {data} fits MAX_TARGET_TOKENS, and half a target is never trained on. "
            f"The longest has {max(map(int, noted.cut_targets)):,} tokens. Raise MAX_TARGET_TOKENS."
        )
    if data and not found.rows:
        raise InputError(
            f"{data} has no usable row: {dict(found.events) or 'there are none'}. Check "
            f"{data.sources[0].parameter}, its columns and MAX_INPUT_TOKENS."
        )
    if quiet:
        return found
    _check_losses(data, found, noted.flawed, max_rejected)
    share = noted.unknown / max(found.input_tokens, 1)
    if share > _MOST_UNKNOWN and not allow_unknown:
        ids = ", ".join(found.first_ids["used: input has unknown tokens"])
        raise InputError(
            f"{share:.0%} of the input tokens of {data} are unknown to the tokenizer, as in the "
            f"rows {ids}, so the model cannot read that text. Choose a MODEL that knows its "
            "script. To go on regardless, give survey.of allow_unknown=True."
        )
    total = found.rows + len(found.unused)
    _say_cut(data, total, noted.cut_inputs, "input", "They lose their ends")
    outcome = "They are not trained on" if training else "They are scored whole"
    _say_cut(data, total, noted.cut_targets, "target", outcome)
    return found


def generation_limit(*surveys: Survey) -> int:
    """Return how many tokens to let the model write, given these targets. With none, 0."""
    longest = max((shape.targets for found in surveys for shape in found.sizes), default=0)
    limit = max(padding.rounded(int(_HEADROOM * longest)), _SHORTEST_LIMIT)
    return min(limit, encoding.MOST_TOKENS) if longest else 0


def _check_losses(
    data: corpus.Corpus, survey: Survey, flawed: Mapping[str, int], max_rejected: float
) -> None:
    losses = {
        event: count
        for event, count in survey.events.items()
        if event.startswith(_SKIPPED) and tasks.is_loss(event.removeprefix(_SKIPPED))
    }
    total = survey.rows + data.held_out + sum(losses.values())
    if data and data.sources[0].is_predicted:  # These rows stay, but their predictions mean little.
        losses = {f"used: {flaw}": count for flaw, count in flawed.items()}
        if sum(losses.values()) == total:
            raise InputError(
                f"No row of {data} holds plain text: {', '.join(flawed)}. Check TEST_DATA and "
                "its columns."
            )
    if losses:
        lines = ", ".join(map(str, survey.first_lines[max(losses, key=losses.__getitem__)]))
        rejections.check(
            f"{data} ({data.sources[0].parameter})",
            {event.partition(": ")[2]: count for event, count in losses.items()},
            total,
            max_rejected,
            f"The first are on the lines {lines}.",
        )


def _say_cut(
    data: corpus.Corpus, rows: int, cut: Mapping[str, int], part: str, outcome: str
) -> None:
    if count := sum(cut.values()):
        print(
            f"{count:,} of the {rows:,} {part}s of {data} are over MAX_{part.upper()}_TOKENS, the "
            f"longest at {max(map(int, cut)):,} tokens. {outcome}."
        )


def table(**surveys: Survey) -> pd.DataFrame:
    """Return the counts of the named surveys, with some rows to look up."""
    counts = []
    for name, survey in surveys.items():
        counts.append((name, "used", survey.rows, ""))
        for event, count in sorted(survey.events.items(), reverse=True):
            first = zip(survey.first_ids[event], survey.first_lines[event], strict=True)
            shown = ", ".join(f"{row_id} (line {line})" for row_id, line in first)
            counts.append((name, event, count, shown))
    return pd.DataFrame(counts, columns=["data", "rows", "count", "first ids"])


def write_rejected(folder: Path, *surveys: Survey) -> None:
    """List every skipped row in `rejected.csv`. With none, there is no such file."""
    if rows := [row for survey in surveys for row in survey.skipped()]:
        rejected = pd.DataFrame(rows, columns=["file", "line", "id", "reason"])
        outputs.write_csv(folder / rejections.NAME, rejected.map(outputs.as_inert))
        print(f"The {len(rows):,} skipped rows are listed in {folder / rejections.NAME}.")
    else:
        outputs.mark_outdated(folder, [rejections.NAME])
