"""Cross-entropy, a loss of the user's own, and the metric that logs each batch's loss."""

import inspect
from typing import Any

import keras
from keras import ops

from common.errors import InputError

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


def check_custom(loss: Any) -> None:
    """Refuse a function or Keras loss that would not mean for these models what it says."""
    if not callable(loss):
        raise InputError(f"loss={loss!r} is not one function of (targets, outputs), or Keras loss.")
    if getattr(loss, "reduction", None) == "sum":
        raise InputError("The losses of a batch are always averaged. Leave out reduction='sum'.")
    if _is_from_keras(loss):
        is_class = isinstance(loss, keras.losses.Loss)
        arguments = loss.get_config() if is_class else inspect.signature(loss).parameters
        if arguments.get("from_logits", True) is not True:
            raise InputError(
                "This loss expects probabilities, and the model gives logits. Use the class in "
                "keras.losses, with from_logits=True."
            )


def apply_custom(loss: Any, targets: Any, outputs: Any, sample_weight: Tensor) -> Tensor:
    """Return what a user's `loss` gives for each row or token, to be multiplied by its weight."""
    if _is_from_keras(loss):
        if isinstance(targets, dict):
            raise InputError(
                f"This model's targets are a dict of {', '.join(targets)}, which Keras's losses "
                "cannot read. Give loss= a function of (targets, outputs)."
            )
        name = getattr(loss, "__name__", type(loss).__name__).lower()
        if "int" in str(targets.dtype) and "sparse" not in name:
            targets = ops.reshape(ops.one_hot(targets, outputs.shape[-1]), ops.shape(outputs))
    values = (loss.call if isinstance(loss, keras.losses.Loss) else loss)(targets, outputs)
    shape, wanted = tuple(values.shape), tuple(sample_weight.shape)
    if shape not in (wanted, wanted[:1], (wanted[0], 1)):
        raise InputError(
            f"loss= gave the shape {shape}. It must give one loss for each row, {wanted[:1]}, or "
            f"each weight, {wanted}, and take no mean. The targets have the shape "
            f"{keras.tree.map_structure(lambda part: list(part.shape), targets)}."
        )
    values = ops.reshape(ops.cast(values, "float32"), (ops.shape(values)[0], -1)[: len(wanted)])
    return ops.where(sample_weight > 0, values, 0.0)  # Padding may have no finite loss.


def _is_from_keras(loss: Any) -> bool:
    return (getattr(loss, "__module__", None) or "").startswith("keras.")
