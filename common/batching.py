"""Group rows of different lengths into batches of a few static shapes.

A plan is a stream of `Batch`es, which name rows without loading them. It depends only on
the lengths, the batch size and the seed: never on the devices or on timing.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import joblib
import numpy as np
from numpy.typing import ArrayLike

from common import runtime
from common.errors import InputError
from common.runtime import tensorflow_devices

__all__ = ["choose_buckets", "padding_share"]

# Under a fifth, with room for the rows that move up a bucket and for filler.
TARGET_PADDING = 0.12
_LEAST_SAVING = 0.02  # Of the work. Not even the longest run compiles a shape to save less.
MAX_BUCKETS, _MAX_CANDIDATES = 8, 512
# An accelerator scores this many tokens or frames in less time than a shape takes to compile.
_FEW_POSITIONS = 5_000_000
_CPU_POSITIONS = 3000  # A CPU scores about as many in that time, whatever the model's depth.
_ALIGNMENT = 64  # Bytes. TensorFlow copies an array that does not start at a multiple of this.
THREADS = min(joblib.cpu_count(), 64)  # Each holds a batch.


class Batch(NamedTuple):
    """The rows to load, and the length to pad them to. There may be fewer than a full batch.

    Attributes:
        step: Its place in a training run, which seeds whatever is random in loading it.
    """

    length: int
    rows: np.ndarray
    step: int = 0


@dataclass(frozen=True)
class Budget:
    """How many buckets to have: `count`, or with 0, as many as repay their compiling.

    Attributes:
        compile_share: The time that compiling one shape takes, as a share of all the work's.
    """

    count: int
    compile_share: float = 0

    @classmethod
    def of(cls, count: "int | Budget") -> "Budget":
        """Take a bare number for the budget of a run without end."""
        return count if isinstance(count, Budget) else cls(count)

    def allows_another(self, real: float, padded: float, with_another: float) -> bool:
        """Return whether to add a shape that takes the `padded` total down to `with_another`."""
        repays = 1 - with_another / padded >= max(self.compile_share, _LEAST_SAVING)
        return bool(self.count) or (1 - real / padded >= TARGET_PADDING and repays)


def choose_buckets(lengths: ArrayLike, count: int | Budget, multiple: int = 1) -> list[int]:
    """Return at most `count` multiples of `multiple` that pad `lengths` the least.

    Args:
        count: 0 takes the fewest that keep the padding low. `runs.plan_buckets` gives a budget.

    Example:
        >>> choose_buckets([3, 4, 4, 15, 16], count=2)
        [4, 16]
    """
    rounded = np.maximum(-(-np.asarray(lengths, np.int64) // multiple), 1) * multiple
    sizes = np.unique(rounded)
    if len(sizes) > _MAX_CANDIDATES:
        sizes = sizes[np.linspace(0, len(sizes) - 1, _MAX_CANDIDATES).round().astype(int)]
    covered = np.bincount(np.searchsorted(sizes, rounded)).cumsum()

    # cost[j] is the least padded total for the rows up to sizes[j], with sizes[j] a bucket.
    cost = (covered * sizes).astype(float)
    added = (covered[None, :] - covered[:, None]) * sizes[None, :].astype(float)
    added[np.tril_indices(len(sizes))] = np.inf
    choices = []
    real, budget = np.asarray(lengths).sum(), Budget.of(count)
    for _ in range(min(budget.count or MAX_BUCKETS, len(sizes)) - 1):
        totals = cost[:, None] + added
        if not budget.allows_another(real, cost[-1], totals[:, -1].min()):
            break
        choices.append(totals.argmin(axis=0))
        cost = totals.min(axis=0)
    chosen = [len(sizes) - 1]
    for previous in reversed(choices):
        chosen.append(previous[chosen[-1]])
    return [int(sizes[index]) for index in reversed(chosen)]


def scoring_budget(count: int, positions: int) -> Budget:
    """Return the buckets to score with, where one shape would pad to `positions`.

    A device gets through the padding of a small set sooner than through a compilation.
    """
    if runtime.on_cpu():
        return Budget(count, _CPU_POSITIONS / max(positions, 1))
    return Budget(count or int(positions <= _FEW_POSITIONS))


def deal(fits: np.ndarray, batch_size: int) -> list[tuple[int, np.ndarray]]:
    """Put every row in exactly one batch, and return each batch's bucket and rows.

    At most one batch is short, and it has the cheapest rows. Other rows that do not fill a
    batch move up to the next bucket that holds them.

    Args:
        fits: Booleans `(rows, buckets)`, with the cheapest bucket first.
    """
    if not fits[:, -1].all():
        raise ValueError(f"Row {fits[:, -1].argmin()} is too long for the largest bucket.")
    short, left = np.split(np.argsort(fits.argmax(axis=1), kind="stable"), [len(fits) % batch_size])
    batches = [short] if len(short) else []
    for holds in fits.T:
        places = np.flatnonzero(holds[left])
        places = places[: len(places) - len(places) % batch_size]
        batches += list(left[places].reshape(-1, batch_size))
        left = np.delete(left, places)
    return [(int(fits[rows].all(axis=0).argmax()), rows) for rows in batches]


def one_pass(
    lengths: ArrayLike, buckets: Sequence[int], batch_size: int, order: np.ndarray | None = None
) -> list[Batch]:
    """Deal every row into a batch, taking them in `order`."""
    lengths = np.asarray(lengths)
    order = np.arange(len(lengths)) if order is None else order
    dealt = deal(lengths[order, None] <= buckets, batch_size) if len(lengths) else []
    return [Batch(buckets[bucket], order[rows]) for bucket, rows in dealt]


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
    return float(1 - np.asarray(lengths).sum() / padded)


def pad(rows: Sequence[ArrayLike], shape: tuple[int, int], dtype: Any, fill: int = 0) -> np.ndarray:
    """Stack `rows` into `shape`, filling the ends of rows and any rows left over."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    padded = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
    for target, row in zip(padded, map(np.asarray, rows), strict=False):
        target[: len(row)], target[len(row) :] = row, fill
    padded[len(rows) :] = fill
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


def arrays(batches: Any) -> Generator[Any, None, None]:
    """Yield the batches of a `tf.data.Dataset` as NumPy arrays."""
    with plain_errors():
        yield from tensorflow_devices.without_autotune(batches).as_numpy_iterator()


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
