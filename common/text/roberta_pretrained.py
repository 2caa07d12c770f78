"""Build a RoBERTa classifier from a Hugging Face folder, and write it back as one."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from common import hub, progress, runtime, weights
from common.text import lossless
from common.text.model.roberta import RobertaClassifier
from common.text.pipeline import tokenizer
from common.text.pipeline.tokenizer import Tokenizer

__all__ = ["build_model", "export", "open_checkpoint"]

_ARCHITECTURES = {
    "roberta": "RobertaForSequenceClassification",
    "xlm-roberta": "XLMRobertaForSequenceClassification",
}
_BODY = ("embeddings.", "encoder.", "pooler.")
_LEFT_OUT = {
    "lm_head.*": "used only in pretraining",
    "roberta.pooler.*": "the classifier has its own",
    "roberta.embeddings.*_ids": "constants",
}
_TINY = {
    "vocab_size": 384,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "max_position_embeddings": 514,
    "type_vocab_size": 1,
}


@dataclass(frozen=True)
class PretrainedRoberta:
    """What a model's folder says about it, short of its weights.

    Attributes:
        folder: None if there are no weights to load.
        labels: Those of its head, if it has one.
    """

    name: str
    folder: Path | None
    config: Any
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()


def open_checkpoint(model: str, *, pretrained: bool = True) -> PretrainedRoberta:
    """Return the checkpoint of a hub name, a folder, or `tiny`.

    Args:
        pretrained: False reads the config, and the tokenizer if there is one.
    """
    if model == "tiny":
        config = transformers.RobertaConfig(**_TINY)
        return PretrainedRoberta(model, None, config, lossless.for_tiny_roberta())
    folder = hub.locate(model, with_weights=pretrained)
    config = hub.read_config(folder, list(_ARCHITECTURES))
    own = tokenizer.load(folder, config, None if pretrained else lossless.for_tiny_roberta)
    if not pretrained:
        return PretrainedRoberta(model, None, config, own)
    labels: tuple[str, ...] = ()
    if _ARCHITECTURES[config.model_type] in (config.architectures or []):
        # LABEL_3 is what transformers calls class 3 when it has no name.
        names = [str(config.id2label[index]) for index in range(config.num_labels)]
        labels = tuple(str(n) if name == f"LABEL_{n}" else name for n, name in enumerate(names))
    return PretrainedRoberta(model, folder, config, own, labels)


@progress.waiting("Building the model")
def build_model(
    checkpoint: PretrainedRoberta,
    labels: Sequence[str],
    *,
    dropout: float | None = None,
    seed: int = 0,
) -> RobertaClassifier:
    """Return the checkpoint's model, with a head for `labels`.

    Args:
        dropout: One rate for every dropout layer. None keeps the checkpoint's.
    """
    config = copy.deepcopy(checkpoint.config)
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = "single_label_classification"
    config.vocab_size = max(config.vocab_size, len(checkpoint.tokenizer))
    if dropout is not None:
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
        config.classifier_dropout = None
    is_random = checkpoint.folder is None
    model = RobertaClassifier(config, seed, initialise=is_random, for_cpu=runtime.on_cpu())
    if checkpoint.folder is None:
        print("All weights are random.")
        return model

    tensors = {
        f"roberta.{name}" if name.startswith(_BODY) else name: tensor
        for name, tensor in hub.read_tensors(checkpoint.folder).items()
    }
    may_be_new = {} if checkpoint.labels else {"classifier.*": "the checkpoint has no classifier"}
    if checkpoint.labels and tuple(labels) != checkpoint.labels:
        tensors = weights.without(tensors, "classifier.out_proj.", "made for other labels")
        may_be_new = {"classifier.out_proj.*": "new labels"}
    weights.load(
        model.weight_links(),
        tensors,
        source=checkpoint.name,
        seed=seed,
        may_be_new=may_be_new,
        left_out=_LEFT_OUT,
    )
    return model


def export(model: RobertaClassifier, own: Tokenizer, folder: Path) -> None:
    """Write a folder that a transformers `text-classification` pipeline loads offline."""
    hub.write_config(model.config, _ARCHITECTURES[model.config.model_type], folder)
    weights.save(model.weight_links(), folder)
    own.save(folder)
