"""The layers that the models share: dense, embedding, normalising and feed-forward.

Layers are built at once and filled with zeros or ones. `common.weights` gives them
their values, from a checkpoint or from NumPy's generator, which no backend changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from common.models import keras_internals, randomness, shortcuts

Tensor = Any
Norm = Callable[[int, str], keras.layers.Layer]  # Makes a built norm, from its width and name.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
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
    return ACTIVATIONS[name]


class Dense(keras.layers.Dense):
    """Keras's dense layer and its LoRA, without a gradient of the kernel's size.

    Args:
        storage: The kernel's dtype. Only a frozen one may have fewer than 32 bits.
    """

    def __init__(self, units: int, *, storage: str = "float32", **options: Any) -> None:
        super().__init__(units, **options)
        self.storage = storage

    def add_weight(self, *arguments: Any, **options: Any) -> keras.Variable:
        """Make a variable as Keras does, but the kernel in its `storage`."""
        if options.get("name") == "kernel":
            options["dtype"] = self.storage
        return super().add_weight(*arguments, **options)

    def call(self, inputs: Tensor) -> Tensor:
        """Return `x W + (x A) B`. Keras would first form `W + A B`, and differentiate that."""
        if not self.lora_enabled:
            return super().call(inputs)
        narrow = ops.matmul(inputs, self.lora_kernel_a) * (self.lora_alpha / self.lora_rank)
        outputs = ops.matmul(inputs, self.base_kernel)
        outputs += ops.matmul(narrow, self.lora_kernel_b)
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    @property
    def base_kernel(self) -> keras.Variable:
        """The kernel's variable, without any update."""
        return keras_internals.own_kernel(self)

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


class RMSNorm(keras.layers.Layer):
    """Scales to a root mean square of 1, in float32. There is no centring and no offset."""

    beta: keras.Variable | None = None

    def __init__(self, width: int, name: str, *, epsilon: float) -> None:
        super().__init__(name=name)
        self.epsilon = epsilon
        self.gamma = self.add_weight((width,), "ones", name="gamma", autocast=False)
        self.built = True

    def call(self, hidden: Tensor) -> Tensor:
        """Normalise the last axis."""
        values = ops.cast(hidden, "float32")
        scale = ops.rsqrt(ops.mean(ops.square(values), axis=-1, keepdims=True) + self.epsilon)
        return ops.cast(values * scale * self.gamma, hidden.dtype)


class FeedForward(keras.layers.Layer):
    """A block's feed-forward network, with the norm that comes before it.

    Args:
        gating: What multiplies the activations: nothing, a `separate` layer's result, or the
            second half of a `fused` layer's.
        dense_options: For each dense layer.
    """

    def __init__(
        self,
        norm: Norm,
        *,
        width: int,
        inner_width: int,
        activation_name: str,
        gating: Literal["none", "separate", "fused"],
        inner_dropout: float = 0.0,
        output_dropout: float = 0.0,
        **dense_options: Any,
    ) -> None:
        super().__init__(name="feed_forward")
        self.activation, self.gating = activation(activation_name), gating
        self.inner_dropout, self.output_dropout = inner_dropout, output_dropout
        linear: Callable[..., Dense] = partial(dense, **dense_options)
        with keras.name_scope(self.name):
            self.norm = norm(width, "norm")
            self.expand = linear(width, inner_width * (2 if gating == "fused" else 1), "expand")
            if gating == "separate":
                self.gate = linear(width, inner_width, "gate")
            self.contract = linear(inner_width, width, "contract")
        self.built = True

    def call(self, hidden: Tensor, key: randomness.Key | None = None) -> Tensor:
        """Return what to add to the hidden state."""
        normed = self.norm(hidden)
        if self.gating == "fused":
            inner, gate = ops.split(self.expand(normed), 2, axis=-1)
            inner = self.activation(inner) * gate
        else:
            inner = self.activation(self.expand(normed))
            if self.gating == "separate":
                inner = inner * self.gate(normed)
        inner = randomness.dropout(inner, self.inner_dropout, randomness.fold_in(key, 0))
        output = self.contract(inner)
        return randomness.dropout(output, self.output_dropout, randomness.fold_in(key, 1))


def length_mask(lengths: Tensor, size: Tensor | int) -> Tensor:
    """Return booleans `(batch, size)` that are true for each row's first `lengths` places."""
    return ops.arange(size, dtype="int32")[None, :] < lengths[:, None]


class Embedding(keras.layers.Layer):
    """Looks up rows. Unlike Keras's, it has dense gradients on TensorFlow too.

    Attributes:
        update: What is added to the rows of new tokens, so that they learn in a frozen table.
        stand_in: What looks rows up while a `shortcuts.Lookup` is probed.
    """

    stand_in: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self,
        rows: int,
        width: int,
        name: str,
        new_tokens: range = range(0),
        *,
        storage: str = "float32",
    ) -> None:
        super().__init__(name=name, dtype="float32")
        self.table = self.add_weight((rows, width), "zeros", storage, name="table")
        self.first_new, self.update = new_tokens.start, None
        if new_tokens:
            self.update = self.add_weight((len(new_tokens), width), "zeros", name="new_rows")
        self.built = True

    def call(self, ids: Tensor) -> Tensor:
        """Add an axis of size `width` to `ids`."""
        # Without the product, TensorFlow's gradient lists a repeated row twice, and the
        # norm that clipping sees is wrong.
        rows = self.stand_in(ids) if self.stand_in else ops.take(self.table * 1.0, ids, axis=0)
        if self.update is None:
            return rows
        places = ops.clip(ids - self.first_new + 1, 0, self.update.shape[0] + 1)
        return rows + ops.take(ops.pad(self.update, [(1, 1), (0, 0)]), places, axis=0)

    def scores(self, hidden: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Return the product of float32 `(batch, positions, width)` with every row.

        Args:
            wanted: On JAX, booleans `(batch, positions)`. The other positions may get zeros.
        """
        if wanted is None or np.prod(self.table.shape) < shortcuts.LARGE_TABLE:
            logits = ops.einsum("btd,vd->btv", hidden, self.table)
        else:
            logits = shortcuts.wanted_scores(hidden, ops.convert_to_tensor(self.table), wanted)
        if self.update is None:
            return logits
        after = self.table.shape[0] - self.first_new - self.update.shape[0]
        added = ops.einsum("btd,vd->btv", hidden, self.update)
        return logits + ops.pad(added, [(0, 0), (0, 0), (self.first_new, after)])

    def merged(self, table: np.ndarray) -> np.ndarray:
        """Return the frozen `table` with its update."""
        assert self.update is not None
        table = table.copy()
        table[self.first_new :][: self.update.shape[0]] += self.update.numpy()
        return table
