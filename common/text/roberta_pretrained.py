"""Build a classifier from a Hugging Face folder, and write it back as one.

It may be a RoBERTa, XLM-RoBERTa, BERT, ELECTRA or DeBERTa-v2 or v3.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from common import hub, model_folders, progress, runtime, warm_start, weights
from common.models import lora
from common.runtime import processes
from common.text import encoding, lossless, recall
from common.text.model import ENCODERS
from common.text.model.classifier import PROBLEM_TYPES, Classifier
from common.text.pipeline import tokenizer
from common.text.pipeline.tokenizer import Tokenizer
from common.text.targets import REGRESSION, SINGLE, Targets
from common.training import capacity

__all__ = ["build_model", "export", "load_export", "open_checkpoint"]

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # Of a layer norm, in the first BERTs.
_NEVER_USED = {"*.embeddings.*_ids": "constants", "qa_outputs.*": "the head of another task"}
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
        folder: None unless it has weights to load.
        saved: The training checkpoint that has them instead.
        targets: Those of its head, if it has one.
    """

    name: str
    folder: Path | None
    config: Any
    tokenizer: Tokenizer
    targets: Targets | None = None
    saved: warm_start.SavedStep | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of its head's outputs."""
        return self.targets.names if self.targets else ()

    def has_head_for(self, labels: Sequence[str] | Targets) -> bool:
        """Return whether `build_model` keeps its head."""
        own, wanted = self.targets, Targets.of(labels)
        return own is not None and (own.problem, own.names) == (wanted.problem, wanted.names)


def open_checkpoint(model: str, *, pretrained: bool = True) -> PretrainedRoberta:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config, and the tokenizer if there is one.
    """
    if model == "tiny":
        config = transformers.RobertaConfig(**_TINY)
        return PretrainedRoberta(model, None, config, lossless.for_tiny_roberta())
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved)
    folder, config = model_folders.read_config(model, ENCODERS, pretrained=pretrained)
    own = tokenizer.load(folder, config, None if pretrained else lossless.for_tiny_roberta)
    if not pretrained:
        return PretrainedRoberta(model, None, config, own)
    return PretrainedRoberta(model, hub.locate(model), config, own, _targets_if_any(config))


def targets_of(model: str) -> Targets | None:
    """Return the `targets` of a checkpoint, from its config alone."""
    if hub.checkpoint_file(model):
        return open_checkpoint(model).targets
    return _targets_if_any(model_folders.read_config(model, ENCODERS)[1])


def head_of(config: Any) -> Targets:
    """Return what a config says of its head. As in transformers, one output means regression."""
    # LABEL_3 is what transformers calls class 3 when it has no name.
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    names = [str(n) if name == f"LABEL_{n}" else name for n, name in enumerate(names)]
    problems = {theirs: ours for ours, theirs in PROBLEM_TYPES.items()}
    problem = problems.get(config.problem_type, SINGLE if len(names) > 1 else REGRESSION)
    stored = getattr(config, recall.KEY, {})
    separator, grades = stored.get("separator", ""), tuple(stored.get("grades", ()))
    return Targets(problem, tuple(names), separator, grades, is_from_run=bool(stored))


@progress.waiting("Building the model")
def build_model(
    checkpoint: PretrainedRoberta,
    labels: Sequence[str] | Targets,
    *,
    dropout: float | None = None,
    seed: int = 0,
    lora_rank: int = 0,
    will_train: bool = False,
) -> Classifier:
    """Return the checkpoint's model, with a head for `labels`.

    A new head for values or for several labels starts by predicting their means.

    Args:
        dropout: One rate for every dropout layer. None keeps the checkpoint's.
        lora_rank: If not 0, freeze the model, and train updates of this rank to its dense
            layers, and the head.
        will_train: Whether a device needs room for gradients and an optimizer too.
    """
    config, targets = copy.deepcopy(checkpoint.config), Targets.of(labels)
    config.id2label = dict(enumerate(targets.names))
    config.label2id = {label: index for index, label in enumerate(targets.names)}
    config.problem_type = PROBLEM_TYPES[targets.problem]
    own = {"separator": targets.separator, "grades": list(targets.grades)}
    setattr(config, recall.KEY, recall.to_store(own))
    config.vocab_size = max(config.vocab_size, len(checkpoint.tokenizer))
    if dropout is not None:
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
        for name in config.to_dict().keys() & {"classifier_dropout", "cls_dropout"}:
            setattr(config, name, None)

    def make() -> Classifier:
        kind = ENCODERS[config.model_type][0]
        model = kind(config, seed, initialise=False, for_cpu=runtime.on_cpu())
        model.head.scales = targets.scales
        if lora_rank:
            head = [*model.pooler.weights, *model.head.weights]
            lora.train_only(model, head, rank=lora_rank, seed=seed)
        return model

    if outline := capacity.outline(make, checkpoint.folder, will_train=will_train):
        return outline
    tensors = _saved_tensors(checkpoint, checkpoint.saved, make) if checkpoint.saved else None
    model = make()
    if checkpoint.folder:
        tensors = _tensors(checkpoint.folder, model.prefix)
    if tensors is None:
        weights.at_random(model, seed)
    else:
        _load(model, checkpoint, tensors, targets, seed)
    if not checkpoint.has_head_for(targets):
        model.head.kernel.assign(model.head.kernel * np.array(targets.scales or 1, np.float32))
        model.head.bias.assign(targets.first_bias.astype(np.float32))
    return model


def load_weights(model: Classifier, name: str) -> None:
    """Give `model` the weights of another classifier of its form, such as the next fold's."""
    if saved := warm_start.find(name):
        tensors = _saved_tensors(_open_saved(name, saved), saved, lambda: model)
    else:
        tensors = processes.from_leader(lambda: _tensors(hub.locate(name), model.prefix))
    weights.load(
        model.weight_links(), tensors, source=name, left_out={**_NEVER_USED, **model.left_out}
    )


