"""ModernBERT with a classification head. mmBERT is this model too.

Positions are rotary. Most blocks see only nearby tokens, and turn them by other angles than the
blocks that see the whole text.
"""

from typing import Any, ClassVar

import keras
from keras import ops

from common import weights
from common.models import architecture, attention, blocks, layers, randomness
from common.text.model import classifier
from common.weights import Link

Tensor = Any
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"  # The `layer_types` of a config.


class CentredNorm(layers.RMSNorm):
    """A layer norm that centres before it squares, unlike Keras's.

    A few of this model's features are thousands of times the others. This way, rounding moves its
    gradients half as far.
    """

    def __init__(self, config: Any, name: str) -> None:
        super().__init__(config.hidden_size, name, epsilon=config.norm_eps)
        if config.norm_bias:
            self.beta = self.add_weight((config.hidden_size,), "zeros", name="beta")

    def call(self, hidden: Tensor) -> Tensor:
        """Normalise the last axis."""
        values = ops.cast(hidden, "float32")
        normed = super().call(values - ops.mean(values, axis=-1, keepdims=True))
        normed = ops.cast(normed, hidden.dtype)
        return normed if self.beta is None else normed + self.beta


class ModernBertBlock(blocks.RematBlock):
    """Self-attention and a gated feed-forward network, each after a norm."""

    def __init__(self, config: Any, index: int, for_cpu: bool) -> None:
        super().__init__(f"block_{index}", saves_only_dense=not for_cpu, autocast=False)
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.scale, self.dropout = (width // self.heads) ** -0.5, config.attention_dropout
        options = {"use_bias": config.attention_bias, "for_cpu": for_cpu}
        with keras.name_scope(self.name):
            # The embeddings have just been through a norm of their own.
            self.attention_norm = CentredNorm(config, "attention_norm") if index else None
            self.to_heads = layers.dense(width, 3 * width, "query_keys_values", **options)
            self.attention_output = layers.dense(width, width, "attention_output", **options)
            self.feed_forward = layers.FeedForward(
                lambda _, name: CentredNorm(config, name),
                width=width,
                inner_width=config.intermediate_size,
                activation_name=config.hidden_activation,
                gating="fused",
                inner_dropout=config.mlp_dropout,
                use_bias=config.mlp_bias,
                for_cpu=for_cpu,
            )
        self.built = True

    def call(self, hidden: Tensor, bias: Tensor, angles: Tensor, key: Any = None) -> Tensor:
        """Map `(batch, positions, width)` to the same shape."""
        normed = hidden if self.attention_norm is None else self.attention_norm(hidden)
        query, keys, values = (
            attention.split_heads(part, self.heads)
            for part in ops.split(self.to_heads(normed), 3, axis=-1)
        )
        query, keys = attention.rotate(query, angles) * self.scale, attention.rotate(keys, angles)
        mixed = attention.attend(
            query, keys, values, bias, self.dropout, randomness.fold_in(key, 0)
        )
        output = self.attention_output(attention.join_heads(mixed))
        hidden += randomness.dropout(output, self.dropout, randomness.fold_in(key, 1))
        return hidden + self.feed_forward(hidden, key=randomness.fold_in(key, 2))

    def weight_links(self, name: str, std: float, output_std: float) -> list[Link]:
        """Link it to the checkpoint's layer of this `name`."""
        links = [
            *weights.dense(f"{name}.attn.Wqkv", self.to_heads, std),
            *weights.dense(f"{name}.attn.Wo", self.attention_output, output_std),
            *weights.norm(f"{name}.mlp_norm", self.feed_forward.norm),
            *weights.dense(f"{name}.mlp.Wi", self.feed_forward.expand, std),
            *weights.dense(f"{name}.mlp.Wo", self.feed_forward.contract, output_std),
        ]
        if self.attention_norm is not None:
            links += weights.norm(f"{name}.attn_norm", self.attention_norm)
        return links


class ModernBertClassifier(classifier.Classifier):
    """Takes a `transformers.ModernBertConfig`. See `Classifier` for the rest."""

    model_types: ClassVar = {"modernbert": "ModernBertForSequenceClassification"}
    supported: ClassVar = {
        **dict.fromkeys(("hidden_activation", "classifier_activation"), (*layers.ACTIVATIONS,)),
        "classifier_pooling": ["cls", "mean"],
        "is_causal": [False],
        "causal_mask": [False],
    }
    dropouts = tuple(f"{name}_dropout" for name in ("embedding", "attention", "mlp", "classifier"))
    prefix = "model"
    may_be_new = "classifier.*", "head.*"
    left_out: ClassVar = {"decoder.*": "used only in pretraining"}

    @classmethod
    def refused_settings(cls, config: Any) -> dict[str, Any]:
        """Also refuse rotary positions that are scaled."""
        refused = super().refused_settings(config)
        for layer_type in config.layer_types:
            rope = config.rope_parameters[layer_type]
            refused |= architecture.unsupported(rope, {"rope_type": ["default"]})
        return refused

    def add_encoder(self) -> None:
        """Make the embeddings and the blocks."""
        config = self.config
        self.words = layers.Embedding(config.vocab_size, config.hidden_size, "words")
        self.embedding_norm = CentredNorm(config, "embedding_norm")
        self.blocks = [
            ModernBertBlock(config, index, self.for_cpu)
            for index in range(config.num_hidden_layers)
        ]
        self.final_norm = CentredNorm(config, "final_norm")

    def add_head(self) -> None:
        """Make the head, and the dense layer and norm that pretraining also had before its own."""
        config, width = self.config, self.config.hidden_size
        self.pooler = layers.dense(
            width, width, "pooler", use_bias=config.classifier_bias, for_cpu=self.for_cpu
        )
        self.pooler_norm = CentredNorm(config, "pooler_norm")
        self.head = classifier.Head(width, config.num_labels)

    def encode(self, tokens: Tensor, real: Tensor, key: Any, first_only: bool = False) -> Tensor:
        """Return each token's vector."""
        config, length = self.config, ops.shape(tokens)[1]
        is_near = ops.abs(attention.offsets(length)) <= config.local_attention // 2
        visible = {_GLOBAL: real[:, None, None, :]}
        visible[_LOCAL] = ops.logical_and(visible[_GLOBAL], is_near)
        head_size, context = config.hidden_size // config.num_attention_heads, {}
        for layer_type in dict.fromkeys(config.layer_types):
            base = config.rope_parameters[layer_type]["rope_theta"]
            angles = attention.rotary_angles(attention.rotary_frequencies(head_size, base), length)
            context[layer_type] = attention.bias_of(visible[layer_type]), angles

        hidden = self.embedding_norm(self.words(tokens))
        hidden = randomness.dropout(hidden, config.embedding_dropout, randomness.fold_in(key, 0))
        for index, block in enumerate(self.blocks):
            bias, angles = context[config.layer_types[index]]
            hidden = block.run(hidden, bias, angles, key=randomness.fold_in(key, 2 + index))
        return self.final_norm(hidden)

    def pool(self, hidden: Tensor, real: Tensor) -> Tensor:
        """Return the first token's vector, or as the published models do, the mean of all."""
        if self.config.classifier_pooling == "cls":
            return hidden[:, 0]
        counted = ops.cast(real, "float32")[..., None]
        total = ops.sum(ops.cast(hidden, "float32") * counted, axis=1)
        return total / ops.maximum(ops.sum(counted, axis=1), 1)

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits."""
        hidden = layers.activation(self.config.classifier_activation)(self.pooler(pooled))
        hidden, rate = self.pooler_norm(hidden), self.config.classifier_dropout
        return self.head(randomness.dropout(hidden, rate, randomness.fold_in(key, 1)))

    def unfrozen_weights(self) -> list[keras.Variable]:
        """Return those of the head, and of the two layers before it."""
        return [*super().unfrozen_weights(), *self.pooler_norm.weights]

    def exported_settings(self) -> dict[str, Any]:
        """Give the two bases the names that transformers 4 reads."""
        ropes = self.config.rope_parameters
        names = {"global_rope_theta": _GLOBAL, "local_rope_theta": _LOCAL}
        return {name: ropes[layer_type]["rope_theta"] for name, layer_type in names.items()}

    def weight_links(self) -> list[Link]:
        """Return a link for every weight, with the spreads of ModernBERT's own initialisation."""
        config, std = self.config, self.config.initializer_range
        output_std = std / (2 * config.num_hidden_layers) ** 0.5
        links = [
            Link("model.embeddings.tok_embeddings.weight", self.words.table, std=std),
            *weights.norm("model.embeddings.norm", self.embedding_norm),
        ]
        for index, block in enumerate(self.blocks):
            links += block.weight_links(f"model.layers.{index}", std, output_std)
        return [
            *links,
            *weights.norm("model.final_norm", self.final_norm),
            *weights.dense("head.dense", self.pooler, output_std),
            *weights.norm("head.norm", self.pooler_norm),
            *weights.dense(self.head_name, self.head, config.hidden_size**-0.5),
        ]
