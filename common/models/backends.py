"""What a model has to ask of JAX or TensorFlow, because Keras does not offer it."""

import contextlib
from typing import Any

import keras


def replicas() -> int:
    """Return how many copies of a step TensorFlow runs. JAX runs one, over all its devices."""
    if keras.backend.backend() != "tensorflow":
        return 1

    import tensorflow as tf

    return tf.distribute.get_strategy().num_replicas_in_sync


def highest_precision() -> contextlib.AbstractContextManager[Any]:
    """Stop a TPU from rounding float32 operands to bfloat16 in the enclosed products."""
    if keras.backend.backend() == "tensorflow":
        return contextlib.nullcontext()

    import jax

    return jax.default_matmul_precision("highest")
