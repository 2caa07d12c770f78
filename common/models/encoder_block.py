"""The transformer block of BERT's family and of wav2vec2."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from common import weights
from common.models import attention, blocks, layers, randomness

Tensor = Any


class Adapter(keras.layers.Layer):
    """A narrow network, with which MMS fits a shared block to one language."""

    def __init__(self, width: int, inner_width: int, for_cpu: bool) -> None:
        super().__init__(name="adapter")
        with keras.name_scope(self.name):
            self.norm = layers.layer_norm(width, 1e-5, "norm")  # Whatever the config's epsilon.
            self.narrow = layers.dense(width, inner_width, "narrow", for_cpu=for_cpu)
            self.widen = layers.dense(inner_width, width, "widen", for_cpu=for_cpu)
        self.built = True

    def call(self, hidden: Tensor) -> Tensor:
        """Return what to add to the block's result."""
        return self.widen(ops.relu(self.narrow(self.norm(hidden))))


class EncoderBlock(blocks.RematBlock):
    """Self-attention and a feed-forward network, with norms before or after each.

    Args:
        drops_attended: Whether attention's result gets the `hidden_dropout` too.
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
        drops_attended: bool = True,
        adapter_width: int = 0,
    ) -> None:
        # Without autocast, the attention bias stays in float32.
        super().__init__(name, saves_only_dense=not for_cpu, autocast=False)
        self.heads, self.scale, self.pre_norm = heads, (width // heads) ** -0.5, pre_norm
        self.hidden_dropout = hidden_dropout
        self.attended_dropout = hidden_dropout if drops_attended else 0.0
        self.attention_dropout = attention_dropout
        self.activation_dropout = activation_dropout
        self.activation = layers.activation(activation_name)
        linear = partial(layers.dense, for_cpu=for_cpu)
        with keras.name_scope(name):
            self.to_query = linear(width, width, "query")
            self.to_keys = linear(width, width, "keys")
            self.to_values = linear(width, width, "values")
            self.attention_output = linear(width, width, "attention_output")
            self.attention_norm = layers.layer_norm(width, epsilon, "attention_norm")
            self.expand = linear(width, inner_width, "expand")
            self.contract = linear(inner_width, width, "contract")
            self.feed_forward_norm = layers.layer_norm(width, epsilon, "feed_forward_norm")
            self.adapter = Adapter(width, adapter_width, for_cpu) if adapter_width else None
        self.built = True

    def call(
        self, hidden: Tensor, bias: Tensor, key: Tensor | None = None, first_only: bool = False
    ) -> Tensor:
        """Map `(batch, positions, width)` to the same shape, or to its first position alone."""
        wanted = slice(1 if first_only else None)
        if self.pre_norm:
            attended = self._attend(self.attention_norm(hidden), wanted, bias, key)
            hidden = hidden[:, wanted] + attended
            hidden = hidden + self._feed_forward(self.feed_forward_norm(hidden), key)
            return hidden if self.adapter is None else hidden + self.adapter(hidden)
        hidden = self.attention_norm(hidden[:, wanted] + self._attend(hidden, wanted, bias, key))
        return self.feed_forward_norm(hidden + self._feed_forward(hidden, key))

    def _attend(self, hidden: Tensor, wanted: slice, bias: Tensor, key: Tensor | None) -> Tensor:
        keys = self.to_keys(hidden)
        # A softmax ignores whatever all keys share. Left in, that part gives wav2vec2's last
        # block such large scores that rounding them makes its logits ten times less exact.
        keys = keys - keys[:, :1]
        mixed = attention.attend(
            attention.split_heads(self.to_query(hidden[:, wanted]) * self.scale, self.heads),
            attention.split_heads(keys, self.heads),
            attention.split_heads(self.to_values(hidden), self.heads),
            bias,
            self.attention_dropout,
            randomness.fold_in(key, 0),
        )
        output = self.attention_output(attention.join_heads(mixed))
        return randomness.dropout(output, self.attended_dropout, randomness.fold_in(key, 1))

    def _feed_forward(self, hidden: Tensor, key: Tensor | None) -> Tensor:
        inner = self.activation(self.expand(hidden))
        inner = randomness.dropout(inner, self.activation_dropout, randomness.fold_in(key, 2))
        output = self.contract(inner)
        return randomness.dropout(output, self.hidden_dropout, randomness.fold_in(key, 3))

    def weight_links(self, name: str, parts: Sequence[str], std: float) -> list[weights.Link]:
        """Link it, given the checkpoint's names for its eight parts, in order of use."""
        query, keys, values, output, attention_norm, expand, contract, last_norm = parts
        return [
            *weights.dense(f"{name}.{query}", self.to_query, std),
            *weights.dense(f"{name}.{keys}", self.to_keys, std),
            *weights.dense(f"{name}.{values}", self.to_values, std),
            *weights.dense(f"{name}.{output}", self.attention_output, std),
            *weights.norm(f"{name}.{attention_norm}", self.attention_norm),
            *weights.dense(f"{name}.{expand}", self.expand, std),
            *weights.dense(f"{name}.{contract}", self.contract, std),
            *weights.norm(f"{name}.{last_norm}", self.feed_forward_norm),
        ]
