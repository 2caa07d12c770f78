"""DeBERTa-v2 and v3 with a classification head, in the form that every published one has.

No position is added to a token. Attention instead scores three pairs: a query with a key, a query
with the key's distance, and that distance with the key.
"""

from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from common import weights
from common.models import architecture, attention, layers, randomness
from common.models.encoder_block import EncoderBlock
from common.text.model import bert, classifier
from common.weights import Link

Tensor = Any
_PARTS = (
    *(f"attention.self.{name}_proj" for name in ("query", "key", "value")),
    *bert.BLOCK_PARTS[3:],
)


def distance_rows(config: Any) -> np.ndarray:
    """Return the embedding's row for each distance from `-n` to `n`. Longer ones share the ends.

    Near distances have a row each, and far ones share rows on a logarithmic scale.
    """
    reach = getattr(config, "max_relative_positions", -1)
    reach = reach if reach > 0 else config.max_position_embeddings
    span = getattr(config, "position_buckets", -1)
    distances = np.arange(-2 * max(reach, span), 2 * max(reach, span) + 1)
    if span > 0:
        near = span // 2
        ratios = np.maximum(np.abs(distances), near).astype(np.float32) / np.float32(near)
        scaled = np.log(ratios) / np.log(np.float32((reach - 1) / near)) * np.float32(near - 1)
        far = np.sign(distances) * (np.ceil(scaled) + near)
        distances = np.where(np.abs(distances) <= near, distances, far)
    span = span if span > 0 else reach
    return np.clip(distances + span, 0, 2 * span - 1).astype(np.int32)


def _by_position(scores: Tensor) -> Tensor:
    """Turn `(…, n, 2n)` into `(…, n, n)`, whose `[i, j]` is the given `[i, n - 1 - i + j]`.

    Reading the rows back one column narrower moves each a place further than the one above. A
    lookup would do the same, and a TPU is slow at those.
    """
    batch, heads, length, _ = ops.shape(scores)
    narrower = 2 * length - 1
    flat = ops.reshape(scores, (batch, heads, 2 * length * length))[:, :, length - 1 : -1]
    return ops.reshape(flat, (batch, heads, length, narrower))[..., :length]


class DisentangledBlock(EncoderBlock):
    """A block whose attention also reads the embeddings of distances."""

    def call(  # type: ignore[override]
        self, hidden: Tensor, bias: Tensor, distances: Tensor, key: Any = None
    ) -> Tensor:
        """Map `(batch, n, width)` to the same shape, given the distances from `n` down to `-n`."""
        shared = key and randomness.fold_in(key, 4)._replace(rows=None)  # All rows drop the same.
        distances = randomness.dropout(distances, self.hidden_dropout, shared)
        scale = self.scale / 3**0.5

        def split(layer: Any, values: Tensor) -> Tensor:
            return attention.split_heads(layer(values), self.heads)

        query, keys = split(self.to_query, hidden) * scale, split(self.to_keys, hidden)
        as_keys = split(self.to_keys, distances[:, 1:])[0]
        as_queries = split(self.to_query, ops.flip(distances, 1)[:, 1:])[0] * scale
        to_distance = _by_position(ops.einsum("bhqd,hrd->bhqr", query, as_keys))
        from_distance = _by_position(ops.einsum("bhkd,hrd->bhkr", keys, as_queries))
        for scores in (to_distance, ops.swapaxes(from_distance, 2, 3)):
            bias = bias + ops.cast(scores, "float32")

        values, rate = split(self.to_values, hidden), self.attention_dropout
        mixed = attention.attend(query, keys, values, bias, rate, randomness.fold_in(key, 0))
        output = self.attention_output(attention.join_heads(mixed))
        output = randomness.dropout(output, self.hidden_dropout, randomness.fold_in(key, 1))
        hidden = self.attention_norm(hidden + output)
        return self.feed_forward_norm(hidden + self._feed_forward(hidden, key))


