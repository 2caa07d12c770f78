"""Every use of Keras's private or undocumented members.

A new Keras can break this file without notice, so pyproject.toml bounds its version, and
`make test` tries the file on both the oldest and the newest that it allows.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.backend.common import global_state, stateless_scope

from common.models import adam, backends

Tensor = Any
_STATE_GROUPS = tuple(
    f"{kind}_variables" for kind in ("trainable", "non_trainable", "optimizer", "metrics")
)


class BuiltModel(keras.Model):
    """A model whose layers are built already, so that Keras's own `fit` needs no batch for that."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Under a TensorFlow strategy, Keras would take batches here and never train on them."""
        if getattr(self, "optimizer", None) and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    def _get_jax_state(self, **groups: bool) -> Any:
        """Note what `fit` takes from the variables. Keras does so only after a step has worked."""
        state = super()._get_jax_state(**groups)
        if groups.get("purge_model_variables"):
            self._jax_state = dict(zip(filter(groups.get, _STATE_GROUPS), state, strict=True))
        return state


class ReduceThenClipAdamW(keras.optimizers.AdamW):
    """Adds up TensorFlow's replicas before clipping. Keras would clip each one's share alone.

    On JAX, it uses `adam`. Keras would trace the schedule and the update again for every weight.
    """

    def update_step(self, gradient: Any, variable: Any, learning_rate: Tensor) -> None:
        """Update one variable."""
        if keras.backend.backend() != "jax" or self.amsgrad:
            return super().update_step(gradient, variable, learning_rate)
        index, betas = self._get_variable_index(variable), (self.beta_1, self.beta_2)
        state = variable, self._momentums[index], self._velocities[index]
        constants = *betas, *(1 - beta for beta in betas), self.epsilon
        given = gradient, *map(ops.convert_to_tensor, (learning_rate, self.iterations)), constants
        updated = adam.update([each.value for each in state], *given)
        for each, value in zip(state, updated, strict=True):
            each.assign(value)

    def _apply_weight_decay(self, variables: list[keras.Variable]) -> None:
        if keras.backend.backend() != "jax" or self.weight_decay is None:
            return super()._apply_weight_decay(variables)
        share, rate = map(ops.convert_to_tensor, (self.weight_decay, self.learning_rate))
        for variable in filter(self._use_weight_decay, variables):
            variable.assign(adam.decay(variable.value, share, rate))

    def _clip_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        if keras.backend.backend() == "jax" and (self.global_clipnorm or 0) > 0:
            return adam.clip(gradients, self.global_clipnorm)
        if backends.replicas() > 1:
            import tensorflow as tf

            gradients = tf.distribute.get_replica_context().all_reduce("SUM", list(gradients))
        return super()._clip_gradients(gradients)

    def _all_reduce_sum_gradients(self, pairs: Any) -> Any:
        return pairs  # Clipping has done it.


class _ReadingThrough(keras.StatelessScope):
    """Changes what variables read as, and passes their updates on as if it were not there."""

    def __init__(self, change: Callable[[keras.Variable, Tensor], Tensor]) -> None:
        super().__init__(initialize_variables=False)
        self.change, self.outer = change, _own_scope()

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        return self.change(variable, stored_value(variable))

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        if self.outer:
            self.outer.add_update(update)
        else:
            update[0]._direct_assign(update[1])


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Return a model and its layers, at any depth."""
    return model._flatten_layers()


def variable_key(optimizer: keras.Optimizer, variable: Any) -> Any:
    """Return what identifies a Keras variable, and also TensorFlow's copies of it."""
    return optimizer._var_key(variable)


def rate_or_schedule(optimizer: keras.Optimizer) -> Any:
    """Return the schedule or the variable behind `optimizer.learning_rate`."""
    return optimizer._learning_rate


def optimizer_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Return `get_config` without the name and the rate. A user's schedule may have no config."""
    without_rate = object.__new__(type(optimizer))
    vars(without_rate).update(vars(optimizer), _learning_rate=None)
    config = without_rate.get_config()
    return {key: value for key, value in config.items() if key not in ("name", "learning_rate")}


def decayed_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return the variables that a built optimizer's weight decay applies to."""
    return list(filter(optimizer._use_weight_decay, optimizer._trainable_variables))


