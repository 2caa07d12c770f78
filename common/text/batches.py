"""Gather tokenised rows, a pool at a time, into batches of a few static shapes."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from common import batching, progress
from common.data import parallel
from common.errors import InputError
from common.models import programs
from common.runtime import processes
from common.text import corpus, encoding
from common.text.encoding import Encoder
from common.text.tasks import Example
from common.text.tokens import padding
from common.text.tokens.padding import Encoded

__all__ = ["dummy_batches", "for_training", "probe", "teacher_forced"]

# Rows are sorted into buckets within a pool, so only a pool's last batch can be short.
POOL_BATCHES = 32
# A checkpoint stores only its step, so stored runs rely on both shuffles, and on this limit.
_MAX_LIST_ROWS = 50_000
Arrays = dict[str, np.ndarray]


def for_training(
    data: corpus.Corpus,
    encode: Encoder,
    shapes: padding.Shapes,
    batch_size: int,
    *,
    rows: int,
    seed: int,
    start: int = 0,
) -> tf.data.Dataset:
    """Return endless `(inputs, targets, weights)` batches from step `start`, each row once a pass.

    `targets` and `weights` are `(batch, target length)`. The weights of a batch add up to
    1, and are 0 for padding and for the rows that only fill it. Of several processes, each
    gets its own rows. For regression and several labels, `targets` is float32 `(batch, outputs)`.

    Args:
        rows: From the survey of `data`. It must agree with the tokenised rows.
    """
    if not rows:
        raise InputError("There is nothing to train on. Set TRAIN_DATA, or STEPS=0.")
    cached = data.tokenised(encode, training=True)
    if rows != len(cached.rows):
        raise InputError(
            f"{data} has {len(cached.rows):,} rows to train on, and the survey is of others. Run "
            "from the cell that makes the survey."
        )
    pool_rows, widest = POOL_BATCHES * batch_size, shapes[-1]
    values = getattr(encoding.targets_of(encode), "values", 0)

    own = processes.own_rows(batch_size)
    first_epoch, steps_done = divmod(start, -(-rows // batch_size))
    first_pool, batches_done = divmod(steps_done, POOL_BATCHES)

    def pools() -> Iterator[np.ndarray]:
        for epoch in itertools.count(first_epoch):
            numbers = shuffled(rows, seed, epoch)
            for at in range(first_pool * pool_rows * (epoch == first_epoch), rows, pool_rows):
                yield numbers[at : at + pool_rows]

    def assemble(number: np.ndarray, pool: np.ndarray) -> list[np.ndarray]:
        members = cached.rows[pool]
        lengths = np.stack([members["tokens"], members["targets"]], 1)
        plan = padding.plan(lengths, shapes, batch_size)
        plan = [
            plan[at] for at in np.random.default_rng([seed, int(number)]).permutation(len(plan))
        ]
        table = np.zeros((len(plan), batch_size), members.dtype)  # Zeros only fill a batch.
        for batch, (_, places) in zip(table, plan, strict=True):
            batch[: len(places)] = members[places]
        totals, table = np.maximum(table["targets"].sum(axis=1), 1), table[:, own]
        real = np.arange(widest.targets) < table["targets"][..., None]
        # One tensor must hold the whole pool, so its batches are cut to length afterwards.
        return [
            np.array([shape for shape, _ in plan], np.int32),
            cached.padded(table, "tokens", widest.tokens),
            table["tokens"].copy(),
            cached.values(table, values)
            if values
            else cached.padded(table, "targets", widest.targets),
            real * (1 / totals).astype(np.float32)[:, None, None],
        ]

    def assemble_tensors(number: Any, pool: Any) -> tuple[Any, ...]:
        kinds = [*[tf.int32] * 3, tf.float32 if values else tf.int32, tf.float32]
        return tuple(tf.numpy_function(assemble, [number, pool], kinds))

    def cut(sizes: Any, tokens: Any, num_tokens: Any, targets: Any, weights: Any) -> Any:
        def shorten(part: Any, length: Any) -> Any:
            return tf.ensure_shape(part[:, :length], (own.stop - own.start, None))

        num_tokens = tf.ensure_shape(num_tokens, (own.stop - own.start,))
        inputs = {"tokens": shorten(tokens, sizes[0]), "num_tokens": num_tokens}
        return inputs, shorten(targets, values or sizes[1]), shorten(weights, sizes[1])

    plain = tf.autograph.experimental.do_not_convert
    return (
        tf.data.Dataset.from_generator(pools, output_signature=tf.TensorSpec((None,), tf.int64))
        .enumerate(first_epoch * -(-rows // pool_rows) + first_pool)
        .map(plain(assemble_tensors), num_parallel_calls=2, deterministic=True)
        .unbatch()
        .skip(batches_done)
        .map(plain(cut))
        .prefetch(2)
    )


def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    """Return the order in which one pass takes the rows."""
    if rows <= _MAX_LIST_ROWS:
        listed = list(range(rows))
        random.Random(f"order {seed} {epoch}").shuffle(listed)
        return np.array(listed[::-1])
    numbers = np.arange(rows, dtype=np.min_scalar_type(rows))
    np.random.default_rng([seed, epoch, rows]).shuffle(numbers)
    return numbers


def dummy_batches(
    shapes: padding.Shapes, batch_size: int, *, teacher_forced: bool = False, values: int = 0
) -> list[Any]:
    """Return an empty training batch of each shape.

    Args:
        values: The `values` of a classifier's targets.
    """
    numbers = np.zeros((batch_size, values), np.float32)
    return [
        (_inputs(own, teacher_forced), numbers if values else own["targets"], own["weights"])
        for own in dummy_arrays(shapes, batch_size)
    ]


def probe(
    data: corpus.Corpus,
    encode: Encoder,
    shapes: padding.Shapes,
    batch_size: int,
    *,
    teacher_forced: bool = False,
) -> Arrays:
    """Return the model's inputs for the first rows of `data`, repeated to fill a batch."""
    encoded = encode(data.head(batch_size))
    sizes = [(len(row.tokens), len(row.targets)) for row in encoded]
    shape, rows = padding.plan(sizes, shapes, batch_size)[0]
    arrays = _assemble(encoded, np.resize(rows, batch_size), batch_size, shape)
    return _inputs(arrays, teacher_forced)


