"""Build the motion model from an ImageNet ResNet or from an earlier export, and write it back."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from common import parameters, paths, warm_start, weights
from common.errors import InputError
from common.hub.tensor_files import Tensors
from common.models import loader
from common.motion.model import resnet
from common.motion.raster import Geometry, UnknownScale

__all__ = [
    "build_model",
    "check_trained",
    "export",
    "load_export",
    "open_checkpoint",
    "open_ensemble",
]

DEFAULT_MODES = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedResNet(loader.Checkpoint):
    """A checkpoint, which may be a motion model already.

    Attributes:
        geometry: That of the rasters it was trained on, if it is one.
        modes: How many paths it predicts, if it is one.
    """

    geometry: Geometry | UnknownScale | None = None
    modes: int = 0

    def tensors(self, make: Callable[[], Any]) -> Tensors | None:
        """Return its weights. A saved step's are the moving average, if its run kept one."""
        if not (saved := self.saved):
            return super().tensors(make)
        decay = saved.parameter("AVERAGE_DECAY", 0.0) if "average/count" in saved.shapes else 0.0
        saved.restore(model := resnet.MotionModel(self.config, self.modes, decay, initialise=False))
        with model.average.applied() if model.average else contextlib.nullcontext():
            return Tensors({link.name: link.value for link in model.weight_links()})


def open_checkpoint(model: str, *, pretrained: bool = True) -> PretrainedResNet:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config alone.
    """
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved)
    opened = loader.open_model(model, [resnet.MotionModel], pretrained=pretrained)
    if not (pretrained and (trained := getattr(opened.config, "motion", None))):
        return PretrainedResNet(**vars(opened))
    geometry = Geometry(**trained["geometry"])
    return PretrainedResNet(**vars(opened), geometry=geometry, modes=trained["modes"])


def open_ensemble(
    models: paths.Sources, *, pretrained: bool = True, is_training: bool = False
) -> list[PretrainedResNet]:
    """Return the checkpoint of each model. Several must be trained, and can only predict."""
    names = paths.as_list(models) or [""]
    if names[1:] and is_training:
        raise InputError(
            "MODEL lists several models, which can only predict. Clear TRAIN_DATA and PREFLIGHT, "
            "or set MODEL to one."
        )
    opened = [open_checkpoint(name, pretrained=pretrained) for name in names]
    if names[1:] and (untrained := [member.name for member in opened if not member.modes]):
        raise InputError(
            f"{untrained[0]} has not been trained to predict paths. Set MODEL to the model folders "
            "of runs, and leave PRETRAINED on."
        )
    unknown = [member.name for member in opened if isinstance(member.geometry, UnknownScale)]
    if names[1:] and unknown:
        raise InputError(
            f"{unknown[0]} has no model/ beside it to say which rasters it was trained on. Take "
            "it out of MODEL, or set MODEL to it alone."
        )
    return opened


def check_trained(checkpoint: PretrainedResNet, modes: int = 0) -> None:
    """Refuse a model that is to predict as it is, but would get a random head."""
    if not checkpoint.modes or modes not in (0, checkpoint.modes):
        wanted = f"{modes} paths" if modes else "paths"
        raise InputError(
            f"{checkpoint.name} has not been trained to predict {wanted}, and there is only "
            "TEST_DATA. Set MODEL to the model folder of a run and leave NUM_MODES at 0, or set "
            "TRAIN_DATA."
        )


def build_model(
    checkpoint: PretrainedResNet,
    geometry: Geometry,
    *,
    modes: int = 0,
    average_decay: float = 0.0,
    seed: int = 0,
) -> resnet.MotionModel:
    """Return the checkpoint's model, for rasters of `geometry`.

    Args:
        modes: 0 keeps the checkpoint's number, or takes the competition's 3.
    """
    parameters.at_least(0, NUM_MODES=modes)
    modes = modes or checkpoint.modes or DEFAULT_MODES
    config = copy.deepcopy(checkpoint.config)
    config.num_channels = channels = geometry.shape[0]
    config.motion = {"modes": modes, "geometry": dataclasses.asdict(geometry)}
    config.num_labels = 2  # The default, which keeps ImageNet's thousand names out of the export.
    frames = _history_frames(checkpoint.config.num_channels)
    if checkpoint.saved and frames != geometry.history_frames:
        raise InputError(
            f"{checkpoint.saved.path} cannot take the channels of rasters of {geometry}. Set "
            f"HISTORY_FRAMES={frames} throughout, as when it was trained."
        )

    def fit(tensors: Tensors) -> loader.Fit:
        stem = tensors.get(resnet.STEM, np.zeros(0))
        if stem.ndim == 4 and stem.shape[1] == 3:
            tensors[resnet.STEM] = widen(stem, channels)
            print(f"Widened the first convolution from 3 channels to {channels}.")
        if checkpoint.modes not in (0, modes):
            weights.drop(tensors, "head.", f"made for {checkpoint.modes} modes")
        return loader.Fit({} if checkpoint.modes == modes else {"head.*": "the paths' head"})

    return loader.build(
        checkpoint, config, fit, seed=seed, modes=modes, average_decay=average_decay
    )


def widen(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Share each colour of `(outputs, 3, rows, columns)` equally among a third of `channels`.

    The last three, which are the map's, keep their colours. An image whose colours are
    repeated in that pattern gives the output that it gave before.
    """
    colours = (np.arange(channels) - channels) % 3
    return kernel[:, colours] / np.bincount(colours)[colours][:, None, None].astype(np.float32)


def export(model: resnet.MotionModel, folder: Path) -> None:
    """Write a folder that `MODEL` accepts, and whose ResNet `transformers.ResNetModel` loads."""
    loader.export(model, folder)


def load_export(folder: Path) -> resnet.MotionModel:
    """Return the model that `export` wrote."""
    checkpoint = open_checkpoint(str(folder))
    if not isinstance(checkpoint.geometry, Geometry):
        raise InputError(f"{folder} holds no model that predicts paths. Give a run's model/.")
    return build_model(checkpoint, checkpoint.geometry)


def _open_saved(model: str, saved: warm_start.SavedStep) -> PretrainedResNet:
    opened = saved.open(model, open_checkpoint)
    modes, config = saved.head("NUM_MODES", opened.modes), copy.deepcopy(opened.config)
    config.num_channels = saved.shapes["stem/kernel"][2]
    geometry = opened.geometry if saved.export else None
    sizes = saved.parameter("RASTER_SIZE", 0), saved.parameter("PIXEL_SIZE", 0)
    if not geometry:
        frames = _history_frames(config.num_channels)
        geometry = Geometry(*sizes, frames) if all(sizes) else UnknownScale(frames)
    return dataclasses.replace(opened, config=config, geometry=geometry, modes=modes)


def _history_frames(channels: int) -> int:
    """Undo `Geometry.shape`."""
    return (channels - 3) // 2 - 1
