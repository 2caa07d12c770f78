"""The text architectures. The `…_pretrained` modules build them from checkpoints."""

from common.text.model.roberta import RobertaClassifier
from common.text.model.t5 import T5

__all__ = ["T5", "RobertaClassifier"]
