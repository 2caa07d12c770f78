"""Use a training checkpoint as `MODEL`.

A checkpoint holds weights by their Keras paths, and no config or tokenizer. Those come from its
run's `model/`, or else from the `MODEL` that the run began from. So do the frozen weights that
it leaves out under LoRA or an adapter.
"""

import contextlib
import gc
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np

from common import hub
from common.errors import InputError
from common.hub import tensor_files
from common.models import keras_internals, loader
from common.training import checkpoint_format, model_state

__all__ = ["find"]

Opened = TypeVar("Opened", bound=loader.Checkpoint)
_SHOWN_MODEL = re.compile(r"(.*?)( with random weights)? \(checksum (\w{8})\)")


class BaseModel(NamedTuple):
    """The arguments with which a task's `open_checkpoint` opens another model."""

    model: str
    pretrained: bool = True


@dataclass(frozen=True)
class SavedStep:
    """What a checkpoint says about its model, short of the weights.

    Attributes:
        export: The `model/` of its run, if that is beside it.
        shapes: Of the model's variables that it holds, by Keras path.
        identity: What its run had to match, such as the labels.
        settings: Its run's parameters.
    """

    path: Path
    export: Path | None
    shapes: Mapping[str, tuple[int, ...]]
    identity: Mapping[str, Any]
    settings: Mapping[str, Any]

    @property
    def lora_rank(self) -> int:
        """The rank of its updates, or 0."""
        ranks = [shape[1] for path, shape in self.shapes.items() if path.endswith("/lora_kernel_a")]
        return max(ranks, default=0)

    def parameter(self, name: str, default: Any) -> Any:
        """Return the value that a parameter such as `SEED` had in its run."""
        return self.identity.get(name, self.settings.get(name, default))

    def head(self, name: str, exported: Any) -> Any:
        """Return what its identity calls `name`, which says what the head's outputs mean.

        Args:
            exported: The same, as the config's source has it. A `model/` must agree.
        """
        trained = self.identity.get(name, exported if self.export else None)
        if trained is None:
            raise self._of_another_model(f"it names no {name}")
        if self.export and trained != exported:
            raise InputError(
                f"{self.path} was trained with another {name} than {self.export} has. Set MODEL "
                "to a checkpoint that lies in its own run's OUTPUT_DIR."
            )
        return trained

    def open(self, name: str, open_checkpoint: Callable[..., Opened], **options: Any) -> Opened:
        """Return a task's checkpoint of the model that has its config, with these weights."""
        source = self._config_source()
        opened = open_checkpoint(source.model, pretrained=source.pretrained, **options)
        return replace(opened, name=name, has_weights=False, saved=self)

    def _config_source(self) -> BaseModel:
        """Return the model that has its config and its tokenizer."""
        if self.export:
            return BaseModel(str(self.export))
        source = self._first_model(
            "has no config, and no model/ beside its folder",
            "set MODEL to a checkpoint that lies in its run's OUTPUT_DIR, with model/ there",
        )
        print(f"{self.path} has no model/ beside it, so its config is that of {source.model}.")
        return source

    def tensors(
        self,
        make: Callable[[], keras.Model],
        rebuild: Callable[..., keras.Model],
        optional: Sequence[str] = (),
    ) -> dict[str, np.ndarray]:
        """Return its weights as an export of its step would have them, with any updates merged.

        Args:
            make: Builds the model that is to take them. Only its variables' names are used.
            rebuild: Builds the run's model again, from the source of its frozen weights, and
                its `seed` and `lora_rank`.
            optional: Parts of the names of tensors that the run's model may not have had.
        """
        with keras_internals.unallocated():
            model = make()
        links = [
            link
            for link in model.weight_links()
            if link.variable.path in self.shapes or not any(part in link.name for part in optional)
        ]
        has_updates = self.lora_rank or any(path.endswith("/new_rows") for path in self.shapes)
        if not has_updates and all(link.variable.path in self.shapes for link in links):
            arrays = self._read_for(model)
            return {link.name: link.to_torch(arrays[link.variable.path]) for link in links}

        source = self._frozen_source()
        print(f"The weights that were frozen in {self.path} come from {source.model}.")
        with contextlib.redirect_stdout(io.StringIO()):
            model = rebuild(source, seed=self.parameter("SEED", 0), lora_rank=self.lora_rank)
        self.restore(model)
        tensors = {link.name: link.value for link in model.weight_links()}
        del model
        gc.collect()  # The devices may have room for only one model.
        return tensors

    def restore(self, model: keras.Model) -> None:
        """Give its values to a model that is built as its run's was."""
        variables = {variable.path: variable for variable in model.variables}
        for path, array in self._read_for(model).items():
            if array.shape != (shape := tuple(variables[path].shape)):
                raise self._of_another_model(f"its {path} is {array.shape}, and not {shape}")
            variables[path].assign(array)

    def _read_for(self, model: keras.Model) -> dict[str, np.ndarray]:
        if unknown := sorted(self.shapes.keys() - {variable.path for variable in model.variables}):
            raise self._of_another_model(f"that has no {unknown[0]}")
        _read(self.path, verify=True)
        arrays, _ = checkpoint_format.read(self.path)
        return model_state.group(arrays, model_state.MODEL)

    def _frozen_source(self) -> BaseModel:
        # An export has LoRA's best updates merged in, and a later stage may have trained the rest.
        if self.export and tensor_files.find(self.export) and not self.lora_rank:
            latest = hub.checkpoint_file(str(self.path.parent)) or self.path
            if latest == self.path or _read(latest).shapes == self.shapes:
                return BaseModel(str(self.export))
        return self._first_model(
            "leaves out the weights that were frozen",
            "set MODEL to the run's model/, which has all the weights of its best step",
        )

    def _first_model(self, problem: str, remedy: str) -> BaseModel:
        """Return the `MODEL` that the run began from, if that is still as it was."""
        if not (shown := _SHOWN_MODEL.fullmatch(self.identity.get("MODEL", ""))):
            raise InputError(f"{self.path} {problem}, and names no first MODEL. So {remedy}.")
        source = BaseModel(shown[1], pretrained=not shown[2])
        try:
            present = hub.fingerprint(source.model, pretrained=source.pretrained)
        except (InputError, OSError) as error:
            raise InputError(
                f"{self.path} {problem}. Its run began from {source.model}, which cannot be "
                f"found. Put that model back there, or {remedy}."
            ) from error
        if present.checksum != int(shown[3], 16):
            raise InputError(
                f"{self.path} {problem}. Its run began from {source.model}, which has changed "
                f"since. Put that model back as it was, or {remedy}."
            )
        return source

    def _of_another_model(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} is not a checkpoint of the model that this notebook builds: {reason}. "
            "Choose another MODEL."
        )


def find(model: str, *, pretrained: bool = True) -> SavedStep | None:
    """Return the checkpoint that `model` names, if it is one or a run's `checkpoints/`."""
    if not (path := hub.checkpoint_file(model)):
        return None
    if not pretrained:
        print("MODEL is a checkpoint, so its weights are used although PRETRAINED is False.")
    return _read(path)


def _read(path: Path, *, verify: bool = False) -> SavedStep:
    """Describe a checkpoint. Only `verify` reads its tensors, to check that they are whole."""
    try:
        run = checkpoint_format.describe(path, verify=verify)
    except checkpoint_format.DamagedCheckpointError as error:
        raise InputError(f"{error}. Copy it again, or choose another MODEL.") from None
    # `MODEL` is taken as it is shown, since that has both its name and its checksum.
    identity = {
        name: entry["shown" if name == "MODEL" else "compared"]
        for name, entry in run.identity.items()
    }
    return SavedStep(path, hub.export_beside(path), run.shapes, identity, run.settings)
