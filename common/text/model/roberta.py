"""RoBERTa with a classification head. XLM-RoBERTa is the same model with other tokens."""

from typing import Any

from keras import ops

from common import weights
from common.models import layers, losses, randomness, steps
from common.weights import Link

Tensor = Any
_BLOCK_PARTS = (
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)


class RobertaClassifier(steps.Model):
    """Scores each class from the vector of a text's first token.

    Inputs are a dict of int32 `tokens` `(batch, length)` and `num_tokens` `(batch,)`. The
    output is float32 `(batch, classes)`. Targets and their weights are `(batch, 1)`.

    Args:
        config: A `transformers.RobertaConfig` or `XLMRobertaConfig`.
        seed: Seeds the first weights and dropout.
        initialise: False leaves the weights at zero or one, for `weights.load` to fill.
        for_cpu: Compute the same function in the form that is fast on a CPU.

    Example:
        Two texts, the second of them padded, and three classes.

        >>> import numpy as np, transformers
        >>> config = transformers.RobertaConfig(
        ...     vocab_size=20, hidden_size=24, num_hidden_layers=1, num_labels=3
        ... )
        >>> tokens = np.int32([[0, 7, 9, 2], [0, 5, 2, 1]])
        >>> model = RobertaClassifier(config)
        >>> tuple(model({"tokens": tokens, "num_tokens": np.int32([4, 3])}).shape)
        (2, 3)
    """

    padded = "tokens", "num_tokens"

    def __init__(
        self, config: Any, seed: int = 0, *, initialise: bool = True, for_cpu: bool = False
    ) -> None:
        super().__init__("roberta", for_cpu=for_cpu)
        self.config, width = config, config.hidden_size
        self.words = layers.Embedding(config.vocab_size, width, "words")
        self.positions = layers.Embedding(config.max_position_embeddings, width, "positions")
        self.segments = layers.Embedding(config.type_vocab_size, width, "segments")
        self.embedding_norm = layers.layer_norm(width, config.layer_norm_eps, "embedding_norm")
        self.blocks = [
            layers.EncoderBlock(
                width=width,
                heads=config.num_attention_heads,
                inner_width=config.intermediate_size,
                activation_name=config.hidden_act,
                epsilon=config.layer_norm_eps,
                pre_norm=False,
                hidden_dropout=config.hidden_dropout_prob,
                attention_dropout=config.attention_probs_dropout_prob,
                activation_dropout=0.0,
                name=f"block_{index}",
                for_cpu=for_cpu,
                first_only=index == config.num_hidden_layers - 1,
            )
            for index in range(config.num_hidden_layers)
        ]
        self.pooler = layers.dense(width, width, "pooler", for_cpu=for_cpu)
        self.head = layers.dense(width, config.num_labels, "head", for_cpu=for_cpu, dtype="float32")
        self.keys = randomness.KeySource(seed)
        self.built = True
        if initialise:
            weights.initialise(self.weight_links(), seed)

    def call(self, inputs: dict[str, Tensor], training: bool = False) -> Tensor:
        """Return the logits."""
        config, key, tokens = self.config, self.keys.draw(training, inputs), inputs["tokens"]
        real = layers.length_mask(inputs["num_tokens"], ops.shape(tokens)[1])
        counted = ops.cast(ops.logical_and(real, tokens != config.pad_token_id), "int32")
        places = ops.cumsum(counted, axis=1) * counted + config.pad_token_id
        hidden = self.words(tokens) + self.segments(ops.zeros((1, 1), "int32"))
        hidden = self.embedding_norm(hidden + self.positions(places))
        hidden = randomness.dropout(hidden, config.hidden_dropout_prob, randomness.fold_in(key, 0))

        bias = layers.attention_bias(real[:, None, None, :])
        for index, block in enumerate(self.blocks):
            hidden = block.run(hidden, bias, key=randomness.fold_in(key, 3 + index))

        rate = config.classifier_dropout
        rate = config.hidden_dropout_prob if rate is None else rate
        first = randomness.dropout(hidden[:, 0], rate, randomness.fold_in(key, 1))
        pooled = ops.tanh(self.pooler(first))
        return self.head(randomness.dropout(pooled, rate, randomness.fold_in(key, 2)))

    def unweighted_losses(self, inputs: Any, targets: Tensor, outputs: Tensor) -> Tensor:
        """Return each row's cross-entropy."""
        return losses.cross_entropy(outputs[:, None], targets)

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        std, name = self.config.initializer_range, "roberta.embeddings"
        found = [
            Link(f"{name}.word_embeddings.weight", self.words.table, std=std),
            Link(f"{name}.position_embeddings.weight", self.positions.table, std=std),
            Link(f"{name}.token_type_embeddings.weight", self.segments.table, std=std),
            *weights.norm(f"{name}.LayerNorm", self.embedding_norm),
        ]
        for index, block in enumerate(self.blocks):
            found += weights.block(f"roberta.encoder.layer.{index}", block, _BLOCK_PARTS, std)
        found += weights.dense("classifier.dense", self.pooler, std)
        return found + weights.dense("classifier.out_proj", self.head, std)
