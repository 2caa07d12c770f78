"""The competition's negative log-likelihood, as a training loss."""

from typing import Any

from keras import ops

__all__ = ["nll"]

Tensor = Any


def nll(paths: Tensor, logits: Tensor, positions: Tensor, availabilities: Tensor) -> Tensor:
    """Return each row's loss under a mixture of unit Gaussians, one along each path.

    It stays in logarithms. As a probability, an error of two metres at every step is
    already too small for float32.

    Args:
        paths: `(batch, modes, steps, 2)`.
        logits: `(batch, modes)`, whose softmax is the confidences.
        positions: The truth, `(batch, steps, 2)`.
        availabilities: `(batch, steps)`, 0 where the truth is unknown.
    """
    errors = ops.cast(paths, "float32") - positions[:, None]
    errors = ops.where(availabilities[:, None, :, None] > 0, errors, 0.0)
    log_confidences = ops.log_softmax(ops.cast(logits, "float32"))
    return -ops.logsumexp(log_confidences - 0.5 * ops.sum(ops.square(errors), (2, 3)), axis=1)