class DebertaClassifier(bert.BertClassifier):
    """Takes a `transformers.DebertaV2Config`, as v3 does too. See `Classifier` for the rest."""

    model_types: ClassVar = {"deberta-v2": "DebertaV2ForSequenceClassification"}
    supported: ClassVar = {
        **dict.fromkeys(("hidden_act", "pooler_hidden_act", "conv_act"), (*layers.ACTIVATIONS,)),
        "relative_attention": [True],
        "position_biased_input": [False],
        "type_vocab_size": [0],
        "conv_groups": [1],
    }
    prefix = "deberta"
    may_be_new = "classifier.*", "pooler.*"
    left_out: ClassVar = {
        **classifier.Classifier.left_out,
        **dict.fromkeys(("*_predictions.*", "cls.*", "*._weight"), "used only in pretraining"),
        "deberta.embeddings.position_embeddings.weight": "used only in pretraining",
    }

    @classmethod
    def refused_settings(cls, config: Any) -> dict[str, Any]:
        """Also refuse the forms that transformers builds where a config does not say."""
        given = {name: value for name, value in vars(config).items() if value is not None}
        defaults = {"share_att_key": False, "norm_rel_ebd": "none", "pos_att_type": []}
        published: architecture.Supported = {
            "share_att_key": [True],
            "norm_rel_ebd": ["layer_norm"],
            "pos_att_type": [["c2p", "p2c"], ["p2c", "c2p"]],
            "embedding_size": [config.hidden_size],
            "attention_head_size": [config.hidden_size // config.num_attention_heads],
        }
        refused = architecture.unsupported(defaults | given, published)
        return super().refused_settings(config) | refused

    @classmethod
    def max_tokens(cls, config: Any) -> None:
        """Return None, since only distances count."""

    def add_encoder(self) -> None:
        """Make the embeddings of words and distances, the blocks, and v2's convolution."""
        config, width, epsilon = self.config, self.config.hidden_size, self.config.layer_norm_eps
        self.rows = distance_rows(config)
        self.words = layers.Embedding(config.vocab_size, width, "words")
        self.embedding_norm = layers.layer_norm(width, epsilon, "embedding_norm")
        self.distances = layers.Embedding(int(self.rows[-1]) + 1, width, "distances")
        self.distance_norm = layers.layer_norm(width, epsilon, "distance_norm")
        self.blocks = [
            DisentangledBlock(**self.block_options(), name=f"block_{index}")
            for index in range(config.num_hidden_layers)
        ]
        self.convolution = None
        if (size := getattr(config, "conv_kernel_size", 0)) > 0:
            options = {"padding": "same", "kernel_initializer": "zeros", "name": "convolution"}
            self.convolution = keras.layers.Conv1D(width, size, **options)
            self.convolution.build((None, None, width))
            self.convolution_norm = layers.layer_norm(width, epsilon, "convolution_norm")

    def encode(self, tokens: Tensor, real: Tensor, key: Any, first_only: bool = False) -> Tensor:
        """Return each token's vector."""
        config, length, middle = self.config, ops.shape(tokens)[1], len(self.rows) // 2
        hidden = self.embedding_norm(self.words(tokens))
        hidden = embedded = self._dropout(hidden * ops.cast(real[..., None], hidden.dtype), key, 0)
        apart = ops.clip(length - ops.arange(2 * length + 1, dtype="int32"), -middle, middle)
        distances = self.distance_norm(self.distances(ops.take(self.rows, apart + middle)[None]))

        bias = attention.bias_of(real[:, None, None, :])
        for index, block in enumerate(self.blocks):
            hidden = block.run(hidden, bias, distances, key=randomness.fold_in(key, 4 + index))
            if index == 0 and self.convolution is not None:
                activation = layers.activation(getattr(config, "conv_act", "tanh"))
                nearby = activation(self._dropout(self.convolution(embedded), key, 3))
                hidden = self.convolution_norm(hidden + nearby)
        return hidden

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits."""
        config = self.config
        hidden = self.pooler(self._dropout(pooled, key, 1, config.pooler_dropout))
        hidden = layers.activation(config.pooler_hidden_act)(hidden)
        return self.head(self._dropout(hidden, key, 2, getattr(config, "cls_dropout", None)))

    def _dropout(self, values: Tensor, key: Any, use: int, rate: float | None = None) -> Tensor:
        rate = self.config.hidden_dropout_prob if rate is None else rate
        return randomness.dropout(values, rate, randomness.fold_in(key, use))

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        std, name = self.config.initializer_range, "deberta.encoder"
        links = [
            Link("deberta.embeddings.word_embeddings.weight", self.words.table, std=std),
            *weights.norm("deberta.embeddings.LayerNorm", self.embedding_norm),
            Link(f"{name}.rel_embeddings.weight", self.distances.table, std=std),
            *weights.norm(f"{name}.LayerNorm", self.distance_norm),
        ]
        for index, block in enumerate(self.blocks):
            links += block.weight_links(f"{name}.layer.{index}", _PARTS, std)
        if self.convolution is not None:
            links += [
                Link(f"{name}.conv.conv.weight", self.convolution.kernel, (2, 1, 0), std),
                Link(f"{name}.conv.conv.bias", self.convolution.bias),
                *weights.norm(f"{name}.conv.LayerNorm", self.convolution_norm),
            ]
        links += weights.dense("pooler.dense", self.pooler, std)
        return links + weights.dense(self.head_name, self.head, std)
