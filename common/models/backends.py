"""What a model has to ask of JAX or TensorFlow, because Keras does not offer it."""

import contextlib
from typing import Any

import keras
import numpy as np


def replicas() -> int:
    """Return how many copies of a step TensorFlow runs. JAX runs one, over all its devices."""
    if keras.backend.backend() != "tensorflow":
        return 1

    import tensorflow as tf

    return tf.distribute.get_strategy().num_replicas_in_sync


def is_one_jax_device() -> bool:
    """Return whether a loop over a batch's rows would find them all in one place."""
    return keras.backend.backend() == "jax" and keras.distribution.distribution() is None


def highest_precision() -> contextlib.AbstractContextManager[Any]:
    """Stop a TPU from rounding float32 operands to bfloat16 in the enclosed products."""
    if keras.backend.backend() == "tensorflow":
        return contextlib.nullcontext()

    import jax

    return jax.default_matmul_precision("highest")


def to_host(value: Any, *, lasting: bool = True) -> np.ndarray:
    """Return the whole of a JAX array, read-only. If processes share it, all must call this.

    Args:
        lasting: Do not keep the array itself alive, as a view of a CPU's memory would.
    """
    # JAX keeps what it has sent to the host with the array, so a copy of that would be a second.
    if isinstance(value, np.ndarray):
        return value
    if value.is_fully_replicated:
        is_view = next(iter(value.devices())).platform == "cpu"
        return np.array(value) if is_view and lasting else np.asarray(value)
    if value.is_fully_addressable:
        return np.asarray(value.copy())  # The slices that it keeps then go with the copy.
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(value, tiled=True)


def jax_devices() -> int:
    """Return how many of JAX's devices share a batch. On TensorFlow, that is 1."""
    layout = keras.distribution.distribution()
    return layout.device_mesh.devices.size if layout else 1