def dummy_arrays(shapes: padding.Shapes, batch_size: int) -> list[Arrays]:
    """Return, for each shape, what `in_order` would give its step for no rows."""
    return [_assemble([], np.zeros(0, int), batch_size, shape) for shape in shapes]


def teacher_forced(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Add the targets to the inputs, for a decoder that is shown the right token after each."""

    def add(inputs: Any, targets: Any, weights: Any) -> Any:
        return {**inputs, "targets": targets}, targets, weights

    return dataset.map(tf.autograph.experimental.do_not_convert(add))


def in_order(
    examples: Iterable[Example],
    encode: Encoder,
    shapes: padding.Shapes,
    batch_size: int,
    start: Callable[[Arrays], programs.Pending],
) -> Iterator[tuple[Example, Any]]:
    """Yield every example once, in its own order, with its row of what `start` sets going.

    Args:
        start: Takes `tokens`, `num_tokens`, `targets`, `weights`, and `positions`: each
            row's place among the examples.
    """
    pool_rows, done = POOL_BATCHES * batch_size, 0
    cached = None
    if isinstance(examples, corpus.Corpus):
        cached = examples.tokenised(encode, training=False)

    def planned() -> Iterator[tuple[Arrays, np.ndarray, list[Example]]]:
        for number, pool in enumerate(parallel.chunked(examples, pool_rows)):
            encoded = cached.encoded(number * pool_rows, len(pool)) if cached else encode(pool)
            sizes = [(len(row.tokens), len(row.targets)) for row in encoded]
            for shape, rows in padding.plan(sizes, shapes, batch_size):
                arrays = _assemble(encoded, rows, batch_size, shape)
                arrays["positions"] = batching.fill(rows + number * pool_rows, batch_size, int)
                yield arrays, rows, pool

    results: dict[int, Any] = {}
    with progress.showing(progress.Activity("Predicting", unit="rows", count=lambda: done)):
        for (_, rows, pool), found in programs.in_flight(lambda each: start(each[0]), planned()):
            results.update(zip(rows, found, strict=False))
            done += len(rows)
            if len(results) == len(pool):
                yield from ((example, results.pop(row)) for row, example in enumerate(pool))


def _inputs(arrays: Arrays, teacher_forced: bool) -> Arrays:
    names = ["tokens", "num_tokens", *(["targets"] if teacher_forced else [])]
    return {name: arrays[name] for name in names}


def _assemble(
    encoded: Sequence[Encoded], rows: np.ndarray, batch_size: int, lengths: tuple[int, int]
) -> Arrays:
    """Pad with zeros, which are masked by length and so need not be the padding id."""
    tokens, targets = [encoded[row].tokens for row in rows], [encoded[row].targets for row in rows]
    real = np.arange(lengths[1]) < batching.fill(list(map(len, targets)), batch_size, int)[:, None]
    return {
        "tokens": batching.pad(tokens, (batch_size, lengths[0]), np.int32),
        "num_tokens": batching.fill(list(map(len, tokens)), batch_size, np.int32),
        "targets": batching.pad(targets, real.shape, np.int32),
        "weights": (real / max(int(real.sum()), 1)).astype(np.float32),
    }
