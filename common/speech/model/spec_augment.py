"""Hide random spans of time and of features during training."""

from typing import Any

from keras import ops

from common.models import randomness

Tensor = Any


def apply(
    hidden: Tensor, num_frames: Tensor, embedding: Tensor, config: Any, key: Tensor
) -> Tensor:
    """Replace spans of frames with `embedding`, and zero spans of features.

    Args:
        hidden: `(batch, frames, width)`, of which each row's first `num_frames` are real.
        config: Supplies `mask_{time,feature}_{prob,length}`.
    """
    _, frames, width = ops.shape(hidden)
    if config.mask_time_prob > 0:
        hide = spans(
            randomness.fold_in(key, 0),
            num_frames,
            frames,
            config.mask_time_prob,
            config.mask_time_length,
        )
        hidden = ops.where(hide[:, :, None], ops.cast(embedding, hidden.dtype), hidden)
    if config.mask_feature_prob > 0:
        hide = spans(
            randomness.fold_in(key, 1),
            ops.ones_like(num_frames) * width,
            width,
            config.mask_feature_prob,
            config.mask_feature_length,
        )
        hidden = ops.where(hide[:, None, :], ops.zeros_like(hidden), hidden)
    return hidden


def spans(key: Tensor, lengths: Tensor, size: Tensor | int, share: float, span: int) -> Tensor:
    """Return booleans `(batch, size)` that cover about `share` of each row's `lengths`.

    Every place where a whole span fits may start one. There is no least number of spans,
    which would hide most of a short clip.
    """
    fits = ops.arange(size, dtype="int32")[None, :] + span <= lengths[:, None]
    starts = ops.logical_and(fits, randomness.uniform(key, ops.shape(fits)) < share / span)
    started = ops.cumsum(ops.cast(starts, "int32"), axis=1)
    ended = ops.pad(started, [(0, 0), (span, 0)])[:, :-span]
    return started > ended
