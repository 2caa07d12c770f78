"""The names that wav2vec2 checkpoints give their tensors, and which of them may be left out."""

from collections.abc import Mapping

import numpy as np

from common.speech.model.wav2vec2 import POSITIONS

_OLD_NAMES = {
    f"{POSITIONS}.weight_g": f"{POSITIONS}.parametrizations.weight.original0",
    f"{POSITIONS}.weight_v": f"{POSITIONS}.parametrizations.weight.original1",
}
_BODY = ("feature_extractor.", "feature_projection.", "encoder.", "masked_spec_embed")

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
