"""Cross-entropy, and the metric that logs each batch's loss."""

from typing import Any

import keras
from keras import ops

Tensor = Any


class BatchLoss(keras.metrics.Metric):
    """The loss of the latest batch alone: Keras's own `loss` is a mean since `fit` began."""

    def __init__(self) -> None:
        super().__init__(name="batch_loss", dtype="float32")
        self.latest = self.add_variable((), "zeros", name="latest")

    def update_state(self, loss: Tensor) -> None:
        """Replace the remembered loss."""
        self.latest.assign(loss)

    def result(self) -> Tensor:
        """Return the remembered loss."""
        return ops.convert_to_tensor(self.latest)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the loss of each int32 label, given float32 `logits` with one more axis."""
    chosen = labels[..., None] == ops.arange(logits.shape[-1], dtype="int32")
    return ops.logsumexp(logits, axis=-1) - ops.sum(ops.where(chosen, logits, 0.0), axis=-1)