def arrays_of(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """Return the variables' arrays. `value` would look for a scope each time, at every step."""
    return [variable._value for variable in variables]


def replace_arrays(variables: Iterable[keras.Variable], arrays: Iterable[Tensor]) -> None:
    """Give variables a step's results. `assign` would convert, check and place each again."""
    for variable, array in zip(variables, arrays, strict=True):
        variable._value = array


@contextlib.contextmanager
def reading_as(pairs: Iterable[tuple[keras.Variable, np.ndarray]]) -> Iterator[None]:
    """Have variables read as these arrays, in this thread alone, while another trains them."""
    is_jax = keras.backend.backend() == "jax"
    with keras.StatelessScope() as scope:
        for variable, array in pairs:
            # Given to the scope itself, the arrays would be copied to a device.
            scope.state_mapping[id(variable)] = array if is_jax else ops.convert_to_tensor(array)
        yield


def standing_in(
    variables: Iterable[keras.Variable], values: Iterable[Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """Within a trace, have these variables read as `values`, and keep their updates to itself."""
    scope = keras.StatelessScope()
    others = _own_scope().state_mapping if _own_scope() else {}
    scope.state_mapping = others | dict(zip(map(id, variables), values, strict=True))
    return scope


def reading_through(
    change: Callable[[keras.Variable, Tensor], Tensor],
) -> contextlib.AbstractContextManager[Any]:
    """Have each variable read as `change(variable, its stored value)`."""
    return _ReadingThrough(change)


def stored_value(variable: keras.Variable) -> Tensor:
    """Return a variable's value before any casting or `reading_through`. None if unallocated."""
    value = scope.get_current_value(variable) if (scope := _own_scope()) else None
    return variable._value if value is None else value


def is_stateless() -> bool:
    """Return whether variables stand for the arguments of a function that is being traced."""
    return _own_scope() is not None


def as_computed(variable: keras.Variable, value: Tensor) -> Tensor:
    """Return `value` in the precision in which the present layer reads `variable`."""
    return variable._maybe_autocast(value)


def own_kernel(layer: keras.layers.Dense) -> keras.Variable:
    """Return the variable itself: under LoRA, `kernel` is a sum, rounded to the layer's dtype."""
    return layer._kernel


@contextlib.contextmanager
def unallocated() -> Iterator[None]:
    """Have the variables that are made here take no memory: they get a shape and no value."""
    try:
        with keras.StatelessScope(initialize_variables=False):
            yield
    finally:
        global_state.set_global_attribute("uninitialized_variables", [])


def lost_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the variables whose arrays a JAX step used up before it failed."""
    return [variable for variable in _all_variables(model) if _is_deleted(variable._value)]


@contextlib.contextmanager
def keeping_weights(model: keras.Model) -> Iterator[None]:
    """Guard `predict` or `evaluate`, which on JAX hand the weights over for their step to reuse."""
    if keras.backend.backend() != "jax":
        yield
        return
    model.jax_state_sync()
    variables = [*model.variables, *model.metrics_variables]
    copies = [variable.value.copy() for variable in variables]
    try:
        yield
    except BaseException:
        model._jax_state, model._jax_state_synced = None, True
        for variable, value in zip(variables, copies, strict=True):
            variable.assign(value)
        raise


def move_to_host(model: keras.Model) -> None:
    """Free the device memory of a model and its optimizer, and keep their values."""
    if keras.backend.backend() == "jax":
        model.jax_state_sync()
        for variable in _all_variables(model):
            if variable._value is not None and not _is_deleted(variable._value):
                variable._value = backends.to_host(variable._value)
        model._jax_state = None


def move_to_devices(model: keras.Model) -> None:
    """Undo `move_to_host`."""
    for variable in _all_variables(model):
        if isinstance(variable._value, np.ndarray):
            variable.assign(variable._value)


def is_optimizer_outdated(model: keras.Model) -> bool:
    """Return whether the optimizer was built for other weights than those that now train."""
    built_for = map(id, model.optimizer._trainable_variables)
    return model.optimizer.built and list(built_for) != list(map(id, model.trainable_variables))


def rebuild_optimizer(model: keras.Model) -> None:
    """Make a model's optimizer as it is before its first step, for the weights that now train."""
    optimizer = model.optimizer
    for variable in optimizer.variables:
        if variable is not optimizer._iterations and variable is not optimizer._learning_rate:
            optimizer._tracker.untrack(variable)
    optimizer._iterations.assign(0)
    optimizer._trainable_variables_indices, optimizer.built = {}, False
    optimizer.build(model.trainable_variables)
    model.train_function = None
    model._compiled_trainable_state = {layer: layer.trainable for layer in all_layers(model)}


def jax_mesh() -> Any:
    """Return the JAX mesh of the present `keras.distribution`."""
    return keras.distribution.distribution().device_mesh.backend_mesh


def on_own_rows(function: Callable[..., Tensor], rows: Tensor, whole: Tensor) -> Tensor:
    """Return `function(rows, whole)`, with each of JAX's devices held to its own rows."""
    is_spread = keras.backend.backend() == "jax" and keras.distribution.distribution()
    if not is_spread or rows.shape[0] % (mesh := jax_mesh()).size:
        return function(rows, whole)
    import jax

    split = jax.P(mesh.axis_names[0])
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
    return mapped(rows, whole)


def _own_scope() -> Any:
    scope = stateless_scope.get_stateless_scope()
    return scope.outer if isinstance(scope, _ReadingThrough) else scope


def _all_variables(model: keras.Model) -> list[keras.Variable]:
    optimizer = getattr(model, "optimizer", None)
    return [*model.variables, *model.metrics_variables, *(optimizer.variables if optimizer else [])]


def _is_deleted(value: Any) -> bool:
    return hasattr(value, "is_deleted") and value.is_deleted()
