"""What format version 1 stored must open whole."""

import shutil

import keras
import numpy as np
import pytest

from common import compiled
from common.motion import data
from common.speech import reader
from common.training import checkpoint_format, model_state
from tests import resumable, support, tiny_models
from tests.motion import helpers as motion_helpers
from tests.speech import helpers

V1 = support.ROOT / "tests/stored/v1"


def test_speech_records():
    train, valid = reader.index_splits(V1 / "speech", [])
    assert train[["id", "text"]].to_numpy().tolist() == [["a", "এক"], ["b", "দুই"]]
    np.testing.assert_allclose(reader.waveform(valid.iloc[0]), helpers.tone(seconds=0.1), atol=1e-4)


def test_motion_records():
    source = data.open_splits([], V1 / "motion")[1]
    found, maker = next(data.batches(source, 8)), motion_helpers.maker(stride=60)
    assert source.geometry == motion_helpers.SMALL and len(found["image"]) == 2
    for name, values in found.items():
        expected = [maker.example(0, row)[name] for row in maker.rows(0)[:2]]
        np.testing.assert_allclose(values, expected, atol=1e-5, err_msg=name)


def test_a_run_goes_on(tmp_path):
    whole = resumable.run(tmp_path / "whole").history
    resumed = resumable.run(shutil.copytree(V1 / "run", tmp_path / "run"))
    np.testing.assert_allclose(
        *(h.drop(columns="seconds") for h in (resumed.history, whole)), rtol=1e-5
    )
    assert not (tmp_path / "run/previous").exists()


@pytest.mark.parametrize("name", tiny_models.RELEASED)
def test_each_models_checkpoint(name):
    model, batch = tiny_models.compiled_model(name)
    (path,) = (V1 / f"{name}_model/checkpoints").iterdir()
    arrays, progress = checkpoint_format.read(path)
    variables = model_state.variables(model)
    assert arrays.keys() == variables.keys()
    model_state.restore(variables, arrays)
    assert model.optimizer.iterations.numpy() == 2
    found = keras.tree.flatten(compiled.function(model, model)(batch[0]))[0]
    np.testing.assert_allclose(found[0], progress["first_row"], atol=1e-4)
