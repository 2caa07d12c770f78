"""The transformer parts that the models share.

Layers are built at once and filled with zeros or ones. `common.weights` gives them
their values, from a checkpoint or from NumPy's generator, which no backend changes.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from common.models import keras_internals, randomness, steps

Tensor = Any
# Attention over one position is no mistake: it is how a target of one token begins.
warnings.filterwarnings("ignore", "You are using a softmax over axis")

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    # The exact form, through erf: Keras defaults to an approximation.
    "gelu": lambda x: 0.5 * x * (1 + ops.erf(x * 0.5**0.5)),
    "gelu_new": partial(ops.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate=True),
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
    "tanh": ops.tanh,
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """Return the activation that a transformers config calls `name`."""
    return _ACTIVATIONS[name]


class Dense(keras.layers.Dense):
    """Keras's dense layer and its LoRA, without a gradient of the kernel's size."""

    def call(self, inputs: Tensor) -> Tensor:
        """Return `x W + (x A) B`. Keras would first form `W + A B`, and differentiate that."""
        if not self.lora_enabled:
            return super().call(inputs)
        narrow = ops.matmul(inputs, self.lora_kernel_a) * (self.lora_alpha / self.lora_rank)
        outputs = ops.matmul(inputs, keras_internals.own_kernel(self))
        outputs += ops.matmul(narrow, self.lora_kernel_b)
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    def merged(self, kernel: np.ndarray) -> np.ndarray:
        """Return the frozen `kernel` with its update, in float32."""
        first, second = self.lora_kernel_a.numpy(), self.lora_kernel_b.numpy()
        return kernel + np.float32(self.lora_alpha / self.lora_rank) * (first @ second)

    @property
    def update(self) -> keras.Variable | None:
        """The variable which at zero leaves the kernel as it is, if there is LoRA."""
        return self.lora_kernel_b if self.lora_enabled else None


class _TwoAxisDense(Dense):
    """Given more than two axes, XLA's CPU compiler would copy each gradient into its transpose."""

    def call(self, inputs: Tensor) -> Tensor:
        *others, width = ops.shape(inputs)
        return ops.reshape(super().call(ops.reshape(inputs, (-1, width))), (*others, self.units))


def dense(inputs: int, units: int, name: str, *, for_cpu: bool, **options: Any) -> Dense:
    """Return a built dense layer."""
    kind = _TwoAxisDense if for_cpu else Dense
    layer = kind(units, kernel_initializer="zeros", name=name, **options)
    layer.build((None, inputs))
    return layer


def layer_norm(width: int, epsilon: float, name: str) -> keras.layers.LayerNormalization:
    """Return a built layer norm for `(batch, positions, width)`."""
    layer = keras.layers.LayerNormalization(epsilon=epsilon, name=name)
    layer.build((None, None, width))
    return layer


def length_mask(lengths: Tensor, size: Tensor | int) -> Tensor:
    """Return booleans `(batch, size)` that are true for each row's first `lengths` places."""
    return ops.arange(size, dtype="int32")[None, :] < lengths[:, None]


def attention_bias(visible: Tensor) -> Tensor:
    """Turn booleans into scores to add. Finite, so a row of pure padding gives no NaN."""
    return (ops.cast(visible, "float32") - 1) * 1e9


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor,
    dropout: float = 0.0,
    key: Tensor | None = None,
) -> Tensor:
    """Mix `values` by how well `keys` match `query`, which the caller has scaled.

    Keras's own attention can pick a TPU kernel that ignores `bias`, so this is plain einsum.

    Args:
        query: `(batch, heads, queries, head_size)`, which is the result's shape too.
        keys: `(batch, heads, positions, head_size)`, as is `values`.
        bias: float32, broadcast to `(batch, heads, queries, positions)`.
        key: The dropout key, None outside training.
    """
    scores = ops.cast(ops.einsum("bhqd,bhkd->bhqk", query, keys), "float32") + bias
    probabilities = randomness.dropout(ops.cast(ops.softmax(scores), values.dtype), dropout, key)
    return ops.einsum("bhqk,bhkd->bhqd", probabilities, values)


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


class Adapter(keras.layers.Layer):
    """A narrow network, with which MMS fits a shared block to one language."""

    def __init__(self, width: int, inner_width: int, for_cpu: bool) -> None:
        super().__init__(name="adapter")
        with keras.name_scope(self.name):
            self.norm = layer_norm(width, 1e-5, "norm")  # Whatever the config's epsilon.
            self.narrow = dense(width, inner_width, "narrow", for_cpu=for_cpu)
            self.widen = dense(inner_width, width, "widen", for_cpu=for_cpu)
        self.built = True

    def call(self, hidden: Tensor) -> Tensor:
        """Return what to add to the block's result."""
        return self.widen(ops.relu(self.narrow(self.norm(hidden))))


