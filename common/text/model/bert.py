"""BERT with a classification head. MuRIL and MiniLM are this model too."""

from typing import Any, ClassVar

from keras import ops

from common import weights
from common.models import layers, randomness
from common.models.architecture import Supported
from common.models.encoder_block import EncoderBlock
from common.text.model import classifier
from common.weights import Link

Tensor = Any
BLOCK_PARTS = (
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)


class BertClassifier(classifier.Classifier):
    """Takes a `transformers.BertConfig`. See `Classifier` for the rest."""

    model_types: ClassVar = {"bert": "BertForSequenceClassification"}
    supported: ClassVar[Supported] = {
        "hidden_act": [*layers.ACTIVATIONS],
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
        "is_causal": [False],
        "add_cross_attention": [False],
    }
    dropouts = "hidden_dropout_prob", "attention_probs_dropout_prob"
    prefix = "bert"
    may_be_new: ClassVar[tuple[str, ...]] = "classifier.*", "bert.pooler.*"
    left_out: ClassVar = {**classifier.Classifier.left_out, "cls.*": "used only in pretraining"}

    @classmethod
    def set_dropout(cls, config: Any, rate: float) -> None:
        """Give every dropout layer one rate. With none of its own, the head takes the others'."""
        super().set_dropout(config, rate)
        for name in config.to_dict().keys() & {"classifier_dropout", "cls_dropout"}:
            setattr(config, name, None)

    @classmethod
    def has_segments(cls, config: Any) -> bool:
        """Return whether the model reads `SECOND_TEXT`."""
        return config.type_vocab_size > 1

    def add_encoder(self) -> None:
        """Make the embeddings and the blocks."""
        self.add_bert_layers(self.config.hidden_size)

    def encode(self, tokens: Tensor, real: Tensor, key: Any, first_only: bool = False) -> Tensor:
        """Return each token's vector."""
        return self.run_blocks(self.embed(tokens, key), real, key, first_only)

    def embed(self, tokens: Tensor, key: randomness.Key | None) -> Tensor:
        """Add up each token's word, segment and position."""
        words, segments = tokens % classifier.SECOND_TEXT, tokens // classifier.SECOND_TEXT
        hidden = self.words(words) + self.segments(segments) + self.positions(self.places(tokens))
        rate = self.config.hidden_dropout_prob
        return randomness.dropout(self.embedding_norm(hidden), rate, randomness.fold_in(key, 0))

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits."""
        return self.head(self.head_dropout(ops.tanh(self.pooler(pooled)), key, 2))

    def weight_links(self) -> list[Link]:
        """Return a link for every weight."""
        std = self.config.initializer_range
        pooler = weights.dense("bert.pooler.dense", self.pooler, std)
        return [*self.bert_links(), *pooler, *weights.dense(self.head_name, self.head, std)]

    def block_options(self) -> dict[str, Any]:
        """Return the arguments that all the blocks have."""
        config = self.config
        return {
            "width": config.hidden_size,
            "heads": config.num_attention_heads,
            "inner_width": config.intermediate_size,
            "activation_name": config.hidden_act,
            "epsilon": config.layer_norm_eps,
            "pre_norm": False,
            "hidden_dropout": config.hidden_dropout_prob,
            "attention_dropout": config.attention_probs_dropout_prob,
            "activation_dropout": 0.0,
            "for_cpu": self.for_cpu,
        }

    def add_bert_layers(self, embedding_size: int) -> None:
        """Make the embeddings and blocks that BERT, RoBERTa and ELECTRA have alike."""
        config, width, count = self.config, embedding_size, self.config.num_hidden_layers
        self.words = layers.Embedding(config.vocab_size, width, "words")
        self.positions = layers.Embedding(config.max_position_embeddings, width, "positions")
        self.segments = layers.Embedding(config.type_vocab_size, width, "segments")
        self.embedding_norm = layers.layer_norm(width, config.layer_norm_eps, "embedding_norm")
        self.blocks = [
            EncoderBlock(**self.block_options(), name=f"block_{index}") for index in range(count)
        ]

    def embedding_links(self) -> list[Link]:
        """Link the layers that `embed` uses."""
        std, name = self.config.initializer_range, f"{self.prefix}.embeddings"
        return [
            Link(f"{name}.word_embeddings.weight", self.words.table, std=std),
            Link(f"{name}.position_embeddings.weight", self.positions.table, std=std),
            Link(f"{name}.token_type_embeddings.weight", self.segments.table, std=std),
            *weights.norm(f"{name}.LayerNorm", self.embedding_norm),
        ]

    def bert_links(self) -> list[Link]:
        """Link the layers of `add_bert_layers`."""
        std, links = self.config.initializer_range, self.embedding_links()
        for index, block in enumerate(self.blocks):
            links += block.weight_links(f"{self.prefix}.encoder.layer.{index}", BLOCK_PARTS, std)
        return links

    def head_dropout(self, values: Tensor, key: randomness.Key | None, use: int) -> Tensor:
        """Drop out at the head's rate, which is the hidden layers' unless it has its own."""
        rate = self.config.classifier_dropout
        rate = self.config.hidden_dropout_prob if rate is None else rate
        return randomness.dropout(values, rate, randomness.fold_in(key, use))
