"""A training step that gives one result however its batch is divided: among devices, or in time.

Every loss is a sum with weights that add up to 1 over the global batch, and dropout depends
on a row's place in that batch. So the gradients of any parts only need adding up.
"""

import contextlib
import inspect
import traceback
from collections.abc import Hashable
from typing import Any

import keras
import numpy as np
from keras import ops

from common import kernel, parameters
from common.errors import InputError
from common.models import (
    adam,
    backends,
    blocks,
    keras_internals,
    losses,
    randomness,
    sharding,
    shortcuts,
)

Tensor = Any
_INSTEAD = {
    **dict.fromkeys(
        ("metrics", "weighted_metrics"), "Add a score to the run's `evaluate`: see docs/recipes.md."
    ),
    **dict.fromkeys(
        ("class_weight", "sample_weight", "loss_weights"),
        "Put the weights in a function for model.compile(loss=…): see docs/recipes.md.",
    ),
    **dict.fromkeys(("epochs", "steps_per_epoch"), "Set STEPS or EPOCHS."),
    **dict.fromkeys(("validation_data", "validation_split"), "Set VALID_DATA."),
    "validation_freq": "Set EVALUATE_EVERY.",
    "batch_size": "Set BATCH_SIZE.",
}
WAYS_TO_CLIP = ("clipnorm", "global_clipnorm", "clipvalue")


