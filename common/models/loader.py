"""Open a Hugging Face folder, build its model, and write that back as one, for any architecture.

A task's `pretrained` module adds what goes with the model, such as a tokenizer, and says how the
checkpoint's tensors have to change for a new head.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers

from common import hub, outputs, parameters, progress, runtime, weights
from common.errors import InputError
from common.files import json_files
from common.hub import advice, tensor_files
from common.hub.tensor_files import Tensors
from common.models import architecture, capacity, keras_internals, lora
from common.models.architecture import Architecture

Kinds = Sequence[type[Architecture]]


@dataclass(frozen=True)
class Checkpoint:
    """What a model's folder says about it, short of its weights.

    Attributes:
        kind: The class that builds it.
        files: The folder with its config and its tokenizer. `tiny` has none.
        has_weights: Whether those of that folder are to be loaded.
        saved: The `warm_start.SavedStep` that has the weights instead.
    """

    name: str
    kind: Any
    config: Any
    files: Path | None = None
    has_weights: bool = False
    saved: Any = None

    @property
    def folder(self) -> Path | None:
        """Where its weights are, if it has any. A hub model's are downloaded now."""
        return hub.locate(self.name) if self.has_weights else None

    def tensors(self, make: Callable[[], Architecture]) -> Tensors | None:
        """Return its weights by their standard names, for a model such as `make` builds."""
        if self.saved:
            return Tensors(self.saved.tensors(make, self.rebuild))
        return read_tensors(folder, self.kind) if (folder := self.folder) else None

    def rebuild(self, source: Any, **options: Any) -> Architecture:
        """Build the model as the `saved` step's run did, from that run's first `MODEL`."""
        raise NotImplementedError


class Fit(NamedTuple):
    """What a task concludes once it has fitted a checkpoint's tensors to its own head.

    Attributes:
        may_be_new: Patterns of the tensors that may be absent, each with the reason.
        options: Arguments of the model's class that only the tensors could decide.
    """

    may_be_new: Mapping[str, str] = {}
    options: Mapping[str, Any] = {}


def kind_of(model_type: str, kinds: Kinds) -> Any:
    """Return the class that builds this type of model. Of several, that is the last."""
    return [kind for kind in kinds if model_type in kind.model_types][-1]


def open_model(
    model: str, kinds: Kinds, *, pretrained: bool = True, elsewhere: Mapping[str, str] | None = None
) -> Checkpoint:
    """Accept or refuse a hub name, a folder or `tiny` by its small files. No weights are fetched.

    Args:
        kinds: The classes that the notebook takes. `tiny` is of the first.
        pretrained: Whether its weights are going to be loaded.
        elsewhere: The notebook that takes each related type of model, for the error.
    """
    model_types = [model_type for kind in kinds for model_type in kind.model_types]
    if model == "tiny":
        config = transformers.CONFIG_MAPPING[model_types[0]](**copy.deepcopy(kinds[0].tiny))
        return Checkpoint(model, kind_of(config.model_type, kinds), config)

    folder = hub.locate(model, with_weights=False)
    if pretrained:
        advice.refuse_peft_adapter(model, folder)
    settings = json_files.read_object(path := folder / "config.json")
    for kind in kinds:
        settings = kind.standard_settings(settings)
    _check_type(model, path, settings.get("model_type"), model_types, elsewhere or {})
    try:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(dict(settings))
    except Exception as error:  # Its validation has a family of errors of its own.
        raise InputError(f"transformers refuses {path} ({error}). Choose another MODEL.") from error

    kind = kind_of(config.model_type, kinds)
    kind.check(config, path)
    classes = config.architectures or []
    if pretrained and any(re.fullmatch(kind.other_tasks, name) for name in classes):
        raise architecture.refusal(path, {"architectures": classes}, config.model_type)
    advice.refuse_own_code(model, folder, config.model_type)
    return Checkpoint(model, kind, config, folder, pretrained)


