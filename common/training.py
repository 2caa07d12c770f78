"""Additions to Keras's optimizers, losses and metrics for fine-tuning."""

from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from common import compiled

__all__ = ["AdamW", "InverseSquareRoot", "warmup_cosine"]

Tensor = Any


class BatchLoss(keras.metrics.Metric):
    """The loss of the latest batch alone: Keras's own `loss` is a mean since `fit` began."""

    def __init__(self) -> None:
        super().__init__(name="batch_loss", dtype="float32")
        self.latest = self.add_variable((), "zeros", name="latest")

    def record(self, loss: Tensor) -> Tensor:
        """Remember `loss`, and return it."""
        self.update_state(loss)
        return loss

    def record_cross_entropy(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Remember and return the sum of the labels' losses, whose `weights` add up to 1."""
        return self.record(ops.sum(cross_entropy(logits, labels) * weights))

    def update_state(self, loss: Tensor) -> None:
        """Replace the remembered loss."""
        self.latest.assign(loss)

    def result(self) -> Tensor:
        """Return the remembered loss."""
        return ops.convert_to_tensor(self.latest)


class AdamW(keras.optimizers.AdamW):
    """Keras's AdamW, with a higher rate for chosen variables.

    Biases and norm scales are not decayed.

    Args:
        fast_variables: Usually a new head, which has further to go than the rest.
        fast_factor: What their learning rate is multiplied by.
    """

    def __init__(
        self,
        learning_rate: Any,
        *,
        fast_variables: Iterable[keras.Variable] = (),
        fast_factor: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self._fast_keys = {self._var_key(variable) for variable in fast_variables}
        self._fast_factor = fast_factor
        self.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "magnitude"])

    def _clip_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        """Add up TensorFlow's replicas first. Keras would clip each one's share alone."""
        if compiled.replicas() > 1:
            import tensorflow as tf

            gradients = tf.distribute.get_replica_context().all_reduce("SUM", list(gradients))
        return super()._clip_gradients(gradients)

    def _all_reduce_sum_gradients(self, pairs: Any) -> Any:
        return pairs  # Clipping has done it.

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        """Update one variable."""
        if self._var_key(variable) in self._fast_keys:
            learning_rate = learning_rate * self._fast_factor
        super().update_step(gradient, variable, learning_rate)


def warmup_cosine(peak: float, steps: int, warmup_steps: int) -> Any:
    """Return a schedule that climbs to `peak`, then falls to zero along a cosine.

    The climb starts above zero, so that the first step is not wasted.
    """
    warmup_steps = min(warmup_steps, max(steps - 1, 0))
    return keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=peak / (warmup_steps + 1),
        decay_steps=max(steps - warmup_steps, 1),
        warmup_target=peak if warmup_steps else None,
        warmup_steps=warmup_steps,
    )


class InverseSquareRoot(keras.optimizers.schedules.LearningRateSchedule):
    """Climbs to `peak` in a line, then falls as one over the square root of the step.

    It does not depend on the length of the run, so a run can be made longer later.

    Example:
        >>> [round(float(InverseSquareRoot(1.0, 4)(step)), 2) for step in (0, 3, 15)]
        [0.25, 1.0, 0.5]
    """

    def __init__(self, peak: float, warmup_steps: int) -> None:
        self.peak, self.warmup_steps = peak, max(warmup_steps, 1)

    def __call__(self, step: Tensor) -> Tensor:
        """Return the rate after `step` steps."""
        progress = (ops.cast(step, "float32") + 1) / self.warmup_steps
        return self.peak * ops.minimum(progress, ops.rsqrt(progress))

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for Keras's serialisation."""
        return {"peak": self.peak, "warmup_steps": self.warmup_steps}


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the loss of each int32 label, given float32 `logits` with one more axis."""
    chosen = labels[..., None] == ops.arange(logits.shape[-1], dtype="int32")
    return ops.logsumexp(logits, axis=-1) - ops.sum(ops.where(chosen, logits, 0.0), axis=-1)
