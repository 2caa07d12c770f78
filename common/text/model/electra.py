"""ELECTRA's discriminator with a classification head. BanglaBERT is this model too."""

from typing import Any, ClassVar

from common import weights
from common.models import layers, randomness
from common.text.model import bert, classifier

Tensor = Any


class ElectraClassifier(bert.BertClassifier):
    """BERT with another head, and perhaps narrower embeddings. Takes an `ElectraConfig`."""

    model_types: ClassVar = {"electra": "ElectraForSequenceClassification"}
    prefix, head_name, may_be_new = "electra", "classifier.out_proj", ("classifier.*",)
    left_out: ClassVar = {
        **classifier.Classifier.left_out,
        "discriminator_predictions.*": "used only in pretraining",
        "generator_*": "used only in pretraining",
        "electra.embeddings_project.*": "the embeddings are as wide as the blocks",
    }

    def add_encoder(self) -> None:
        """Make the embeddings, what widens them, and the blocks."""
        narrow, wide = self.config.embedding_size, self.config.hidden_size
        self.add_bert_layers(narrow)
        self.widen = None
        if narrow != wide:
            self.widen = layers.dense(narrow, wide, "widen", for_cpu=self.for_cpu)

    def embed(self, tokens: Tensor, key: randomness.Key | None) -> Tensor:
        """Return BERT's embeddings, at the width of the blocks."""
        hidden = super().embed(tokens, key)
        return hidden if self.widen is None else self.widen(hidden)

    def classify(self, pooled: Tensor, key: Any) -> Tensor:
        """Return the logits."""
        hidden = layers.activation("gelu")(self.pooler(self.head_dropout(pooled, key, 1)))
        return self.head(self.head_dropout(hidden, key, 2))

    def weight_links(self) -> list[weights.Link]:
        """Return a link for every weight."""
        std, links = self.config.initializer_range, self.bert_links()
        if self.widen is not None:
            links += weights.dense("electra.embeddings_project", self.widen, std)
        links += weights.dense("classifier.dense", self.pooler, std)
        return links + weights.dense(self.head_name, self.head, std)
