"""Divide every variable among the devices, and gather a weight only while it is in use.

This is fully sharded data parallelism (FSDP). The code only states where each value lies, and
JAX's partitioner adds the transfers. Batches stay divided by rows, as they are without it.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from common.models import keras_internals
from common.runtime import layouts

Tensor = Any


def is_on() -> bool:
    """Return whether variables that are made now are sharded."""
    return isinstance(keras.distribution.distribution(), layouts.ShardedDataParallel)


def devices() -> int:
    """Return how many devices share each variable."""
    return keras_internals.jax_mesh().size if is_on() else 1


def bytes_per_device(variables: Sequence[keras.Variable], count: int | None = None) -> int:
    """Return what one of `count` devices stores of these variables, by default as they lie now."""
    count, total = count or devices(), 0
    for variable in variables:
        size = math.prod(variable.shape) * np.dtype(variable.dtype).itemsize
        total += size if layouts.axis(variable, count) is None else size // count
    return total


def jit_options() -> dict[str, Any]:
    """Return the arguments with which `jax.jit` respects `gathering_after`."""
    if not is_on() or keras_internals.jax_mesh().devices.flat[0].platform != "cpu":
        return {}
    # A CPU's compiler drops barriers before it orders the work, and would gather all at the start.
    return {"compiler_options": {"xla_disable_hlo_passes": "cse_barrier_expander"}}


@contextlib.contextmanager
def gathering() -> Iterator[None]:
    """Have each weight whole wherever the enclosed code reads it. This decorates a `call` too.

    Left to itself, the partitioner may move the activations to the weights instead.
    """
    with keras_internals.reading_through(_gathered) if is_on() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def gathering_after(
    hidden: Tensor, block: keras.layers.Layer, others: Sequence[Tensor] = ()
) -> Iterator[Tensor]:
    """Yield a block's input. Its weights are not gathered until that and `others` are ready."""
    if not is_on():
        yield hidden
        return
    import jax

    weights = block.weights
    stored = list(map(keras_internals.stored_value, weights))
    awaited = hidden, stored, jax.lax.stop_gradient(others)
    hidden, stored, _ = jax.lax.optimization_barrier(awaited)
    # The barrier would give the frozen ones a gradient too.
    held = {
        id(weight): value if weight.trainable else jax.lax.stop_gradient(value)
        for weight, value in zip(weights, stored, strict=True)
    }
    with keras_internals.reading_through(lambda v, value: _gathered(v, held.get(id(v), value))):
        yield hidden


def _gathered(variable: keras.Variable, value: Tensor) -> Tensor:
    if (divided := layouts.axis(variable, devices())) is None:
        return value
    import jax

    # In bfloat16, half as much is sent. Backwards, the first constraint divides the gradient.
    value = keras_internals.as_computed(variable, value)
    for layout in (layouts.layout(value.shape, divided), layouts.layout(value.shape, None)):
        value = jax.lax.with_sharding_constraint(value, layout.backend_layout)
    return value
