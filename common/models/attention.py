"""Attention: its masks, rotary positions (RoPE), grouped heads, and the cache for decoding."""

import warnings
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from common.models import backends, layers, randomness

Tensor = Any
KeysAndValues = tuple[Tensor, Tensor]  # Each `(batch, heads, positions, head_size)`.
_FEW = 32  # The scores of so few queries fit a CPU's cache anyway.
# Attention over one position is no mistake: it is how a target of one token begins.
warnings.filterwarnings("ignore", "You are using a softmax over axis")


def bias_of(visible: Tensor) -> Tensor:
    """Turn booleans into scores to add. Finite, so a row of pure padding gives no NaN."""
    return (ops.cast(visible, "float32") - 1) * 1e9


def offsets(length: Tensor | int) -> Tensor:
    """Return int32 `(queries, keys)`: by how many places each key follows each query."""
    places = ops.arange(length, dtype="int32")
    return places[None, :] - places[:, None]


def rotary_frequencies(head_size: int, base: float) -> np.ndarray:
    """Return the angle by which each pair of a head's features turns from one place to the next."""
    return 1 / np.float32(base) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)


def rotary_angles(frequencies: np.ndarray, length: Tensor | int) -> Tensor:
    """Return float32 `(length, head_size / 2)`."""
    return ops.cast(ops.arange(length, dtype="int32"), "float32")[:, None] * frequencies


def rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    """Turn queries or keys by their `rotary_angles`, so that their products depend on distance.

    As in transformers, a feature of the first half is paired with its like in the second.
    """
    if angles is None:
        return heads
    first, second = ops.split(ops.cast(heads, "float32"), 2, axis=-1)
    cosine, sine = ops.cos(angles), ops.sin(angles)
    turned = [first * cosine - second * sine, second * cosine + first * sine]
    return ops.cast(ops.concatenate(turned, axis=-1), heads.dtype)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    dropout: float = 0.0,
    key: Tensor | None = None,
) -> Tensor:
    """Mix `values` by how well `keys` match `query`, which the caller has scaled.

    Keras's own attention can pick a TPU kernel that ignores `bias`, so this is plain einsum.

    Args:
        query: `(batch, heads, queries, head_size)`, which is the result's shape too.
        keys: `(batch, heads, positions, head_size)`, as is `values`.
        bias: float32, broadcast to `(batch, heads, queries, positions)`. None hides nothing.
        key: The dropout key, None outside training.
    """
    scores = ops.cast(ops.einsum("bhqd,bhkd->bhqk", query, keys), "float32")
    scores = scores if bias is None else scores + bias
    probabilities = randomness.dropout(ops.cast(ops.softmax(scores), values.dtype), dropout, key)
    return ops.einsum("bhqk,bhkd->bhqd", probabilities, values)


