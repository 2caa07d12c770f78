"""Rename the tensors of a ResNet checkpoint, from transformers or timm, to one scheme."""

import re
from collections.abc import Mapping

import numpy as np

STEM = "resnet.embedder.embedder.convolution.weight"
LEFT_OUT = {
    "classifier.*": "ImageNet's classes",
    "*.num_batches_tracked": "PyTorch's own step counters",
}
_PARTS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
_TIMM = re.compile(r"(?:layer(\d)\.(\d+)\.)?(?:(conv|bn)(\d)|downsample\.([01]))\.(\w+)")


def standard_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give the tensors of timm or of a headless model the names of a transformers classifier."""
    return {_standard_name(name): tensor for name, tensor in tensors.items()}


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