@progress.waiting("Building the model")
def build(
    checkpoint: Checkpoint,
    config: Any,
    fit: Callable[[Tensors], Fit],
    *,
    dropout: float | None = None,
    seed: int = 0,
    lora_rank: int = 0,
    will_train: bool = False,
    **options: Any,
) -> Any:
    """Return the model of `config` with the checkpoint's weights, unless it cannot fit a device.

    Args:
        config: A copy of the checkpoint's, with the task's changes.
        fit: Changes the checkpoint's tensors to suit `config`.
        dropout: One rate for every dropout layer. None keeps the checkpoint's.
        lora_rank: If not 0, freeze the model, and train updates of this rank to its dense layers.
        will_train: Whether a device needs room for gradients and an optimizer too.
        options: Other arguments of the model's class.
    """
    if dropout is not None:
        parameters.fraction(DROPOUT=dropout)
        checkpoint.kind.set_dropout(config, dropout)
    options |= {"seed": seed, "initialise": False, "for_cpu": runtime.on_cpu()}

    def make(**changes: Any) -> Architecture:
        model = checkpoint.kind(config, **options | changes)
        if lora_rank or model.is_frozen:
            lora.train_only(model, model.unfrozen_weights(), rank=lora_rank, seed=seed)
        return model

    if outline := capacity.outline(make, has_weights=checkpoint.has_weights, will_train=will_train):
        return outline
    if (tensors := checkpoint.tensors(make)) is None:
        weights.initialise((model := make()).weight_links(), seed)
        print("All weights are random.")
        return model
    may_be_new, changes = fit(tensors)
    load(model := make(**changes), tensors, checkpoint.name, seed, may_be_new)
    return model


def has_values(model: Architecture) -> bool:
    """Return False for a model that `build` has made from shapes alone, for `PREFLIGHT`."""
    return keras_internals.stored_value(model.weights[0]) is not None


def read_tensors(folder: Path, kind: type[Architecture]) -> Tensors:
    """Return the tensors in `folder` by the names that the class has for them."""
    tensors = tensor_files.read_folder(folder)
    return tensors.renamed(lambda name: kind.standard_name(name, tensors))


def untie(tensors: Tensors, name: str, copies: Sequence[str]) -> None:
    """Keep a tied tensor under `name` alone. It may be stored under any of its names, or all."""
    for other in filter(tensors.__contains__, copies):
        if np.array_equal(tensors.setdefault(name, tensors[other]), tensors[other]):
            del tensors[other]


def load(
    model: Architecture,
    tensors: Mapping[str, Any],
    source: str,
    seed: int = 0,
    may_be_new: Mapping[str, str] | None = None,
) -> None:
    """Give a model tensors that have its standard names."""
    reasons = {"may_be_new": may_be_new, "left_out": model.left_out}
    weights.load(model.weight_links(), tensors, source=source, seed=seed, **reasons)


def export(model: Architecture, folder: Path, **settings: Any) -> None:
    """Write a model's float32 weights and its config, with these `settings` of the task's."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [model.model_types[config.model_type]], "float32"
    vars(config).pop("tokenizer_class", None)  # It would overrule the tokenizer that is exported.
    config.save_pretrained(folder)
    written = json_files.read_object(path := folder / "config.json")
    outputs.write_json(path, dict(sorted((written | model.exported_settings() | settings).items())))
    weights.save(model.weight_links(), folder)


def generation_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Return the file that transformers' `generate` goes by, and what is in it."""
    if not (path := folder / "generation_config.json").is_file():
        path = folder / "config.json"
    return path, json_files.read_object(path)


def _check_type(
    model: str, path: Path, model_type: object, taken: Sequence[str], elsewhere: Mapping[str, str]
) -> None:
    if not model_type:
        example = "bert" if "bert" in taken else taken[0]
        raise InputError(
            f"{path} has no model_type, which says what kind of model it is."
            f"{tensor_files.one_folder_down(path.parent)} This notebook takes {', '.join(taken)}. "
            f"If it is one of those, put that in place of {example!r} below. "
            + advice.how_to_edit(model, {path.name: {"model_type": example}})
        )
    if model_type not in taken:
        other = f", or open {elsewhere[str(model_type)]}" if model_type in list(elsewhere) else ""
        raise InputError(
            f"{path} describes a {model_type} model (its model_type), but this notebook takes "
            f"{', '.join(taken)}. Choose another MODEL{other}."
        )
