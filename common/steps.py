"""A training step that gives one result however its batch is divided: among devices, or in time.

Every loss is a sum with weights that add up to 1 over the global batch, and dropout depends
on a row's place in that batch. So the gradients of any parts only need adding up.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from common import compiled, parameters, randomness, runtime, training
from common.errors import InputError

Tensor = Any


class Model(keras.Model):
    """A Keras model with a `batch_loss`, whose step can trade time for memory.

    Attributes:
        padded: The names of its padded input and of that input's true lengths, if it has one.
    """

    padded: tuple[str, str] | None = None
    accumulation_steps, rematerialise = 1, False

    @property
    def can_accumulate(self) -> bool:
        """Whether no row affects another, as it does through batch norm."""
        norm = keras.layers.BatchNormalization
        return not any(isinstance(layer, norm) for layer in self._flatten_layers())

    def compile(
        self,
        *arguments: Any,
        accumulation_steps: int = 1,
        rematerialise: bool = False,
        **options: Any,
    ) -> None:
        """Set the optimizer, as Keras does. Neither new option changes the result.

        Args:
            accumulation_steps: Take each batch in this many passes. A step is still one
                update from a whole batch, so schedules and checkpoints count as before.
            rematerialise: Keep only each block's input, and work out the rest again when
                the gradient needs it.
        """
        parameters.at_least(1, ACCUMULATION_STEPS=accumulation_steps)
        if accumulation_steps > 1 and not self.can_accumulate:
            raise InputError(
                "Batch norm would see only a part of each batch, and learn something else. Set "
                "ACCUMULATION_STEPS=1, and REMATERIALISE=True to save memory."
            )
        if rematerialise and not self.can_accumulate and keras.backend.backend() != "jax":
            raise InputError(
                "On TensorFlow, running a block again would update batch norm's statistics "
                "twice. Set REMATERIALISE=False, or BACKEND='jax'."
            )
        self.accumulation_steps, self.rematerialise = accumulation_steps, rematerialise
        for layer in self._flatten_layers():
            if isinstance(layer, Block):
                layer.rematerialise = rematerialise
        if compiled.replicas() > 1:
            options["jit_compile"] = False  # XLA cannot span replicas: see `_tensorflow_step`.
        super().compile(*arguments, **options)
        optimizer = self.optimizer
        clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
        if compiled.replicas() > 1 and clips and not isinstance(optimizer, training.AdamW):
            raise InputError(
                f"{type(optimizer).__name__} would clip each replica's gradient before they are "
                "added. Use training.AdamW, or set CLIP_NORM=0."
            )

    def train_step(self, *arguments: Any) -> Any:
        """Make one update from one global batch."""
        if keras.backend.backend() == "tensorflow":
            return self._tensorflow_step(*arguments)
        if self.accumulation_steps == 1:
            return super().train_step(*arguments)
        return self._accumulating_jax_step(*arguments)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Stop Keras from taking batches to build with under a strategy: they would be lost."""
        if getattr(self, "optimizer", None) and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    def _accumulating_jax_step(self, state: Any, batch: Any) -> Any:
        import jax

        trainable, others, optimizer, metrics = state
        differentiate = jax.value_and_grad(self.compute_loss_and_updates, has_aux=True)

        def add(totals: Any, part: Any) -> Any:
            # Every pass starts from the same `others`, and so draws the same dropout key.
            (loss, (_, _, updated, _)), gradients = differentiate(
                trainable, others, metrics, *part, training=True, optimizer_variables=optimizer
            )
            return (jax.tree.map(ops.add, totals[0], (loss, gradients)), updated), None

        start = (ops.zeros(()), list(map(ops.zeros_like, trainable))), others
        ((loss, gradients), others), _ = jax.lax.scan(add, start, self._passes(batch, 0))
        trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
        pairs = list(zip(self.metrics_variables, metrics, strict=True))
        metrics = [loss if variable is self.batch_loss.latest else old for variable, old in pairs]
        logs, metrics = self._update_metrics_variables(metrics, loss, *batch[:2], None, batch[2])
        return logs, (trainable, others, optimizer, metrics)

    def _tensorflow_step(self, batch: Any) -> dict[str, Tensor]:
        import tensorflow as tf

        replica, differentiate = tf.distribute.get_replica_context(), self._tensorflow_gradients
        # Inside a replica XLA is allowed, unless batch norm has to reach the other replicas.
        if compiled.replicas() > 1 and self.can_accumulate and not runtime.on_cpu():
            differentiate = tf.function(differentiate, jit_compile=True, autograph=False)
        loss, gradients = differentiate(batch, tf.cast(replica.replica_id_in_sync_group, "int32"))
        self.optimizer.apply(gradients, self.trainable_weights)
        self._loss_tracker.update_state(total := replica.all_reduce("SUM", loss))
        self.batch_loss.record(loss)
        return {"batch_loss": total, "loss": self._loss_tracker.result()}

    def _tensorflow_gradients(self, batch: Any, replica: Tensor) -> tuple[Tensor, list[Tensor]]:
        import tensorflow as tf

        weights = [weight.value for weight in self.trainable_weights]

        def differentiate(inputs: Any, targets: Any, shares: Tensor) -> list[Tensor]:
            with tf.GradientTape() as tape:
                loss = self.compute_loss(inputs, targets, self(inputs, training=True), shares)
            return [loss, *tape.gradient(loss, weights, unconnected_gradients="zero")]

        if self.accumulation_steps == 1:
            loss, *gradients = differentiate(*_numbered(batch, replica))
            return loss, gradients

        passes, counter = self._passes(batch, replica), self.keys.generator.state
        start = tf.identity(counter.value)

        def add(number: Tensor, totals: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            counter.assign(start)  # So that every pass draws the same dropout key.
            found = differentiate(*tf.nest.map_structure(lambda part: part[number], passes))
            added = zip(totals, found, strict=True)
            return number + 1, [tf.ensure_shape(old + new, old.shape) for old, new in added]

        zeros = [tf.zeros(shape) for shape in [(), *(weight.shape for weight in weights)]]
        _, (loss, *gradients) = tf.while_loop(
            lambda number, _: number < self.accumulation_steps,
            add,
            (0, zeros),
            parallel_iterations=1,
        )
        return loss, gradients

    def _passes(self, batch: Any, replica: Tensor | int) -> Any:
        """Add a first axis of passes. Rows are dealt in turn, so none has to change device."""

        def deal(part: Tensor) -> Tensor:
            rows, *rest = ops.shape(part)
            shape = (rows // self.accumulation_steps, self.accumulation_steps, *rest)
            return ops.moveaxis(ops.reshape(part, shape), 1, 0)

        return keras.tree.map_structure(deal, _numbered(batch, replica))


class Block(keras.layers.Layer):
    """A layer that `Model.compile` can rematerialise. Use `run` in place of calling it.

    Even when it does not, on an accelerator a transformer block keeps only the results of its
    dense layers for the gradient. Attention's scores cost little to work out again, and would
    take most of the memory.
    """

    is_transformer, rematerialise = True, False

    def run(self, *inputs: Any, **options: Any) -> Tensor:
        """Call the layer. Only `inputs` get gradients."""
        is_jax = keras.backend.backend() == "jax"
        if not (self.rematerialise or (self.is_transformer and is_jax and not runtime.on_cpu())):
            return self(*inputs, **options)

        def call(*flat: Tensor) -> Tensor:
            return self(*keras.tree.pack_sequence_as(inputs, flat), **options)

        if is_jax:
            return self._run_again_on_jax(call, keras.tree.flatten(inputs))

        import tensorflow as tf

        return tf.recompute_grad(call)(*keras.tree.flatten(inputs))

    def _run_again_on_jax(self, call: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        import jax

        # Batch norm's new statistics must leave as results: an assignment would leak a tracer.
        statistics = self.non_trainable_variables

        def with_statistics(*flat: Tensor) -> tuple[Tensor, list[Tensor]]:
            return call(*flat), [variable.value for variable in statistics]

        dense = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        policy = None if self.rematerialise else dense
        output, values = jax.checkpoint(with_statistics, policy=policy)(*inputs)
        for variable, value in zip(statistics, values, strict=True):
            variable.assign(value)
        return output


def _numbered(batch: Any, replica: Tensor | int) -> Any:
    """Tell dropout each row's place in the global batch."""
    inputs, targets, shares = batch
    if isinstance(inputs, dict):
        rows = ops.shape(shares)[0]
        inputs = {**inputs, randomness.ROWS: ops.arange(rows, dtype="int32") + replica * rows}
    return inputs, targets, shares