def export(
    model: Classifier, own: Tokenizer, folder: Path, inputs: Mapping[str, Any] | None = None
) -> None:
    """Write a folder that a transformers `text-classification` pipeline loads offline.

    Args:
        inputs: From `recall.inputs`, for the model to remember.
    """
    config, inputs = copy.copy(model.config), dict(inputs or {})
    if inputs and not inputs.get("MAX_INPUT_TOKENS"):
        inputs["MAX_INPUT_TOKENS"] = encoding.longest_input(config, own)
    setattr(config, recall.KEY, getattr(config, recall.KEY, {}) | recall.to_store(inputs))
    hub.write_config(config, ENCODERS[config.model_type][1], folder)
    weights.save(model.weight_links(), folder)
    own.save(folder, inputs.get("MAX_INPUT_TOKENS"))


def load_export(folder: Path) -> Classifier:
    """Return the model that `export` wrote."""
    checkpoint = open_checkpoint(str(folder))
    return build_model(checkpoint, checkpoint.targets or ())


def _targets_if_any(config: Any) -> Targets | None:
    has_head = ENCODERS[config.model_type][1] in (config.architectures or [])
    return head_of(config) if has_head else None


def _open_saved(model: str, saved: warm_start.SavedStep) -> PretrainedRoberta:
    source = saved.config_source()
    opened = open_checkpoint(source.model, pretrained=source.pretrained)
    names = saved.head("LABEL_COLUMN", list(opened.labels))
    targets = Targets(saved.identity.get("PROBLEM", SINGLE), tuple(names))
    if saved.export or opened.has_head_for(targets):  # A config has the separator and the grades.
        targets = opened.targets or targets
    targets = replace(targets, is_from_checkpoint=True)
    return replace(opened, name=model, folder=None, targets=targets, saved=saved)


def _saved_tensors(
    checkpoint: PretrainedRoberta, saved: warm_start.SavedStep, make: Callable[[], Classifier]
) -> dict[str, np.ndarray]:
    def rebuild(source: warm_start.BaseModel) -> Classifier:
        first = open_checkpoint(source.model, pretrained=source.pretrained)
        seed = saved.parameter("SEED", 0)
        return build_model(first, checkpoint.targets or (), seed=seed, lora_rank=saved.lora_rank)

    return saved.tensors(make, rebuild)


def _load(
    model: Classifier,
    checkpoint: PretrainedRoberta,
    tensors: Mapping[str, np.ndarray],
    targets: Targets,
    seed: int,
) -> None:
    may_be_new = {}
    if not checkpoint.targets:
        if any(name.startswith("classifier.") for name in tensors):
            tensors = weights.without(tensors, "classifier.", "the head of another task")
        may_be_new = dict.fromkeys(model.may_be_new, "the checkpoint has no classifier")
    elif not checkpoint.has_head_for(targets):
        tensors = weights.without(tensors, f"{model.head_name}.", "made for other labels")
        may_be_new = {f"{model.head_name}.*": "new labels"}
    weights.load(
        model.weight_links(),
        tensors,
        source=checkpoint.name,
        seed=seed,
        may_be_new=may_be_new,
        left_out={**_NEVER_USED, **model.left_out},
    )


def _tensors(folder: Path, prefix: str) -> dict[str, np.ndarray]:
    """Return the tensors by a classifier's names for them. A bare encoder's have no prefix."""
    tensors = hub.read_tensors(folder)
    start = "" if any(name.startswith(f"{prefix}.") for name in tensors) else f"{prefix}."
    return {
        start + re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name): own
        for name, own in tensors.items()
    }
