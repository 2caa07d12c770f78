"""Where each tensor of a transformers wav2vec2 checkpoint lives in the Keras model."""

import math
from collections.abc import Mapping

import numpy as np

from common import weights
from common.speech.wav2vec2 import Wav2Vec2ForCTC
from common.weights import Link

__all__ = ["links"]

_POSITIONS = "wav2vec2.encoder.pos_conv_embed.conv"
_OLD_NAMES = {
    f"{_POSITIONS}.weight_g": f"{_POSITIONS}.parametrizations.weight.original0",
    f"{_POSITIONS}.weight_v": f"{_POSITIONS}.parametrizations.weight.original1",
}
_BODY = ("feature_extractor.", "feature_projection.", "encoder.", "masked_spec_embed")
_CONVOLUTION_AXES = (2, 1, 0)  # (outputs, inputs, width) to (width, inputs, outputs)
_BLOCK_PARTS = (
    *(f"attention.{name}_proj" for name in ("q", "k", "v", "out")),
    "layer_norm",
    "feed_forward.intermediate_dense",
    "feed_forward.output_dense",
    "final_layer_norm",
)

LEFT_OUT = {
    "quantizer.*": "used only in pretraining",
    "project_q.*": "used only in pretraining",
    "project_hid.*": "used only in pretraining",
    "wav2vec2.masked_spec_embed": "the config has no SpecAugment",
}
MAY_BE_NEW = {"wav2vec2.masked_spec_embed": "only SpecAugment uses it"}


def standard_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Rename the tensors of older or headless checkpoints as `Wav2Vec2ForCTC` does today."""
    renamed = {}
    for name, tensor in tensors.items():
        standard = f"wav2vec2.{name}" if name.startswith(_BODY) else name
        standard = _OLD_NAMES.get(standard, standard)
        # A tensor stored under two spellings keeps the odd one, and is reported as unexpected.
        renamed[name if standard in tensors else standard] = tensor
    return renamed


def links(model: Wav2Vec2ForCTC) -> list[Link]:
    """Return a link for every weight of `model`."""
    std = model.config.initializer_range
    found = []
    for index, convolution in enumerate(model.feature_encoder.convolutions):
        name = f"wav2vec2.feature_extractor.conv_layers.{index}"
        he_std = math.sqrt(2 / math.prod(convolution.kernel.shape[:2]))
        found.append(Link(f"{name}.conv.weight", convolution.kernel, _CONVOLUTION_AXES, he_std))
        if convolution.use_bias:
            found.append(Link(f"{name}.conv.bias", convolution.bias))
        if index < len(model.feature_encoder.norms):
            found += weights.norm(f"{name}.layer_norm", model.feature_encoder.norms[index])

    found += weights.norm("wav2vec2.feature_projection.layer_norm", model.feature_norm)
    projection_std = model.config.conv_dim[-1] ** -0.5
    found += weights.dense(
        "wav2vec2.feature_projection.projection", model.projection, projection_std
    )
    if model.mask_embedding is not None:
        found.append(Link("wav2vec2.masked_spec_embed", model.mask_embedding, std=std))
    name = f"{_POSITIONS}.parametrizations.weight"
    found += [
        Link(f"{name}.original0", model.positions.magnitude, _CONVOLUTION_AXES),
        Link(f"{name}.original1", model.positions.direction, _CONVOLUTION_AXES, std),
        Link(f"{_POSITIONS}.bias", model.positions.bias),
        *weights.norm("wav2vec2.encoder.layer_norm", model.encoder_norm),
    ]
    for index, block in enumerate(model.blocks):
        found += weights.block(f"wav2vec2.encoder.layers.{index}", block, _BLOCK_PARTS, std)
    return found + weights.dense("lm_head", model.head, std)