def attend_by_head(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Do what `attend` does with no bias and no dropout, one head of one row at a time, on JAX.

    The scores of 1,500 frames then stay in a CPU's cache, and are not kept for the gradient.
    """
    import jax

    @jax.checkpoint
    def one_head(parts: list[Tensor]) -> Tensor:
        scores = ops.cast(ops.einsum("qd,kd->qk", parts[0], parts[1]), "float32")
        shares = ops.exp(scores - ops.stop_gradient(ops.max(scores, axis=-1, keepdims=True)))
        mixed = ops.matmul(shares, ops.cast(parts[2], "float32"))
        return ops.cast(mixed / ops.sum(shares, axis=-1, keepdims=True), values.dtype)

    heads = [ops.reshape(part, (-1, *part.shape[2:])) for part in (query, keys, values)]
    return ops.reshape(jax.lax.map(one_head, heads), query.shape)


def split_heads(hidden: Tensor, heads: int) -> Tensor:
    """Turn `(batch, positions, width)` into `(batch, heads, positions, width / heads)`."""
    batch, positions, width = ops.shape(hidden)
    return ops.transpose(
        ops.reshape(hidden, (batch, positions, heads, width // heads)), (0, 2, 1, 3)
    )


def join_heads(hidden: Tensor) -> Tensor:
    """Undo `split_heads`."""
    batch, heads, positions, head_size = ops.shape(hidden)
    return ops.reshape(ops.transpose(hidden, (0, 2, 1, 3)), (batch, positions, heads * head_size))


class Attention(keras.layers.Layer):
    """A block's attention, with the norm that comes before it.

    Calling it is self-attention. `project` and `mix` are its two halves, so that keys and values
    can be cached, or come from an encoder.

    Args:
        key_heads: Fewer than `heads` if each head of keys and values serves a group of queries.
        scale: What multiplies the scores. By default, one over the root of `head_size`.
        biased: Which of `query`, `keys`, `values` and `output` have a bias.
        norms_heads: Whether each head's queries and keys go through a norm too.
        dense_options: For each dense layer.
    """

    def __init__(
        self,
        name: str,
        norm: layers.Norm,
        *,
        width: int,
        heads: int,
        head_size: int,
        key_heads: int | None = None,
        scale: float | None = None,
        biased: Collection[str] = (),
        norms_heads: bool = False,
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        **dense_options: Any,
    ) -> None:
        super().__init__(name=name, autocast=False)  # So the bias and the angles stay in float32.
        self.heads, self.key_heads, self.norms_heads = heads, key_heads or heads, norms_heads
        self.scale = scale or head_size**-0.5
        self.dropout, self.output_dropout = dropout, output_dropout
        self.for_cpu = dense_options["for_cpu"]

        def dense(inputs: int, units: int, part: str) -> layers.Dense:
            return layers.dense(inputs, units, part, use_bias=part in biased, **dense_options)

        with keras.name_scope(name):
            self.norm = norm(width, "norm")
            self.to_query = dense(width, heads * head_size, "query")
            self.to_keys = dense(width, self.key_heads * head_size, "keys")
            self.to_values = dense(width, self.key_heads * head_size, "values")
            self.to_output = dense(heads * head_size, width, "output")
            if norms_heads:
                self.query_norm = norm(head_size, "query_norm")
                self.key_norm = norm(head_size, "key_norm")
        self.built = True

    def call(
        self,
        hidden: Tensor,
        bias: Tensor | None,
        angles: Tensor | None = None,
        key: randomness.Key | None = None,
    ) -> Tensor:
        """Return what to add to `(batch, positions, width)`."""
        normed = self.norm(hidden)
        return self.mix(normed, self.project(normed, angles), bias, angles, key)

    def step(
        self,
        hidden: Tensor,
        bias: Tensor,
        cache: KeysAndValues,
        position: Tensor,
        angles: Tensor | None = None,
    ) -> tuple[Tensor, KeysAndValues]:
        """Attend from one position of `(batch, beams, width)`. Also return the cache with it.

        Args:
            bias: That position's row of the whole, as `angles` is.
        """
        normed = ops.reshape(self.norm(hidden), (-1, 1, hidden.shape[-1]))
        keys, values = (
            ops.slice_update(old, [0, 0, position, 0], new)
            for old, new in zip(cache, self.project(normed, angles), strict=True)
        )
        output = self.mix(normed, (keys, values), bias, angles)
        return ops.reshape(output, hidden.shape), (keys, values)

    def project(self, source: Tensor, angles: Tensor | None = None) -> KeysAndValues:
        """Return the keys and values of `(batch, positions, width)`."""
        keys = split_heads(self.to_keys(source), self.key_heads)
        if self.norms_heads:
            keys = self.key_norm(keys)
        return rotate(keys, angles), split_heads(self.to_values(source), self.key_heads)

    def mix(
        self,
        normed: Tensor,
        source: Any,
        bias: Tensor | None,
        angles: Tensor | None = None,
        key: randomness.Key | None = None,
    ) -> Tensor:
        """Return what the queries of `normed` gather from a `source` of keys and values."""
        query = split_heads(self.to_query(normed), self.heads)
        if self.norms_heads:
            query = self.query_norm(query)
        query = rotate(query, angles) * self.scale
        output = self.to_output(
            join_heads(self.gather(query, source, bias, randomness.fold_in(key, 0)))
        )
        return randomness.dropout(output, self.output_dropout, randomness.fold_in(key, 1))

    def gather(self, query: Tensor, source: Any, bias: Tensor | None, key: Any) -> Tensor:
        """Return each head's mixture of the values."""
        if (group := self.heads // self.key_heads) > 1:
            source = [ops.repeat(part, group, axis=1) for part in source]
        keys, values = source
        is_plain = bias is None and not (self.dropout and key is not None)
        if is_plain and self.for_cpu and backends.is_one_jax_device() and query.shape[2] > _FEW:
            return attend_by_head(query, keys, values)
        return attend(query, keys, values, bias, self.dropout, key)
