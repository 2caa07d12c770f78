"""Group rows of different lengths into batches of a few static shapes.

A plan is a stream of `Batch`es, which name rows without loading them. It depends only on
the lengths, the batch size and the seed: never on the devices or on timing.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import joblib
import numpy as np
from numpy.typing import ArrayLike

from common.errors import InputError

__all__ = ["choose_buckets", "padding_share"]

# Under a fifth, with room for the rows that move up a bucket and for filler.
TARGET_PADDING = 0.17
# An hour of training repays a compilation of over a minute if it saves this share of the work.
_LEAST_SAVING = 0.02
_MAX_BUCKETS, _MAX_CANDIDATES = 8, 512
THREADS = min(joblib.cpu_count(), 64)  # Each holds a batch.


class Batch(NamedTuple):
    """The rows to load, and the length to pad them to. There may be fewer than a full batch.

    Attributes:
        step: Its place in a training run, which seeds whatever is random in loading it.
    """

    length: int
    rows: np.ndarray
    step: int = 0


def choose_buckets(
    lengths: ArrayLike, count: int, multiple: int = 1, repeats: ArrayLike | None = None
) -> list[int]:
    """Return at most `count` multiples of `multiple` that pad `lengths` the least.

    Args:
        count: 0 adds buckets until the padding is under `TARGET_PADDING`, while each saves
            enough work to repay its compilation.
        repeats: How many rows have each length. By default, one.

    Example:
        >>> choose_buckets([3, 4, 4, 15, 16], count=2)
        [4, 16]
    """
    rounded = np.maximum(-(-np.asarray(lengths, np.int64) // multiple), 1) * multiple
    sizes = np.unique(rounded)
    if len(sizes) > _MAX_CANDIDATES:
        sizes = sizes[np.linspace(0, len(sizes) - 1, _MAX_CANDIDATES).round().astype(int)]
    rows = np.ones(len(rounded)) if repeats is None else np.asarray(repeats, float)
    covered = np.bincount(np.searchsorted(sizes, rounded), rows).cumsum()

    # cost[j] is the least padded total for the rows up to sizes[j], with sizes[j] a bucket.
    cost = (covered * sizes).astype(float)
    added = (covered[None, :] - covered[:, None]) * sizes[None, :].astype(float)
    added[np.tril_indices(len(sizes))] = np.inf
    choices = []
    real = np.asarray(lengths) @ rows
    for _ in range(min(count or _MAX_BUCKETS, len(sizes)) - 1):
        totals = cost[:, None] + added
        padding, saving = 1 - real / cost[-1], 1 - totals[:, -1].min() / cost[-1]
        if not count and (padding < TARGET_PADDING or saving < _LEAST_SAVING):
            break
        choices.append(totals.argmin(axis=0))
        cost = totals.min(axis=0)
    chosen = [len(sizes) - 1]
    for previous in reversed(choices):
        chosen.append(previous[chosen[-1]])
    return [int(sizes[index]) for index in reversed(chosen)]


def one_pass(
    lengths: ArrayLike, buckets: Sequence[int], batch_size: int, order: np.ndarray | None = None
) -> list[Batch]:
    """Put every row in exactly one batch, taking them in `order`.

    Rows that do not fill a batch move up to the next bucket, so only the last batch of
    all can be short.
    """
    lengths = np.asarray(lengths)
    if len(lengths) and lengths.max() > buckets[-1]:
        raise ValueError(f"A row of length {lengths.max()} fits none of the buckets {buckets}.")
    order = np.arange(len(lengths)) if order is None else order
    bucket_of = np.searchsorted(buckets, lengths[order])
    batches, waiting = [], order[:0]
    for index, length in enumerate(buckets):
        rows = np.concatenate([waiting, order[bucket_of == index]])
        usable = len(rows) if length == buckets[-1] else len(rows) - len(rows) % batch_size
        batches += [
            Batch(length, rows[at : at + batch_size]) for at in range(0, usable, batch_size)
        ]
        waiting = rows[usable:]
    return batches


def shuffled_passes(
    lengths: ArrayLike, buckets: Sequence[int], batch_size: int, seed: int, start: int = 0
) -> Iterator[Batch]:
    """Yield batches for ever, from step `start`. Each pass holds every row once, in a new order."""
    lengths = np.asarray(lengths)
    if not len(lengths):
        return
    steps = -(-len(lengths) // batch_size)
    for epoch in itertools.count(start // steps):
        generator = np.random.default_rng([seed, epoch])
        batches = one_pass(lengths, buckets, batch_size, generator.permutation(len(lengths)))
        for step, index in enumerate(generator.permutation(steps), epoch * steps):
            if step >= start:
                yield batches[index]._replace(step=step)


def padding_share(lengths: ArrayLike, buckets: Sequence[int], batch_size: int) -> float:
    """Return the share of one pass that is padding, filler rows included."""
    padded = sum(batch.length for batch in one_pass(lengths, buckets, batch_size)) * batch_size
    return float(1 - np.sum(lengths) / padded)


def pad(rows: Sequence[ArrayLike], shape: tuple[int, int], dtype: Any, fill: int = 0) -> np.ndarray:
    """Stack `rows` into `shape`, filling the ends of rows and any rows left over."""
    padded = np.full(shape, fill, dtype)
    for target, row in zip(padded, map(np.asarray, rows), strict=False):
        target[: len(row)] = row
    return padded


def fill(values: ArrayLike, batch_size: int, dtype: Any) -> np.ndarray:
    """Add rows of zeros to `values`, up to `batch_size`."""
    values = np.asarray(values, dtype)
    return np.pad(values, [(0, batch_size - len(values))] + [(0, 0)] * (values.ndim - 1))


def dataset(plan: Callable[[], Iterable[Batch]], load: Callable[[Batch], Any], spec: Any) -> Any:
    """Return a `tf.data.Dataset` that loads the planned batches in parallel and in order.

    Args:
        load: Returns a nest of NumPy arrays.
        spec: The same nest, of `tf.TensorSpec`s.
    """
    import tensorflow as tf

    flat_spec = tf.nest.flatten(spec)

    def load_flat(length: np.ndarray, rows: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
        return tf.nest.flatten(load(Batch(int(length), rows, int(step))))

    def load_tensors(*batch: Any) -> Any:
        tensors = tf.numpy_function(load_flat, batch, [part.dtype for part in flat_spec])
        shaped = map(tf.ensure_shape, tensors, (part.shape for part in flat_spec))
        return tf.nest.pack_sequence_as(spec, list(shaped))

    planned = tf.data.Dataset.from_generator(
        lambda: map(tuple, plan()),
        output_signature=tuple(tf.TensorSpec(shape, tf.int64) for shape in ((), (None,), ())),
    )
    return planned.map(
        tf.autograph.experimental.do_not_convert(load_tensors),
        num_parallel_calls=THREADS,
        deterministic=True,
    ).prefetch(2)


def arrays(batches: Any) -> Iterator[Any]:
    """Yield the batches of a `tf.data.Dataset` as NumPy arrays."""
    with plain_errors():
        yield from untuned(batches).as_numpy_iterator()


def untuned(batches: Any) -> Any:
    """Turn off `tf.data`'s tuning thread, which can take a minute to notice that it must stop."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.with_options(options)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Raise an error of ours as itself: TensorFlow buries it under a page of stack frames."""
    import tensorflow as tf

    try:
        yield
    except tf.errors.OpError as error:
        if ours := re.search(r"(?:InputError|DamagedShardError): (.+)", error.message):
            raise InputError(ours[1]) from None
        raise
