"""Decide what each pass trains on: which clips of which record sets, and which are joined.

A pass has as many rows as there are clips, whatever is mixed or joined. It follows from the seed
and its own number alone, so a resumed run makes the same one.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from common import batching, parameters
from common.errors import InputError
from common.files import fingerprints
from common.speech import audio, reader
from common.speech.vocabulary import Vocabulary

__all__ = ["Mix"]

MAX_JOINED = 4
GAP = audio.SAMPLE_RATE // 10  # The silence between two clips has frames enough for a space.
_LABEL_MULTIPLE = 8
Quotas = list[tuple[np.ndarray, int]]


class Mix:
    """The rows of training. Each is one screened clip, or several end to end.

    Args:
        clips: If they have a `record_set` and a `weight`, each set fills its share of a pass.
        join: The chance that a row takes up to three more clips, as far as they fit.
        max_seconds: The longest that a joined row may be.

    Attributes:
        typical: The `num_samples` of one pass's rows, to choose the buckets by.
    """

    def __init__(
        self,
        clips: pd.DataFrame,
        tokens: Vocabulary | None = None,
        join: float = 0.0,
        max_seconds: float = math.inf,
    ) -> None:
        parameters.chance(JOIN_CLIPS=join)
        self._clips, self._join, self._longest = clips, join, max_seconds * audio.SAMPLE_RATE
        self._tokens = tokens
        self.width = MAX_JOINED if join else 1
        self._labels, self._shortest = clips["labels"].tolist(), clips["min_samples"].to_numpy()
        has_space = (
            tokens and " " in tokens.pieces and not (tokens.phonemes or tokens.ends_with_delimiter)
        )
        self._space = np.array([tokens.pieces.index(" ")] if tokens and has_space else [], np.int32)
        # Each clip's samples and labels, and what joining adds to them.
        self._sizes = np.array([clips["num_samples"], list(map(len, self._labels))], np.int64).T
        self._between = np.array([GAP, len(self._space)])
        self._sets = quotas(clips)

        self._trial = self._draw(0, 0, np.array([self._longest, math.inf]))[1]
        lengths = self._trial[:, 0]
        if (longest := self._sizes[:, 0].max(initial=0)) > lengths.max(initial=0):
            lengths = np.append(lengths, longest)  # A later pass will draw it.
        self.typical = pd.DataFrame({"num_samples": lengths})
        if join and len(clips):
            before, after = (s[:, 0].mean() / audio.SAMPLE_RATE for s in (self._sizes, self._trial))
            print(f"A clip lasts {before:.1f} s on average, and with joining a row {after:.1f} s.")

    def fingerprint(self) -> fingerprints.Fingerprint:
        """Return what identifies the clips, their labels, their shares and their joining."""
        own = fingerprint(self._clips, self._sets, self._join, self._longest)
        ids = (np.asarray(labels, np.int32).tobytes() for labels in self._labels)
        details = {"the checksum of the label ids": fingerprints.of_values("", ids).checksum}
        if not self._tokens:
            return own._replace(details=details)
        details |= self._tokens.conventions
        return own._replace(details=details, is_inherited=self._tokens.is_inherited)

    def label_lengths(self, buckets: Sequence[int]) -> dict[int, int]:
        """Return one label length for each bucket, so that labels add no shapes of their own."""
        samples, labels = np.concatenate([self._sizes, self._trial]).T
        longest = {length: int(labels[samples <= length].max(initial=1)) for length in buckets}
        return {length: size + -size % _LABEL_MULTIPLE for length, size in longest.items()}

    def plan(
        self, shapes: Mapping[int, int], batch_size: int, seed: int, start: int = 0
    ) -> Iterator[batching.Batch]:
        """Yield batches for ever. A row is `width` numbers of clips, of which -1 means none.

        Args:
            shapes: From `label_lengths`.
        """
        if not (steps := -(-len(self._clips) // batch_size)):
            return
        buckets, label_lengths = np.array(list(shapes.items())).T
        limits = np.array([min(buckets[-1], self._longest), label_lengths[-1]])
        for epoch in itertools.count(start // steps):
            rows, sizes = self._draw(seed, epoch, limits)
            # A joined row with many labels for its length moves up to a bucket that holds them.
            lengths = np.maximum(sizes[:, 0], buckets[label_lengths.searchsorted(sizes[:, 1])])
            first = max(start, epoch * steps)
            batches = batching.shuffled_passes(lengths, list(shapes), batch_size, seed, first)
            for batch in itertools.islice(batches, (epoch + 1) * steps - first):
                yield batch._replace(rows=rows[batch.rows].ravel())

    def joined(
        self, numbers: np.ndarray, waveforms: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the samples and labels of a row's clips, and the fewest samples that they need."""
        samples, labels = end_to_end(waveforms), self._labels[numbers[0]]
        for number in numbers[1:]:
            labels = np.concatenate([labels, self._space, self._labels[number]])
        return samples, labels, int(self._shortest[numbers].sum()) + GAP * (len(numbers) - 1)

    def _draw(self, seed: int, epoch: int, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a pass's rows, and the samples and labels that each has."""
        first = draw(self._sets, len(self._clips), seed, epoch)
        rows, sizes = np.full((len(first), self.width), -1), self._sizes[first]
        rows[:, 0] = first
        generator = np.random.default_rng([seed, epoch, 0, 0, 1])
        wanted = generator.integers(2, MAX_JOINED + 1, len(first))
        wanted[generator.random(len(first)) >= self._join] = 1
        for place in range(1, self.width):
            others = generator.permutation(first)
            longer = sizes + self._between + self._sizes[others]
            taken = (wanted > place) & (longer <= limits).all(axis=1)
            rows[taken, place], sizes[taken] = others[taken], longer[taken]
        return rows, sizes


def end_to_end(waveforms: Sequence[np.ndarray], gap: int = GAP) -> np.ndarray:
    """Join clips, with `gap` zeros between each two, and all as loud as the first."""
    if len(waveforms) == 1:
        return waveforms[0]
    parts, level = [waveforms[0]], waveforms[0].std()
    for other in waveforms[1:]:
        # One recording has one loudness, where two of a corpus may differ tenfold.
        parts += [np.zeros(gap, np.float32), other * (level / max(other.std(), np.float32(1e-6)))]
    return np.concatenate(parts)


def fingerprint(
    clips: pd.DataFrame, sets: Quotas, join: float, longest: float
) -> fingerprints.Fingerprint:
    """Return what identifies the clips, their shares, and their joining up to `longest` samples."""
    own, counts = reader.fingerprint(clips), [count for _, count in sets]
    if not (counts or join):
        return own
    shown = f" drawn as {counts} by TRAIN_WEIGHTS" if counts else ""
    shown += f" with JOIN_CLIPS={join}" if join else ""
    values = [own.checksum, shown, join and longest]
    return fingerprints.of_values(own.description + shown, values)._replace(origin=own.origin)


def draw(sets: Quotas, total: int, seed: int, epoch: int) -> np.ndarray:
    """Return the numbers of a pass's clips. Without `sets`, that is each of `total` once."""
    drawn = []
    for number, (own, count) in enumerate(sets, 1):
        # A set goes round in one order, so no clip comes twice before all have come once.
        order = np.random.default_rng([seed, 0, 0, number]).permutation(own)
        drawn.append(order[(epoch * count + np.arange(count)) % len(own)])
    return np.concatenate(drawn) if drawn else np.arange(total)


def quotas(clips: pd.DataFrame) -> Quotas:
    """Return each weighted record set's clips, and how many of a pass it gives. None gets 0."""
    if "record_set" not in clips:
        return []
    names = clips["record_set"].cat.categories
    sets = [np.flatnonzero(clips["record_set"] == name) for name in names]
    if empty := [name for name, own in zip(names, sets, strict=True) if not len(own)]:
        raise InputError(
            f"None of the clips of {empty[0]} is usable. Give it 0 in TRAIN_WEIGHTS, or check "
            "MAX_SECONDS, EXCLUDE and its transcripts."
        )
    weights = clips["weight"].to_numpy(float)[[own[0] for own in sets]]
    exact = len(clips) * weights / weights.sum()
    counts = np.maximum(exact.round().astype(int), 1)
    while excess := int(np.sign(counts.sum() - len(clips))):
        counts[np.where(counts > excess, excess * (counts - exact), -np.inf).argmax()] -= excess
    for name, own, count in zip(names, sets, counts.tolist(), strict=True):
        print(
            f"{name}: {count / len(clips):.1%} of the rows, so a pass takes each of its "
            f"{len(own):,} clips {count / len(own):.2f} times."
        )
    return list(zip(sets, counts.tolist(), strict=True))
