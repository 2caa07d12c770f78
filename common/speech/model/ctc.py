"""CTC: its loss, what it needs of a clip, and how its frames are read."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from keras import ops

from common.models import backends, layers

Tensor = Any


def loss(
    logits: Tensor, num_frames: Tensor, labels: Tensor, num_labels: Tensor, *, blank_id: int
) -> Tensor:
    """Return each row's negative log-likelihood, from its real frames and labels alone.

    A row with too few frames gets a large finite loss and a meaningless gradient, so
    check `frames_needed` beforehand.

    Args:
        logits: `(batch, frames, tokens)`.
        num_frames: int32 `(batch,)`, how many of each row's frames are real.
        labels: int32 `(batch, length)`.
        num_labels: int32 `(batch,)`, how many of each row's labels are real.

    Example:
        Two frames, each undecided between the blank and `a`. Of the four paths, `aa`, `a_` and
        `_a` spell the label, so the loss is -log(3 / 4).

        >>> import numpy as np
        >>> frames, labels, count = np.int32([2]), np.int32([[1]]), np.int32([1])
        >>> round(float(loss(np.zeros((1, 2, 2)), frames, labels, count, blank_id=0)[0]), 4)
        0.2877
    """
    real = layers.length_mask(num_frames, ops.shape(logits)[1])
    # The loss multiplies padded frames by zero, which a NaN would survive.
    logits = ops.where(real[..., None], ops.cast(logits, "float32"), 0.0)
    with backends.highest_precision():
        # One frame at least, because TensorFlow has no gradient for a filler row of none.
        return ops.ctc_loss(
            labels, logits, num_labels, ops.maximum(num_frames, 1), mask_index=blank_id
        )


def frames_needed(label_ids: Sequence[int]) -> int:
    """Return the length of the shortest alignment: a blank must part equal neighbours.

    Example:
        >>> frames_needed([5, 5]), frames_needed([5, 6])
        (3, 2)
    """
    runs = sum(1 for _ in groupby(label_ids))
    return 2 * len(label_ids) - runs


def collapse(frame_ids: Iterable[int], blank_id: int) -> list[int]:
    """Read an alignment: merge runs, then drop blanks.

    Example:
        >>> collapse([1, 1, 0, 1], blank_id=0)
        [1, 1]
    """
    return [int(token) for token, _ in groupby(frame_ids) if token != blank_id]
