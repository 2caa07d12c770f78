"""Read and restore all that training changes in a model: weights, optimizer and seeds."""

import math
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np

from common.errors import InputError
from common.models import backends, keras_internals

Arrays = dict[str, np.ndarray]
MODEL, OPTIMIZER, BEST = "model/", "optimizer/", "best/"  # The groups in a checkpoint.


def by_path(variables: Iterable[keras.Variable]) -> dict[str, keras.Variable]:
    """Return some of a model's variables by their paths."""
    return {variable.path: variable for variable in variables}


def changing(model: keras.Model) -> dict[str, keras.Variable]:
    """Return a model's variables, but for those that LoRA or an adapter keeps as in `MODEL`."""
    return by_path(variable for variable in model.variables if variable.path not in model.fixed)


def changing_weights(model: keras.Model) -> dict[str, keras.Variable]:
    """Return those of `changing` that are not dropout's seeds."""
    return by_path(weight for weight in model.weights if weight.path not in model.fixed)


def variables(model: keras.Model) -> dict[str, keras.Variable]:
    """Return the variables that a checkpoint holds, by names that no backend changes."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    # The learning rate is left out: the notebook's schedule sets it.
    moments = [each for each in model.optimizer.variables if each.name != "learning_rate"]
    named = {OPTIMIZER + variable.name: variable for variable in moments}
    if len(by_path(model.variables)) < len(model.variables) or len(named) < len(moments):
        raise ValueError("Two variables share a path. Give each layer a name of its own.")
    return {MODEL + path: variable for path, variable in changing(model).items()} | named


def prepare(model: keras.Model) -> None:
    """Make a compiled model ready to train, even if other weights are now trainable."""
    if not model.compiled:
        raise InputError("The model has no optimizer. Run from the cell with model.compile.")
    if model.optimizer.use_ema and not model.optimizer.ema_overwrite_frequency:
        raise InputError("A run validates and exports the weights, so it would ignore use_ema.")
    keras_internals.move_to_devices(model)
    model.fixed = model.fixed.difference(by_path(model.trainable_weights))
    if keras_internals.is_optimizer_outdated(model):
        keras_internals.rebuild_optimizer(model)


def rewind_optimizer(model: keras.Model) -> None:
    """Put the optimizer back before its first step."""
    if not int(model.optimizer.iterations.numpy()):
        return
    if not isinstance(model.optimizer, keras.optimizers.Adam):
        keras_internals.rebuild_optimizer(model)
        return
    # Adam's state starts at 0. Zeroing it in place keeps the compiled step, for the next fold.
    for name, variable in variables(model).items():
        if name.startswith(OPTIMIZER):
            variable.assign(np.zeros(variable.shape, variable.dtype))


def copy(named: Mapping[str, keras.Variable], *, lasting: bool = True) -> Arrays:
    """Return the variables' values, having started all their transfers before waiting for any."""
    if keras.backend.backend() != "jax":
        return {name: np.asarray(variable.numpy()) for name, variable in named.items()}
    for variable in named.values():
        if variable.value.is_fully_replicated:
            variable.value.copy_to_host_async()
    return {name: backends.to_host(each.value, lasting=lasting) for name, each in named.items()}


def restore(named: Mapping[str, keras.Variable], arrays: Mapping[str, np.ndarray]) -> None:
    """Give each array to the variable of its name."""
    for name, array in arrays.items():
        named[name].assign(array.astype(named[name].dtype, copy=False))


def put(model: keras.Model, arrays: Mapping[str, np.ndarray]) -> None:
    """Restore some of a model's own variables, by their paths."""
    restore(by_path(model.variables), arrays)


def group(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    """Return a checkpoint's `MODEL` or `BEST` arrays, by their paths."""
    return {n.removeprefix(prefix): array for n, array in arrays.items() if n.startswith(prefix)}


def check(arrays: Arrays, step: int) -> None:
    """Refuse values that have overflowed."""
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise diverged(f"{name} is not finite after step {step}")


def size(named: Sequence[keras.Variable]) -> int:
    """Return the bytes that these variables take in a file, at four to a number."""
    return 4 * sum(math.prod(variable.shape) for variable in named)


def diverged(what: str) -> FloatingPointError:
    """Return the error that ends a run whose numbers have overflowed."""
    return FloatingPointError(
        f"{what}, so this model is not saved. Lower LEARNING_RATE, or set PRECISION='float32', "
        "and run all cells again. That goes on from a checkpoint only if the loss was still "
        "sound after it, and otherwise starts afresh."
    )
