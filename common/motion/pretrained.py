"""Build the motion model from an ImageNet ResNet or from an earlier export, and write it back."""

import contextlib
import copy
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from common import hub, model_folders, parameters, paths, progress, runtime, warm_start, weights
from common.errors import InputError
from common.motion.model import mapping, resnet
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
_TINY = {"layer_type": "basic", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


@dataclasses.dataclass(frozen=True)
class PretrainedResNet:
    """What a model's folder says about it, short of its weights.

    Attributes:
        folder: None unless it has weights to load.
        saved: The training checkpoint that has them instead.
        geometry: That of the rasters it was trained on, if it is a motion model.
        modes: How many paths it predicts, if it is one.
    """

    name: str
    folder: Path | None
    config: Any
    geometry: Geometry | UnknownScale | None = None
    modes: int = 0
    saved: warm_start.SavedStep | None = None


def open_checkpoint(model: str, *, pretrained: bool = True) -> PretrainedResNet:
    """Return the checkpoint of a hub name, a folder, a file in a run's `checkpoints/`, or `tiny`.

    Args:
        pretrained: False reads the config alone.
    """
    if model == "tiny":
        return PretrainedResNet(model, None, transformers.ResNetConfig(**_TINY))
    if saved := warm_start.find(model, pretrained=pretrained):
        return _open_saved(model, saved)
    _, config = model_folders.read_config(model, ["resnet"], pretrained=pretrained)
    folder = hub.locate(model) if pretrained else None
    if not (folder and (trained := getattr(config, "motion", None))):
        return PretrainedResNet(model, folder, config)
    geometry = Geometry(**trained["geometry"])
    return PretrainedResNet(model, folder, config, geometry, trained["modes"])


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
    if names[1:] and (untrained := [each.name for each in opened if not each.modes]):
        raise InputError(
            f"{untrained[0]} has not been trained to predict paths. Set MODEL to the model folders "
            "of runs, and leave PRETRAINED on."
        )
    unknown = [each.name for each in opened if isinstance(each.geometry, UnknownScale)]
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


@progress.waiting("Building the model")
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
    model = resnet.MotionModel(
        config, modes, average_decay, seed=seed, initialise=False, for_cpu=runtime.on_cpu()
    )
    if checkpoint.saved:
        tensors = _saved_tensors(checkpoint, checkpoint.saved, geometry)
    elif checkpoint.folder:
        tensors = mapping.standard_names(hub.read_tensors(checkpoint.folder))
    else:
        return weights.at_random(model, seed)

    stem = tensors.get(mapping.STEM, np.zeros(0))
    if stem.ndim == 4 and stem.shape[1] == 3:
        tensors[mapping.STEM] = widen(stem, channels)
        print(f"Widened the first convolution from 3 channels to {channels}.")
    if checkpoint.modes not in (0, modes):
        tensors = weights.without(tensors, "head.", f"made for {checkpoint.modes} modes")
    weights.load(
        model.weight_links(),
        tensors,
        source=checkpoint.name,
        seed=seed,
        may_be_new={} if checkpoint.modes == modes else {"head.*": "the paths' head"},
        left_out=mapping.LEFT_OUT,
    )
    return model


def widen(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Share each colour of `(outputs, 3, rows, columns)` equally among a third of `channels`.

    The last three, which are the map's, keep their colours. An image whose colours are
    repeated in that pattern gives the output that it gave before.
    """
    colours = (np.arange(channels) - channels) % 3
    return kernel[:, colours] / np.bincount(colours)[colours][:, None, None].astype(np.float32)


def export(model: resnet.MotionModel, folder: Path) -> None:
    """Write a folder that `MODEL` accepts, and whose ResNet `transformers.ResNetModel` loads."""
    hub.write_config(model.config, "ResNetModel", folder)
    weights.save(model.weight_links(), folder)


def load_export(folder: Path) -> resnet.MotionModel:
    """Return the model that `export` wrote."""
    checkpoint = open_checkpoint(str(folder))
    if not isinstance(checkpoint.geometry, Geometry):
        raise InputError(f"{folder} holds no model that predicts paths. Give a run's model/.")
    return build_model(checkpoint, checkpoint.geometry)


def _open_saved(model: str, saved: warm_start.SavedStep) -> PretrainedResNet:
    source = saved.config_source()
    opened = open_checkpoint(source.model, pretrained=source.pretrained)
    modes, config = saved.head("NUM_MODES", opened.modes), copy.deepcopy(opened.config)
    config.num_channels = saved.shapes["stem/kernel"][2]
    geometry = opened.geometry if saved.export else None
    sizes = saved.parameter("RASTER_SIZE", 0), saved.parameter("PIXEL_SIZE", 0)
    if not geometry:
        frames = _history_frames(config.num_channels)
        geometry = Geometry(*sizes, frames) if all(sizes) else UnknownScale(frames)
    return PretrainedResNet(model, None, config, geometry, modes, saved)


def _saved_tensors(
    checkpoint: PretrainedResNet, saved: warm_start.SavedStep, geometry: Geometry
) -> dict[str, np.ndarray]:
    """Return what its run would export at that step: the moving average, if it kept one."""
    frames = _history_frames(checkpoint.config.num_channels)
    if frames != geometry.history_frames:
        raise InputError(
            f"{saved.path} cannot take the channels of rasters of {geometry}. Set "
            f"HISTORY_FRAMES={frames} throughout, as when it was trained."
        )
    decay = saved.parameter("AVERAGE_DECAY", 0.0) if "average/count" in saved.shapes else 0.0
    model = resnet.MotionModel(checkpoint.config, checkpoint.modes, decay, initialise=False)
    saved.restore(model)
    with model.average.applied() if model.average else contextlib.nullcontext():
        return {link.name: link.value for link in model.weight_links()}


def _history_frames(channels: int) -> int:
    """Undo `Geometry.shape`."""
    return (channels - 3) // 2 - 1
