"""Build a classifier from a Hugging Face folder, and write it back as one."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from common import hub, warm_start, weights
from common.errors import InputError
from common.hub.tensor_files import Tensors
from common.models import loader
from common.runtime import processes
from common.text import encoding, lossless, recall
from common.text.model import CLASSIFIERS
from common.text.model.classifier import PROBLEM_TYPES, Classifier
from common.text.targets import REGRESSION, SINGLE, Targets
from common.text.tokens import tokenizer
from common.text.tokens.tokenizer import Tokenizer

__all__ = ["build_model", "export", "load_export", "open_checkpoint"]

_FARTHEST_MEAN = 20  # In the units that a target is learned in.


@dataclass(frozen=True, kw_only=True)
class PretrainedClassifier(loader.Checkpoint):
    """A checkpoint with its tokenizer, and the targets of its head if it has one."""

    tokenizer: Tokenizer
    targets: Targets | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of its head's outputs."""
        return self.targets.names if self.targets else ()

    def has_head_for(self, labels: Sequence[str] | Targets) -> bool:
        """Return whether `build_model` keeps its head."""
        head, wanted = self.targets, Targets.of(labels)
        return head is not None and (head.problem, head.names) == (wanted.problem, wanted.names)

    def rebuild(self, source: warm_start.BaseModel, **options: Any) -> Classifier:
        """Build the model as the `saved` step's run did."""
        first = open_checkpoint(source.model, pretrained=source.pretrained)
        return build_model(first, self.targets or (), **options)


def open_checkpoint(model: str, *, pretrained: bool = True) -> PretrainedClassifier:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config, and the tokenizer if there is one.
    """
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved)
    opened = loader.open_model(model, CLASSIFIERS, pretrained=pretrained)
    if not opened.files:
        return PretrainedClassifier(**vars(opened), tokenizer=lossless.for_tiny_roberta())
    fallback = None if pretrained else lossless.for_tiny_roberta
    loaded = tokenizer.load(opened.files, opened.config, fallback)
    targets = _head_if_any(opened)
    loaded = opened.kind.prepare_tokenizer(opened.config, loaded, has_head=targets is not None)
    return PretrainedClassifier(**vars(opened), tokenizer=loaded, targets=targets)


def targets_of(model: str) -> Targets | None:
    """Return the `targets` of a checkpoint, from its config alone."""
    if hub.checkpoint_file(model):
        return open_checkpoint(model).targets
    return _head_if_any(loader.open_model(model, CLASSIFIERS))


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


def build_model(
    checkpoint: PretrainedClassifier,
    labels: Sequence[str] | Targets,
    *,
    dropout: float | None = None,
    seed: int = 0,
    lora_rank: int = 0,
    will_train: bool = False,
    only_predicts: bool = False,
) -> Classifier:
    """Return the checkpoint's model, with a head for `labels`.

    A new head for values or for several labels starts by predicting their means, if it has a bias.

    Args:
        dropout: One rate for every dropout layer. None keeps the checkpoint's.
        lora_rank: If not 0, freeze the model, and train updates of this rank to its dense
            layers, and the head.
        will_train: Whether a device needs room for gradients and an optimizer too.
        only_predicts: As under LoRA, a decoder then holds its weights in the run's precision.
    """
    config, targets = copy.deepcopy(checkpoint.config), Targets.of(labels)
    config.id2label = dict(enumerate(targets.names))
    config.label2id = {label: index for index, label in enumerate(targets.names)}
    config.problem_type = PROBLEM_TYPES[targets.problem]
    stored = {"separator": targets.separator, "grades": list(targets.grades)}
    setattr(config, recall.KEY, recall.to_store(stored))
    config.vocab_size = max(config.vocab_size, len(checkpoint.tokenizer))

    def fit(tensors: Tensors) -> loader.Fit:
        head = checkpoint.kind.head_name
        if not checkpoint.targets:
            weights.drop(tensors, f"{head.partition('.')[0]}.", "the head of another task")
            reason = "the checkpoint has no classifier"
            return loader.Fit(dict.fromkeys(checkpoint.kind.may_be_new, reason))
        if checkpoint.has_head_for(targets):
            return loader.Fit()
        weights.drop(tensors, f"{head}.", "made for other labels")
        return loader.Fit({f"{head}.*": "new labels"})

    model = loader.build(
        checkpoint,
        config,
        fit,
        dropout=dropout,
        seed=seed,
        lora_rank=lora_rank,
        will_train=will_train,
        frozen=bool(lora_rank or only_predicts),
    )
    model.head.scales = targets.scales
    if loader.has_values(model) and not checkpoint.has_head_for(targets):
        model.head.kernel.assign(model.head.kernel * np.array(targets.scales or 1, np.float32))
        if model.head.use_bias:
            model.head.bias.assign(targets.first_bias.astype(np.float32))
        elif targets.problem == REGRESSION:
            _check_centred(targets)
    return model


def load_weights(model: Classifier, name: str) -> None:
    """Give `model` the weights of another classifier of its form, such as the next fold's."""
    tensors: Mapping[str, np.ndarray]
    if saved := warm_start.find(name):
        tensors = _open_saved(name, saved).tensors(lambda: model) or {}
    elif processes.count > 1:  # The others may not have the folder.
        tensors = processes.from_leader(
            lambda: dict(loader.read_tensors(hub.locate(name), type(model)))
        )
    else:
        tensors = loader.read_tensors(hub.locate(name), type(model))
    loader.load(model, tensors, name)


