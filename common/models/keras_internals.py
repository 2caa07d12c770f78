"""Every use of Keras's private or undocumented members, and the one patch to TensorFlow.

A new Keras can break this file without notice, so pyproject.toml bounds its version, and
`make test` tries the file on both the oldest and the newest that it allows.
"""

from collections.abc import Callable
from typing import Any

import keras

from common.models import backends

Tensor = Any


class BuiltModel(keras.Model):
    """A model whose layers are built already, so that `fit` needs no batch to build them."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Under a TensorFlow strategy, Keras would take batches here and never train on them."""
        if getattr(self, "optimizer", None) and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)


class ReduceThenClipAdamW(keras.optimizers.AdamW):
    """Adds up TensorFlow's replicas before clipping. Keras would clip each one's share alone."""

    def _clip_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        if backends.replicas() > 1:
            import tensorflow as tf

            gradients = tf.distribute.get_replica_context().all_reduce("SUM", list(gradients))
        return super()._clip_gradients(gradients)

    def _all_reduce_sum_gradients(self, pairs: Any) -> Any:
        return pairs  # Clipping has done it.


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Return a model and its layers, at any depth."""
    return model._flatten_layers()


def variable_key(optimizer: keras.Optimizer, variable: Any) -> Any:
    """Return what identifies a Keras variable, and also TensorFlow's copies of it."""
    return optimizer._var_key(variable)


def rate_or_schedule(optimizer: keras.Optimizer) -> Any:
    """Return the schedule or the variable behind `optimizer.learning_rate`."""
    return optimizer._learning_rate


def sync_state(model: keras.Model) -> None:
    """Give a model its variables back: on JAX, `fit` holds them between steps."""
    if keras.backend.backend() == "jax":
        model.jax_state_sync()


def jax_mesh() -> Any:
    """Return the JAX mesh of the present `keras.distribution`."""
    return keras.distribution.distribution().device_mesh.backend_mesh


def jax_gradients(model: keras.Model, state: Any, batch: Any) -> tuple[Tensor, Any, Any]:
    """Return a batch's loss, its gradients, and the new non-trainable variables."""
    import jax

    trainable, others, optimizer, metrics = state
    (loss, (_, _, others, _)), gradients = jax.value_and_grad(
        model.compute_loss_and_updates, has_aux=True
    )(trainable, others, metrics, *batch, training=True, optimizer_variables=optimizer)
    return loss, gradients, others


def jax_logs(model: keras.Model, metrics: Any, loss: Tensor, batch: Any) -> tuple[Any, Any]:
    """Return the logs of a step on JAX, and the new metric variables."""
    inputs, targets, sample_weight = batch
    return model._update_metrics_variables(metrics, loss, inputs, targets, None, sample_weight)


def running_loss(model: keras.Model) -> keras.metrics.Mean:
    """Return the metric that `fit` logs as `loss`."""
    return model._loss_tracker


def patch_replica_datasets(change: Callable[[Any], Any]) -> None:
    """Apply `change` to the dataset that TensorFlow makes for each replica: no option does."""
    from tensorflow.python.data.ops import multi_device_iterator_ops as iterators

    if create := getattr(iterators, "_create_device_dataset", None):
        iterators._create_device_dataset = lambda *arguments: change(create(*arguments))