class EncoderBlock(steps.RematBlock):
    """Self-attention and a feed-forward network, with norms before or after each.

    Args:
        first_only: Work out the first position alone, for a head that reads no other.
        adapter_width: That of an `Adapter` after the feed-forward network, if it is not 0.
    """

    def __init__(
        self,
        *,
        width: int,
        heads: int,
        inner_width: int,
        activation_name: str,
        epsilon: float,
        pre_norm: bool,
        hidden_dropout: float,
        attention_dropout: float,
        activation_dropout: float,
        name: str,
        for_cpu: bool,
        first_only: bool = False,
        adapter_width: int = 0,
    ) -> None:
        # Without autocast, the attention bias stays in float32.
        super().__init__(name, saves_only_dense=not for_cpu, autocast=False)
        self.heads, self.scale, self.pre_norm = heads, (width // heads) ** -0.5, pre_norm
        self.positions = slice(1 if first_only else None)
        self.hidden_dropout = hidden_dropout
        self.attention_dropout = attention_dropout
        self.activation_dropout = activation_dropout
        self.activation = activation(activation_name)
        linear = partial(dense, for_cpu=for_cpu)
        with keras.name_scope(name):
            self.to_query = linear(width, width, "query")
            self.to_keys = linear(width, width, "keys")
            self.to_values = linear(width, width, "values")
            self.attention_output = linear(width, width, "attention_output")
            self.attention_norm = layer_norm(width, epsilon, "attention_norm")
            self.expand = linear(width, inner_width, "expand")
            self.contract = linear(inner_width, width, "contract")
            self.feed_forward_norm = layer_norm(width, epsilon, "feed_forward_norm")
            self.adapter = Adapter(width, adapter_width, for_cpu) if adapter_width else None
        self.built = True

    def call(self, hidden: Tensor, bias: Tensor, key: Tensor | None = None) -> Tensor:
        """Map `(batch, positions, width)` to the same shape, or to its first position."""
        wanted = hidden[:, self.positions]
        if self.pre_norm:
            hidden = wanted + self._attend(self.attention_norm(hidden), bias, key)
            hidden = hidden + self._feed_forward(self.feed_forward_norm(hidden), key)
            return hidden if self.adapter is None else hidden + self.adapter(hidden)
        hidden = self.attention_norm(wanted + self._attend(hidden, bias, key))
        return self.feed_forward_norm(hidden + self._feed_forward(hidden, key))

    def _attend(self, hidden: Tensor, bias: Tensor, key: Tensor | None) -> Tensor:
        keys = self.to_keys(hidden)
        # A softmax ignores whatever all keys share. Left in, that part gives wav2vec2's last
        # block such large scores that rounding them makes its logits ten times less exact.
        keys = keys - keys[:, :1]
        mixed = attend(
            split_heads(self.to_query(hidden[:, self.positions]) * self.scale, self.heads),
            split_heads(keys, self.heads),
            split_heads(self.to_values(hidden), self.heads),
            bias,
            self.attention_dropout,
            randomness.fold_in(key, 0),
        )
        output = self.attention_output(join_heads(mixed))
        return randomness.dropout(output, self.hidden_dropout, randomness.fold_in(key, 1))

    def _feed_forward(self, hidden: Tensor, key: Tensor | None) -> Tensor:
        inner = self.activation(self.expand(hidden))
        inner = randomness.dropout(inner, self.activation_dropout, randomness.fold_in(key, 2))
        output = self.contract(inner)
        return randomness.dropout(output, self.hidden_dropout, randomness.fold_in(key, 3))


class Embedding(keras.layers.Layer):
    """Looks up float32 rows. Unlike Keras's, it has dense gradients on TensorFlow too.

    Attributes:
        update: What is added to the rows of new tokens, so that they learn in a frozen table.
    """

    def __init__(self, rows: int, width: int, name: str, new_tokens: range = range(0)) -> None:
        super().__init__(name=name, dtype="float32")
        self.table = self.add_weight((rows, width), "zeros", name="table")
        self.first_new, self.update = new_tokens.start, None
        if new_tokens:
            self.update = self.add_weight((len(new_tokens), width), "zeros", name="new_rows")
        self.built = True

    def call(self, ids: Tensor) -> Tensor:
        """Add an axis of size `width` to `ids`."""
        # Without the product, TensorFlow's gradient lists a repeated row twice, and the
        # norm that clipping sees is wrong.
        found = ops.take(self.table * 1.0, ids, axis=0)
        if self.update is None:
            return found
        places = ops.clip(ids - self.first_new + 1, 0, self.update.shape[0] + 1)
        return found + ops.take(ops.pad(self.update, [(1, 1), (0, 0)]), places, axis=0)

    def scores(self, hidden: Tensor) -> Tensor:
        """Return the product of float32 `(batch, positions, width)` with every row."""
        found = ops.einsum("btd,vd->btv", hidden, self.table)
        if self.update is None:
            return found
        after = self.table.shape[0] - self.first_new - self.update.shape[0]
        added = ops.einsum("btd,vd->btv", hidden, self.update)
        return found + ops.pad(added, [(0, 0), (0, 0), (self.first_new, after)])

    def merged(self, table: np.ndarray) -> np.ndarray:
        """Return the frozen `table` with its update."""
        assert self.update is not None
        table = table.copy()
        table[self.first_new :][: self.update.shape[0]] += self.update.numpy()
        return table
