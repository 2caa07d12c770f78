"""Tokenise a stream of examples a pool at a time, into batches of a few static shapes."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from common import batching, progress
from common.data import parallel
from common.errors import InputError
from common.runtime import processes
from common.text import corpus
from common.text.encoding import Encoder
from common.text.pipeline import padding
from common.text.pipeline.padding import Encoded
from common.text.tasks import Example

__all__ = ["blanks", "dummy_batches", "for_training", "teacher_forced"]

# Rows are sorted into buckets within a pool, so only a pool's last batch can be short.
POOL_BATCHES = 32
Arrays = dict[str, np.ndarray]
_TYPES = {"tokens": tf.int32, "num_tokens": tf.int32, "targets": tf.int32, "weights": tf.float32}


def for_training(
    data: corpus.Corpus,
    encode: Encoder,
    shapes: padding.Shapes,
    batch_size: int,
    *,
    rows: int,
    seed: int,
    start: int = 0,
    unused: Collection[int] = (),
) -> tf.data.Dataset:
    """Return endless `(inputs, targets, weights)` batches from step `start`, each row once a pass.

    `targets` and `weights` are `(batch, target length)`. The weights of a batch add up to
    1, and are 0 for padding and for the rows that only fill it. Of several processes, each
    gets its own rows.

    Args:
        rows: From the survey of `data`, as is `unused`. With both, every pool has a known
            number of batches, and those before `start` are never tokenised.
    """
    if not rows:
        raise InputError("There is nothing to train on. Set TRAIN_DATA, or STEPS=0.")
    pool_rows, widest = POOL_BATCHES * batch_size, shapes[-1]

    own = processes.own_rows(batch_size)
    first_epoch, steps_done = divmod(start, -(-rows // batch_size))
    first_pool, batches_done = divmod(steps_done, POOL_BATCHES)

    def pools() -> Iterator[str]:
        for epoch in itertools.count(first_epoch):
            skip = first_pool * pool_rows if epoch == first_epoch else 0
            stream = corpus.shuffled(data, rows, seed, epoch, skip=skip, unused=unused)
            for pool in parallel.chunked(stream, pool_rows):
                yield json.dumps(pool, ensure_ascii=False)

    def tokenise(number: np.ndarray, pool: bytes) -> list[np.ndarray]:
        encoded = encode([Example(*fields) for fields in json.loads(pool)])
        encoded = [row for row in encoded if not row.answer_lost]
        plan = padding.plan(encoded, shapes, batch_size)
        plan = [
            plan[at] for at in np.random.default_rng([seed, int(number)]).permutation(len(plan))
        ]
        # One tensor must hold the whole pool, so its batches are cut to length afterwards.
        made = [_assemble(encoded, places, batch_size, widest) for _, places in plan]
        sizes = [shape for shape, _ in plan]
        stacked = [
            np.array([arrays[name][own] for arrays in made], kind.as_numpy_dtype)
            for name, kind in _TYPES.items()
        ]
        return [np.array(sizes, np.int32), *stacked]

    def tokenise_tensors(number: Any, pool: Any) -> tuple[Any, ...]:
        return tuple(tf.numpy_function(tokenise, [number, pool], [tf.int32, *_TYPES.values()]))

    def cut(sizes: Any, tokens: Any, num_tokens: Any, targets: Any, weights: Any) -> Any:
        def shorten(part: Any, length: Any) -> Any:
            return tf.ensure_shape(part[:, :length], (own.stop - own.start, None))

        num_tokens = tf.ensure_shape(num_tokens, (own.stop - own.start,))
        inputs = {"tokens": shorten(tokens, sizes[0]), "num_tokens": num_tokens}
        return inputs, shorten(targets, sizes[1]), shorten(weights, sizes[1])

    plain = tf.autograph.experimental.do_not_convert
    return (
        tf.data.Dataset.from_generator(pools, output_signature=tf.TensorSpec((), tf.string))
        # One block ahead, so that the devices have work while the next sweep is read.
        .prefetch(min(rows, corpus.SHUFFLE_ROWS) // pool_rows + 1)
        .enumerate(first_epoch * -(-rows // pool_rows) + first_pool)
        .map(plain(tokenise_tensors), num_parallel_calls=2, deterministic=True)
        .unbatch()
        .skip(batches_done)
        .map(plain(cut))
        .prefetch(2)
    )


def dummy_batches(
    shapes: padding.Shapes, batch_size: int, *, teacher_forced: bool = False
) -> list[Any]:
    """Return an empty training batch of each shape."""
    names = ["tokens", "num_tokens", *(["targets"] if teacher_forced else [])]
    return [
        ({name: arrays[name] for name in names}, arrays["targets"], arrays["weights"])
        for arrays in dummy_arrays(shapes, batch_size)
    ]


blanks = dummy_batches  # The released name.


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
    step: Callable[[Arrays], Sequence[Any]],
) -> Iterator[tuple[Example, Any]]:
    """Yield every example once, in its own order, with its row of the result of `step`.

    Args:
        step: Takes `tokens`, `num_tokens`, `targets`, `weights`, and `positions`: each
            row's place among the examples.
    """
    pool_rows, done = POOL_BATCHES * batch_size, 0
    with progress.showing(progress.Activity("Predicting", unit="rows", count=lambda: done)):
        for number, pool in enumerate(parallel.chunked(examples, pool_rows)):
            encoded = encode(pool)
            results: dict[int, Any] = {}
            for shape, rows in padding.plan(encoded, shapes, batch_size):
                arrays = _assemble(encoded, rows, batch_size, shape)
                arrays["positions"] = batching.fill(rows + number * pool_rows, batch_size, int)
                results.update(zip(rows, step(arrays), strict=False))
                done += len(rows)
            yield from ((example, results[row]) for row, example in enumerate(pool))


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
        "weights": (real / max(real.sum(), 1)).astype(np.float32),
    }
