"""The text architectures. The `…_pretrained` modules build them from checkpoints."""

from common.text.model.bert import BertClassifier
from common.text.model.classifier import Classifier
from common.text.model.deberta import DebertaClassifier
from common.text.model.distilbert import DistilBertClassifier
from common.text.model.electra import ElectraClassifier
from common.text.model.llama import LlamaClassifier
from common.text.model.modernbert import ModernBertClassifier
from common.text.model.roberta import RobertaClassifier
from common.text.model.t5 import T5

__all__ = [
    "T5",
    "BertClassifier",
    "DebertaClassifier",
    "DistilBertClassifier",
    "ElectraClassifier",
    "LlamaClassifier",
    "ModernBertClassifier",
    "RobertaClassifier",
]

# What notebook 05 takes. `MODEL="tiny"` is the first.
CLASSIFIERS: list[type[Classifier]] = [
    RobertaClassifier,
    BertClassifier,
    ElectraClassifier,
    DebertaClassifier,
    DistilBertClassifier,
    ModernBertClassifier,
    LlamaClassifier,
]