def export(
    model: Classifier, own: Tokenizer, folder: Path, inputs: Mapping[str, Any] | None = None
) -> None:
    """Write a folder that a transformers `text-classification` pipeline loads offline.

    Args:
        inputs: From `recall.inputs`, for the model to remember.
    """
    config, inputs = model.config, dict(inputs or {})
    if inputs and not inputs.get("MAX_INPUT_TOKENS"):
        inputs["MAX_INPUT_TOKENS"] = encoding.longest_input(config, own)
    stored = getattr(config, recall.KEY, {}) | recall.to_store(inputs)
    loader.export(model, folder, **{recall.KEY: stored})
    own.save(folder, inputs.get("MAX_INPUT_TOKENS"))


def load_export(folder: Path) -> Classifier:
    """Return the model that `export` wrote."""
    checkpoint = open_checkpoint(str(folder))
    return build_model(checkpoint, checkpoint.targets or (), only_predicts=True)


def _check_centred(targets: Targets) -> None:
    """Refuse targets whose mean a head with no bias could reach only by losing their detail."""
    for name, mean, scale in itertools.zip_longest(targets.names, targets.means, targets.scales):
        if abs(mean or 0) > _FARTHEST_MEAN * (scale or 1):
            raise InputError(
                f"The values of {name!r} in LABEL_COLUMN lie close around {mean:.4g}, and a "
                f"decoder's head has no bias to put there. Subtract {mean:.4g} from them, or "
                "choose an encoder as MODEL."
            )


def _head_if_any(opened: loader.Checkpoint) -> Targets | None:
    config = opened.config
    has_head = opened.kind.model_types[config.model_type] in (config.architectures or [])
    return head_of(config) if has_head and opened.has_weights else None


def _open_saved(model: str, saved: warm_start.SavedStep) -> PretrainedClassifier:
    opened = saved.open(model, open_checkpoint)
    names = saved.head("LABEL_COLUMN", list(opened.labels))
    targets = Targets(saved.identity.get("PROBLEM", SINGLE), tuple(names))
    if saved.export or opened.has_head_for(targets):  # A config has the separator and the grades.
        targets = opened.targets or targets
    return replace(opened, targets=replace(targets, is_from_checkpoint=True))
