"""Random numbers for dropout that no backend or device count changes.

Each value is a hash of a key and of its position in the global batch. A model
draws one key a step and hands derived keys to its blocks, which therefore hold no
state: a block can be run twice, as rematerialisation does, with the same result.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

Tensor = Any
_GOLDEN_RATIO = -1640531527  # 0x9E3779B9 as an int32.
# The optional input that gives each row's place in the global batch, when a call has only some.
ROWS = "rows"


class Key(NamedTuple):
    """An int32 scalar, and the places of the rows in hand. None means all, in order."""

    bits: Tensor
    rows: Tensor | None = None


class KeySource(keras.layers.Layer):
    """Gives a new key on each training call. Its counter is among the model's variables."""

    def __init__(self, seed: int) -> None:
        super().__init__(name="keys")
        self.generator = keras.random.SeedGenerator(seed % 2**31, name="keys")
        self.built = True

    def draw(self, training: bool, inputs: Mapping[str, Tensor] | None = None) -> Key | None:
        """Return the key for a model's `inputs`, or None outside training."""
        if not training:
            return None
        state = ops.cast(self.generator.next(), "int32")
        return Key(_mix(_mix(state[0]) + state[1]), (inputs or {}).get(ROWS))


def fold_in(key: Key | None, index: int) -> Any:
    """Derive an independent key for the `index`-th use of `key`."""
    if key is None:
        return None
    return Key(_mix(key.bits + _constant((index + 1) * _GOLDEN_RATIO)), key.rows)


def uniform(key: Key, shape: Sequence[Tensor | int]) -> Tensor:
    """Return float32 values in [0, 1)."""
    position = ops.arange(shape[0], dtype="int32") if key.rows is None else key.rows
    for size in shape[1:]:
        position = ops.expand_dims(position * size, -1) + ops.arange(size, dtype="int32")
    bits = _mix(ops.bitwise_xor(position * _constant(_GOLDEN_RATIO), key.bits))
    return ops.cast(_shift(bits, 8), "float32") / 2**24


def dropout(values: Tensor, rate: float, key: Key | None) -> Tensor:
    """Zero a share `rate` of `values` and scale up the rest. No key means no dropout."""
    if key is None or rate == 0:
        return values
    keep = uniform(key, ops.shape(values)) >= rate
    return ops.where(keep, values / (1 - rate), ops.zeros_like(values))


def _mix(bits: Tensor) -> Tensor:
    """Apply MurmurHash3's finaliser, in int32 because TensorFlow lacks uint32 kernels."""
    bits = ops.bitwise_xor(bits, _shift(bits, 16)) * _constant(0x85EBCA6B)
    bits = ops.bitwise_xor(bits, _shift(bits, 13)) * _constant(0xC2B2AE35)
    return ops.bitwise_xor(bits, _shift(bits, 16))


def _shift(bits: Tensor, count: int) -> Tensor:
    """Shift right without copying the sign."""
    return ops.bitwise_and(ops.right_shift(bits, count), _constant(2 ** (32 - count) - 1))


def _constant(value: int) -> np.ndarray:
    return np.array(value % 2**32, np.uint32).view(np.int32)
