"""RoBERTa with a classification head. XLM-RoBERTa is the same model with other tokens."""

from typing import Any, ClassVar

from keras import ops

from common import weights
from common.models import randomness
from common.text.model import bert, classifier

Tensor = Any


class RobertaClassifier(bert.BertClassifier):
    """Takes a `transformers.RobertaConfig` or `XLMRobertaConfig`. See `Classifier` for the rest.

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

    model_types: ClassVar = {
        "roberta": "RobertaForSequenceClassification",
        "xlm-roberta": "XLMRobertaForSequenceClassification",
    }
    tiny: ClassVar = {
        "vocab_size": 384,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
    }
    prefix, head_name, may_be_new = "roberta", "classifier.out_proj", ("classifier.*",)
    left_out: ClassVar = {
        **classifier.Classifier.left_out,
        "lm_head.*": "used only in pretraining",
        "roberta.pooler.*": "the classifier has its own",
    }

    @classmethod
    def max_tokens(cls, config: Any) -> int:
        """Positions are numbered from just past the padding id, so 514 of them hold 512 tokens."""
        return config.max_position_embeddings - config.pad_token_id - 1

    def encode(self, tokens: Tensor, real: Tensor, key: Any, first_only: bool = False) -> Tensor:
        """Return each token's vector."""
        config = self.config
        segments = ops.zeros((1, 1), "int32")
        if self.has_segments(config):
            tokens, segments = tokens % classifier.SECOND_TEXT, tokens // classifier.SECOND_TEXT
        counted = ops.cast(ops.logical_and(real, tokens != config.pad_token_id), "int32")
        places = ops.cumsum(counted, axis=1) * counted + config.pad_token_id
        hidden = self.words(tokens) + self.segments(segments)
        hidden = self.embedding_norm(hidden + self.positions(places))
        hidden = randomness.dropout(hidden, config.hidden_dropout_prob, randomness.fold_in(key, 0))
        return self.run_blocks(hidden, real, key, first_only)

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits."""
        return super().classify(self.head_dropout(pooled, key, 1), key)

    def weight_links(self) -> list[weights.Link]:
        """Return a link for every weight."""
        std = self.config.initializer_range
        pooler = weights.dense("classifier.dense", self.pooler, std)
        return [*self.bert_links(), *pooler, *weights.dense(self.head_name, self.head, std)]
