"""DistilBERT with a classification head: half of BERT's blocks, and no segments."""

from typing import Any, ClassVar

from keras import ops

from common import weights
from common.models import layers, randomness
from common.models.encoder_block import EncoderBlock
from common.text.model import classifier
from common.weights import Link

Tensor = Any
_EPSILON = 1e-12  # Its config has no such setting.
_BLOCK_PARTS = (
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


class DistilBertClassifier(classifier.Classifier):
    """Takes a `transformers.DistilBertConfig`. See `Classifier` for the rest."""

    model_types: ClassVar = {"distilbert": "DistilBertForSequenceClassification"}
    supported: ClassVar = {"activation": [*layers.ACTIVATIONS], "is_causal": [False]}
    dropouts = "dropout", "attention_dropout", "seq_classif_dropout"
    prefix = "distilbert"
    may_be_new = "classifier.*", "pre_classifier.*"
    left_out: ClassVar = {**classifier.Classifier.left_out, "vocab_*": "used only in pretraining"}

    def add_encoder(self) -> None:
        """Make the embeddings and the blocks."""
        config, width = self.config, self.config.dim
        self.words = layers.Embedding(config.vocab_size, width, "words")
        self.positions = layers.Embedding(config.max_position_embeddings, width, "positions")
        self.embedding_norm = layers.layer_norm(width, _EPSILON, "embedding_norm")
        self.blocks = [
            EncoderBlock(
                width=width,
                heads=config.n_heads,
                inner_width=config.hidden_dim,
                activation_name=config.activation,
                epsilon=_EPSILON,
                pre_norm=False,
                hidden_dropout=config.dropout,
                attention_dropout=config.attention_dropout,
                activation_dropout=0.0,
                drops_attended=False,
                name=f"block_{index}",
                for_cpu=self.for_cpu,
            )
            for index in range(config.n_layers)
        ]

    def encode(self, tokens: Tensor, real: Tensor, key: Any, first_only: bool = False) -> Tensor:
        """Return each token's vector."""
        hidden = self.embedding_norm(self.words(tokens) + self.positions(self.places(tokens)))
        hidden = randomness.dropout(hidden, self.config.dropout, randomness.fold_in(key, 0))
        return self.run_blocks(hidden, real, key, first_only)

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits."""
        hidden, rate = ops.relu(self.pooler(pooled)), self.config.seq_classif_dropout
        return self.head(randomness.dropout(hidden, rate, randomness.fold_in(key, 1)))

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        std, name = self.config.initializer_range, "distilbert.embeddings"
        links = [
            Link(f"{name}.word_embeddings.weight", self.words.table, std=std),
            Link(f"{name}.position_embeddings.weight", self.positions.table, std=std),
            *weights.norm(f"{name}.LayerNorm", self.embedding_norm),
        ]
        for index, block in enumerate(self.blocks):
            links += block.weight_links(f"distilbert.transformer.layer.{index}", _BLOCK_PARTS, std)
        links += weights.dense("pre_classifier", self.pooler, std)
        return links + weights.dense(self.head_name, self.head, std)
