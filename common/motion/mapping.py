"""Where each tensor of a ResNet checkpoint, from transformers or timm, lives in Keras."""

import math
import re
from collections.abc import Mapping

import numpy as np

from common import weights
from common.motion import resnet
from common.weights import Link

STEM = "resnet.embedder.embedder.convolution.weight"
HEAD_STD = 1e-3
LEFT_OUT = {
    "classifier.*": "ImageNet's classes",
    "*.num_batches_tracked": "PyTorch's own step counters",
}
_AXES = (2, 3, 1, 0)  # (outputs, inputs, rows, columns) to (rows, columns, inputs, outputs)
_PARTS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
_TIMM = re.compile(r"(?:layer(\d)\.(\d+)\.)?(?:(conv|bn)(\d)|downsample\.([01]))\.(\w+)")


def standard_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give the tensors of timm or of a headless model the names of a transformers classifier."""
    return {_standard_name(name): tensor for name, tensor in tensors.items()}


def backbone_links(model: resnet.ResNet) -> list[Link]:
    """Return a link for every weight of the ResNet, batch norm's statistics included."""
    found = _convolution("resnet.embedder.embedder", model.stem)
    for stage, blocks in enumerate(model.stages):
        for number, block in enumerate(blocks):
            name = f"resnet.encoder.stages.{stage}.layers.{number}"
            for step, layer in enumerate(block.steps):
                found += _convolution(f"{name}.layer.{step}", layer)
            if block.shortcut is not None:
                found += _convolution(f"{name}.shortcut", block.shortcut)
    return found


def links(model: resnet.MotionModel) -> list[Link]:
    """Return a link for every weight of `model`."""
    return backbone_links(model.resnet) + weights.dense("head", model.head, HEAD_STD)


def _convolution(name: str, layer: resnet.Convolution) -> list[Link]:
    he_std = math.sqrt(2 / math.prod(layer.kernel.shape[:3]))
    return [
        Link(f"{name}.convolution.weight", layer.kernel, _AXES, he_std),
        *weights.norm(f"{name}.normalization", layer.norm),
        Link(f"{name}.normalization.running_mean", layer.norm.moving_mean),
        Link(f"{name}.normalization.running_var", layer.norm.moving_variance),
    ]


def _standard_name(name: str) -> str:
    if name.startswith(("embedder.", "encoder.")):
        return f"resnet.{name}"
    if name.startswith("fc."):
        return name.replace("fc", "classifier.1")
    if not (match := _TIMM.fullmatch(name)):
        return name
    stage, block, kind, step, shortcut, tensor = match.groups()
    place = "embedder.embedder"
    if stage:
        part = f"layer.{int(step) - 1}" if kind else "shortcut"
        place = f"encoder.stages.{int(stage) - 1}.layers.{block}.{part}"
    return f"resnet.{place}.{_PARTS[kind or shortcut]}.{tensor}"
