"""Freeze a pretrained model but for a small part: low-rank updates (LoRA), adapters or a head."""

import contextlib
from collections.abc import Sequence

import keras

from common import parameters, weights
from common.models import keras_internals, layers, steps

SCALE = 2  # What multiplies each update: alpha over the rank.


def train_only(
    model: steps.Model, kept: Sequence[keras.Variable], *, rank: int = 0, seed: int = 0
) -> None:
    """Freeze all of `model` but `kept`, and give each frozen dense layer an update of `rank`.

    Checkpoints leave out what is frozen here, since building the model again gives it back.
    """
    parameters.at_least(0, LORA_RANK=rank)
    spared = set(map(id, kept))
    frozen = [weight for weight in model.weights if id(weight) not in spared]
    for weight in frozen:
        weight.trainable = False
    model.fixed = frozenset(weight.path for weight in frozen)
    for layer in keras_internals.all_layers(model) if rank else []:
        if isinstance(layer, layers.Dense) and not layer.kernel.trainable:
            _add_update(layer, rank, seed)


def _add_update(layer: layers.Dense, rank: int, seed: int) -> None:
    """Add A at random and B at zero, so that training starts from the pretrained function."""
    path, inputs = layer.kernel.path, layer.kernel.shape[0]
    first = weights.first_values(seed, path, (inputs, rank), (2 / inputs) ** 0.5)
    with contextlib.ExitStack() as scopes:
        for name in path.split("/")[:-2]:  # So that its path is beside the kernel's.
            scopes.enter_context(keras.name_scope(name))
        layer.enable_lora(rank, SCALE * rank, a_initializer="zeros")
    layer.lora_kernel_a.assign(first)
