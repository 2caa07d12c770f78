"""RoBERTa with a classification head. XLM-RoBERTa is the same model with other tokens."""

from typing import Any

from keras import ops

from common import layers, randomness, steps, training

Tensor = Any


class RobertaClassifier(steps.Model):
    """Scores each class from the vector of a text's first token.

    Inputs are a dict of int32 `tokens` `(batch, length)` and `num_tokens` `(batch,)`. The
    output is float32 `(batch, classes)`. Targets and their weights are `(batch, 1)`.

    Args:
        config: A `transformers.RobertaConfig` or `XLMRobertaConfig`.
        seed: Seeds dropout.
    """

    padded = "tokens", "num_tokens"

    def __init__(self, config: Any, seed: int = 0) -> None:
        super().__init__(name="roberta")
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
                first_only=index == config.num_hidden_layers - 1,
            )
            for index in range(config.num_hidden_layers)
        ]
        self.pooler = layers.dense(width, width, "pooler")
        self.head = layers.dense(width, config.num_labels, "head", dtype="float32")
        self.keys = randomness.KeySource(seed)
        self.batch_loss = training.BatchLoss()
        self.built = True

    def call(self, inputs: dict[str, Tensor], training: bool = False) -> Tensor:
        """Return the logits."""
        config, key, tokens = self.config, self.keys.draw(training, inputs), inputs["tokens"]
        real = layers.length_mask(inputs["num_tokens"], ops.shape(tokens)[1])
        counted = ops.cast(ops.logical_and(real, tokens != config.pad_token_id), "int32")
        places = ops.cumsum(counted, axis=1) * counted + config.pad_token_id
        hidden = self.words(tokens) + self.segments(ops.zeros((1, 1), "int32"))
        hidden = self.embedding_norm(hidden + self.positions(places))
        hidden = randomness.dropout(hidden, config.hidden_dropout_prob, randomness.fold(key, 0))

        bias = layers.attention_bias(real[:, None, None, :])
        for index, block in enumerate(self.blocks):
            hidden = block.run(hidden, bias, key=randomness.fold(key, 3 + index))

        rate = config.classifier_dropout
        rate = config.hidden_dropout_prob if rate is None else rate
        first = randomness.dropout(hidden[:, 0], rate, randomness.fold(key, 1))
        pooled = ops.tanh(self.pooler(first))
        return self.head(randomness.dropout(pooled, rate, randomness.fold(key, 2)))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """Return the loss per row."""
        return self.batch_loss.record_cross_entropy(y_pred[:, None], y, sample_weight)