class Model(keras_internals.BuiltModel):
    """A Keras model with a `batch_loss`, whose step can trade time for memory.

    Args:
        for_cpu: Use the forms of its layers and step that are fast on a CPU, and not those
            for an accelerator. Both compute the same function from the same variables.

    Attributes:
        padded: The names of its padded input and of that input's true lengths, if it has one.
        fixed: The paths of the weights that LoRA or an adapter froze, and that have never trained.
        custom_loss: What `compile` was given as its `loss`.
        compiled_in: The cell of each call of `compile`, or outside a notebook, its line.
        compiled_step: What `compiled.training_step` has made since the last of those calls.
    """

    padded: tuple[str, str] | None = None
    fixed: frozenset[str] = frozenset()
    accumulation_steps, rematerialise = 1, False
    custom_loss: Any = None
    compiled_in: tuple[Hashable, ...] = ()
    compiled_step: Any = None

    def __init__(self, name: str, *, for_cpu: bool = False) -> None:
        super().__init__(name=name)
        self.for_cpu, self.batch_loss = for_cpu, losses.BatchLoss()

    def __call__(self, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """Call the model as Keras does. If it is sharded, do so as one compiled program.

        One operation at a time, simulated devices would deadlock in their many transfers.
        """
        call = super().__call__
        if not sharding.is_on() or keras_internals.is_stateless():
            return call(inputs, *arguments, **options)
        import jax

        weights = set(map(id, self.weights))
        seeds = [variable for variable in self.variables if id(variable) not in weights]

        def stateless(values: list[Tensor], inputs: Any) -> tuple[Any, list[Tensor]]:
            with keras.StatelessScope(list(zip(self.variables, values, strict=True))):
                return call(inputs, *arguments, **options), [seed.value for seed in seeds]

        stored = [variable.value for variable in self.variables]
        outputs, advanced = jax.jit(stateless, **sharding.jit_options())(stored, inputs)
        for seed, value in zip(seeds, advanced, strict=True):
            seed.assign(value)
        return outputs

    def unweighted_losses(self, inputs: Any, targets: Any, outputs: Any) -> Tensor:
        """Return the loss of each row or token, in the shape of the batch's `sample_weight`."""
        raise NotImplementedError

    def custom_loss_targets(self, inputs: Any, targets: Any) -> Any:
        """Return the targets as a custom loss gets them, since that never sees the inputs."""
        return targets

    def length_passes(self, inputs: Any, passes: int) -> int:
        """Return by how much the length of a batch's rows multiplies the `passes` that it takes."""
        return 1

    def mark_scored(self, inputs: Any, sample_weight: Tensor) -> Any:
        """Return the inputs, with a note of the outputs that count if the model can skip others."""
        return inputs

    def sparse_lookup(self, inputs: Any) -> shortcuts.Lookup | None:
        """Return the model's lookup of a few rows in a large table, if it has one."""
        return None

    @property
    def identity(self) -> dict[str, Any]:
        """By parameter, what tells this model from another of the same `MODEL` and shapes."""
        return {}

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """Return the losses' sum under `sample_weight`, which must add up to 1 over the batch."""
        if sample_weight is None:
            raise InputError(
                "These models train on (inputs, targets, sample_weight), and this batch has no "
                "sample_weight. Give one that adds up to 1, with 0 for any padding."
            )
        if self.custom_loss is None:
            values = self.unweighted_losses(x, y, y_pred)
        else:
            targets = self.custom_loss_targets(x, y)
            values = losses.apply_custom(self.custom_loss, targets, y_pred, sample_weight)
        loss = ops.sum(values * sample_weight)
        self.batch_loss.update_state(loss)
        return loss

    @property
    def can_accumulate(self) -> bool:
        """Whether no row affects another, as it does through batch norm."""
        norm = keras.layers.BatchNormalization
        return not any(isinstance(layer, norm) for layer in keras_internals.all_layers(self))

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        accumulation_steps: int = 1,
        rematerialise: bool = False,
        jit_compile: bool | str = "auto",
        run_eagerly: bool = False,
        **unsupported: Any,
    ) -> None:
        """Set the optimizer, as Keras does, and any loss in place of the model's own.

        Args:
            optimizer: None keeps the present one, and with none takes Keras's default.
            loss: A function of `(targets, outputs)` that gives each row's or token's loss, or a
                Keras loss.
            accumulation_steps: Take each batch in this many passes. A step is still one
                update from a whole batch, so the result, schedules and checkpoints stay the same.
            rematerialise: Keep only each block's input, and work out the rest again when
                the gradient needs it.
        """
        _refuse(unsupported, "model.compile", {"steps_per_execution": 1, "auto_scale_loss": True})
        optimizer = optimizer or getattr(self, "optimizer", None) or "rmsprop"
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        if loss is not None:
            losses.check_custom(loss)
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
        for layer in keras_internals.all_layers(self):
            if isinstance(layer, blocks.RematBlock):
                layer.rematerialise = rematerialise
        if backends.replicas() > 1:
            jit_compile = False  # XLA cannot span replicas: see `_tensorflow_step`.
        super().compile(
            optimizer, jit_compile=jit_compile, run_eagerly=run_eagerly, auto_scale_loss=False
        )
        self.custom_loss, self.compiled_step = loss, None
        caller = traceback.extract_stack(limit=2)[0]
        self.compiled_in += (kernel.present_cell() or f"{caller.filename}:{caller.lineno}",)
        self.check_optimizer()

    def check_optimizer(self) -> None:
        """Refuse an optimizer whose settings this model's step would not honour."""
        optimizer = self.optimizer
        clips = any(getattr(optimizer, way) for way in WAYS_TO_CLIP)
        is_safe = isinstance(optimizer, keras_internals.ReduceThenClipAdamW)
        if backends.replicas() > 1 and clips and not is_safe:
            raise InputError(
                f"{type(optimizer).__name__} would clip each replica's gradient before they are "
                "added. Use training.AdamW, or give it global_clipnorm=0."
            )
        scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if scales or optimizer.loss_scale_factor:
            raise InputError("Loss scaling is for float16, which these models never train in.")

    def fit(self, x: Any = None, *arguments: Any, run: Any = None, **options: Any) -> Any:
        """Train in the loop of a `runs.Run`, if there is one, and otherwise as Keras does."""
        keras_internals.move_to_devices(self)
        listed = keras.tree.flatten(options.get("callbacks") or [])
        run = run or next((each for each in listed if hasattr(each, "fit_options")), None)
        if run is None:
            return super().fit(x, *arguments, **options)
        if run.model is not self:
            raise InputError("This run was made for another model. Make it again, with this one.")
        if arguments:
            raise InputError("With a run, model.fit takes batches that hold their own targets.")
        options.pop("callbacks", None)
        _refuse(options, "model.fit, with a run,", {"shuffle": False, "verbose": 0})
        return run.train(x, [callback for callback in listed if callback is not run])

    def predict(self, x: Any, *arguments: Any, **options: Any) -> Any:
        """Predict as Keras does, but leave the model its weights if that fails."""
        if self.padded and isinstance(x, np.ndarray):
            values, lengths = self.padded
            raise InputError(
                f"This model takes a dict, with padded rows as {values!r} and their true lengths "
                f"as {lengths!r}, and was given an array. To try it on your own input, call the "
                "notebook's evaluator as its last cells do."
            )
        keras_internals.move_to_devices(self)
        with keras_internals.keeping_weights(self):
            return super().predict(x, *arguments, **options)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Evaluate as Keras does, but leave the model its weights if that fails."""
        keras_internals.move_to_devices(self)
        with keras_internals.keeping_weights(self):
            return super().evaluate(*arguments, **options)

    def train_step(self, *arguments: Any) -> Any:
        """Make one update from one global batch."""
        if self.compute_dtype == "float16":
            raise InputError("These models only predict in float16. Set PRECISION='auto' to train.")
        if any(weight.dtype != "float32" for weight in self.trainable_weights):
            raise InputError(
                "This model holds its frozen weights in 16 bits, in which small steps would be "
                "lost. To train them, set LORA_RANK=0, and MODEL to this run's model folder."
            )
        if keras.backend.backend() == "tensorflow":
            return self._tensorflow_step(*arguments)
        with blocks.sharing_traces() if self.jit_compile else contextlib.nullcontext():
            return self._jax_step(*arguments)

    def _jax_step(self, state: Any, batch: Any) -> Any:
        trainable, others, optimizer, metrics = state
        batch = keras.utils.unpack_x_y_sample_weight(batch)
        differentiate = self._in_one_pass if self.accumulation_steps == 1 else self._in_passes
        loss, gradients, others = differentiate(trainable, others, metrics, batch)
        trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
        with keras.StatelessScope(list(zip(self.metrics_variables, metrics, strict=True))):
            logs = self._logs(loss)
            metrics = [variable.value for variable in self.metrics_variables]
        return logs, (trainable, others, optimizer, metrics)

    def _stateless_loss(self, trainable: Any, others: Any, metrics: Any, batch: Any) -> Any:
        """Return the loss, and the new values of the variables that do not train."""
        inputs, targets, sample_weight = batch
        mode = {"training": True} if "training" in inspect.signature(self.call).parameters else {}
        # A loss of the user's own may read the logits of padding.
        is_plain = all(map(blocks.is_ours, (self.compute_loss, self.unweighted_losses)))
        if self._takes_shortcuts and is_plain and self.custom_loss is None:
            inputs = self.mark_scored(inputs, sample_weight)
        outputs, others = self.stateless_call(trainable, others, inputs, **mode)
        loss, _ = self.stateless_compute_loss(
            trainable, others, metrics, inputs, targets, outputs, sample_weight
        )
        return loss, others

    @property
    def _takes_shortcuts(self) -> bool:
        """Whether to trade dense work for lookups, at which a TPU is slow."""
        return self.for_cpu and backends.is_one_jax_device()

    def _in_one_pass(self, trainable: Any, others: Any, metrics: Any, batch: Any) -> Any:
        import jax

        takes_rows = self._takes_shortcuts and getattr(self.optimizer, "takes_rows", False)
        lookup = self.sparse_lookup(batch[0]) if takes_rows else None

        def loss_of(trainable: list[Tensor], probe: Tensor) -> Any:
            with contextlib.ExitStack() as stack:
                ids = stack.enter_context(lookup.probed(probe)) if lookup else []
                loss, updated = self._stateless_loss(trainable, others, metrics, batch)
            return loss, (updated, ids)

        differentiate = jax.value_and_grad(loss_of, (0, 1), has_aux=True)
        (loss, (others, ids)), (gradients, rows) = differentiate(trainable, lookup and lookup.zeros)
        if lookup and ids:
            at = list(map(id, self.trainable_variables)).index(id(lookup.layer.table))
            gradients[at] = adam.RowGradient.of(gradients[at], ids[0], rows)
        return loss, gradients, others

    def _in_passes(self, trainable: Any, others: Any, metrics: Any, batch: Any) -> Any:
        import jax

        # Carried through the loop, the frozen weights would be held twice.
        listed = enumerate(self.non_trainable_variables)
        changing = [at for at, variable in listed if variable.path not in self.fixed]
        differentiate = jax.value_and_grad(self._stateless_loss, has_aux=True)

        def add(totals: Any, part: Any) -> Any:
            # Every pass starts from the same state, and so draws the same dropout key.
            (loss, updated), gradients = differentiate(trainable, others, metrics, part)
            added = jax.tree.map(ops.add, totals[0], (loss, gradients))
            return (added, {at: updated[at] for at in changing}), None

        zeros = ops.zeros(()), list(map(ops.zeros_like, trainable))
        start = zeros, {at: others[at] for at in changing}
        ((loss, gradients), changed), _ = jax.lax.scan(add, start, self._passes(batch, 0))
        return loss, gradients, [changed.get(at, value) for at, value in enumerate(others)]

    def _tensorflow_step(self, batch: Any) -> dict[str, Tensor]:
        import tensorflow as tf

        replica, differentiate = tf.distribute.get_replica_context(), self._tensorflow_gradients
        # Inside a replica XLA is allowed, unless batch norm has to reach the other replicas.
        if backends.replicas() > 1 and self.can_accumulate and not self.for_cpu:
            differentiate = tf.function(differentiate, jit_compile=True, autograph=False)
        loss, gradients = differentiate(batch, tf.cast(replica.replica_id_in_sync_group, "int32"))
        self.optimizer.apply(gradients, self.trainable_weights)
        logs = self._logs(replica.all_reduce("SUM", loss))
        self.batch_loss.update_state(loss)  # Read from outside, the replicas' are added up.
        return logs

    def _logs(self, loss: Tensor) -> dict[str, Tensor]:
        """Give a step's loss to both metrics: `batch_loss`, and Keras's running mean."""
        for metric in self.metrics:
            metric.update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}

    def _tensorflow_gradients(self, batch: Any, replica: Tensor) -> tuple[Tensor, list[Tensor]]:
        import tensorflow as tf

        weights = [weight.value for weight in self.trainable_weights]

        def differentiate(inputs: Any, targets: Any, sample_weight: Tensor) -> list[Tensor]:
            with tf.GradientTape() as tape:
                outputs = self(inputs, training=True)
                loss = self.compute_loss(inputs, targets, outputs, sample_weight)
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


def _numbered(batch: Any, replica: Tensor | int) -> Any:
    """Tell dropout each row's place in the global batch."""
    inputs, targets, sample_weight = batch
    if isinstance(inputs, dict):
        rows = ops.shape(sample_weight)[0]
        inputs = {**inputs, randomness.ROWS: ops.arange(rows, dtype="int32") + replica * rows}
    return inputs, targets, sample_weight


def _refuse(options: dict[str, Any], function: str, harmless: dict[str, Any]) -> None:
    """Raise an error for a Keras argument that would be ignored, and say what does its work."""
    for name, value in options.items():
        if value is not None and (name not in harmless or value != harmless[name]):
            advice = _INSTEAD.get(name, "Leave it out.")
            raise InputError(f"{function} would ignore {name}. {advice}")
