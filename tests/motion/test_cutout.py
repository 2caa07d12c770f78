import itertools

import keras
import numpy as np
import pytest

from common.motion import cutout, data, pretrained
from common.training import description, migration
from tests import support
from tests.motion import helpers


def by_slices(images, patches):
    blanked = images.copy()
    for image, own in zip(blanked, patches, strict=True):
        for (top, left), (bottom, right) in own:
            image[:, top:bottom, left:right] = 0
    return blanked


@pytest.mark.parametrize("chance", [0, 0.3, 1])
def test_patches_lie_within_the_raster_and_come_by_their_chance(chance):
    patches = cutout.patches(4000, 64, chance, np.random.default_rng(0))
    cut = patches[patches.any(axis=(1, 2, 3))]
    assert len(cut) / 4000 == pytest.approx(chance, abs=0.02)
    if chance:
        assert (cut.min(), cut.max()) == (0, 64)
        assert set(np.diff(cut, axis=2).ravel()) == set(range(4, 17))


@pytest.mark.both_backends
def test_a_step_with_patches_is_the_step_on_rasters_blanked_by_hand(motion_records):
    source = data.open_splits(motion_records, motion_records)[0]
    with data.for_training(source, 8, seed=0, cutout_chance=0.7) as batches:
        inputs, *rest = next(batches)
    blanked = by_slices(inputs["image"], inputs["patches"])
    assert (blanked != inputs["image"]).any()
    np.testing.assert_array_equal(cutout.blank(inputs["image"], inputs["patches"]), blanked)

    def stepped(images, devices):
        with support.devices(devices):
            model = pretrained.build_model(pretrained.open_checkpoint("tiny"), helpers.SMALL)
            return support.loss_and_gradients(model, model.weight_links(), images, *rest)

    loss, gradients = stepped(inputs, 8 if keras.backend.backend() == "jax" else 1)
    expected_loss, expected = stepped(blanked, 1)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    np.testing.assert_allclose(
        gradients["head.weight"], expected["head.weight"], rtol=1e-3, atol=1e-2
    )


def test_a_resumed_run_blanks_the_same_patches(motion_records):
    source = data.open_splits(motion_records, motion_records)[0]

    def patches(start, seed=0):
        with data.for_training(source, 4, seed, start, cutout_chance=1) as batches:
            return [
                inputs["patches"].tolist() for inputs, *_ in itertools.islice(batches, 3 - start)
            ]

    assert patches(2) == (whole := patches(0))[2:] != whole[1:2] and patches(2, seed=1) != whole[2:]


def test_a_checkpoint_that_does_not_know_cutout_was_trained_without_it():
    state = migration.checkpoint({"step": 1, "identity": {}, "settings": {}, "progress": {}})
    stage = description.Stage(**state["progress"]["stages"][0])
    assert stage.changes(stage, {"CUTOUT": 0.5}) == ["CUTOUT was 0.0 and is now 0.5"]
    assert stage.changes(stage, {"CUTOUT": 0.0}) == []
