"""Notebooks 06 and 07, executed by papermill."""

import re
import shutil

import numpy as np
import pytest

from benchmarks import cells
from common.motion import pretrained, raster, submission
from common.motion.lyft import metrics
from tests import support
from tests.support import NotebookRun


def test_from_real_scenes_to_a_submission_that_scores_as_reported(tmp_path, real_data):
    lyft = real_data / "lyft"
    chopped = NotebookRun(
        "06",
        tmp_path,
        SCENES=str(lyft / "scenes/two_scenes.zarr"),
        CHOP_FRAMES=100,
        MAP_DIR=str(lyft),
    )
    assert chopped.json("manifest.json")["examples"] == len(chopped.csv("gt.csv")) == 12
    assert chopped.pictures == 3

    data = {"TRAIN_DATA": str(lyft / "scenes/single_scene.zarr"), "VALID_DATA": str(chopped.output)}
    small = {"MODEL": "tiny", "STEPS": 3, "BATCH_SIZE": 8, "STRIDE": 10}
    run = NotebookRun("07", tmp_path, CPU_DEVICES=8, AVERAGE_DECAY=0.9, **data | small)
    truth = submission.read(
        lyft / "reference/two_scenes/chopped_100/gt.csv", submission.TRUTH_COLUMNS
    )
    said = submission.read(run.output / "submission.csv")
    np.testing.assert_array_equal(said.keys, truth.keys)
    scores, reported = (
        metrics.score(said.offsets, said.weights, truth.offsets[:, 0], truth.weights),
        run.json("metrics.json"),
    )
    for name, values in scores.items():
        assert reported[name] == pytest.approx(values.mean(), rel=1e-4)
    assert reported["constant_velocity_nll"] < reported["stand_still_nll"]
    assert run.csv("predictions.csv")["id"].nunique() == reported["examples"] == 12
    moved, apart = map(float, re.findall(r"Largest difference from .*: (\S+)", run.printed))
    assert apart < 1e-5 and moved > 1e-2
    assert run.pictures == 5
    assert reported["baseline_nll"] == reported["constant_velocity_nll"]
    assert "loses to the baseline (constant velocity)" in run.printed
    assert "the export gives this model's outputs" in run.printed
    assert run.json("parameters.json")["RASTER_SIZE"] == 224
    assert "motion-prediction" in (run.output / "model/README.md").read_text()
    alone = shutil.copy(max(run.output.glob("checkpoints/*.safetensors")), tmp_path)
    assert pretrained.open_checkpoint(alone).geometry == raster.Geometry(224, 0.5, 10)

    options = {"MODEL": str(run.output / "model"), "VALID_DATA": str(chopped.output)}
    again = NotebookRun("07", tmp_path / "tf", BACKEND="tensorflow", BATCH_SIZE=8, **options)
    assert again.json("metrics.json")["nll"] == pytest.approx(reported["nll"], rel=1e-4)


@pytest.mark.slow
def test_a_small_model_beats_constant_velocity_on_the_samples(tmp_path, optimised):
    small = {"MODEL": "tiny", "RASTER_SIZE": 32, "PIXEL_SIZE": 2, "STRIDE": 20, "WORKERS": 1}
    run = NotebookRun("07", tmp_path, STEPS=150, LEARNING_RATE=1e-2, **small)
    scores, flags = (
        run.json("metrics.json"),
        np.load(support.ROOT / "data_samples/motion/scenes/mask.npz"),
    )
    assert scores["nll"] < scores["constant_velocity_nll"] / 2
    assert run.csv("submission.csv").shape == (flags["arr_0"].sum(), 305)


def test_with_only_test_data_it_writes_the_submission_and_nothing_else(tmp_path):
    runs = support.ROOT / "tests/stored/releases/ab351d8/runs"
    given = {"TEST_DATA": str(runs / "06_lyft_records"), "BATCH_SIZE": 4}
    folder, model = tmp_path / "a", {"MODEL": str(runs / "07_lyft_resnet/model")}
    assert "samples" not in cells.Run("07", folder, given | model).finish()
    assert [path.name for path in folder.glob("[!.]*")] == ["submission.csv"]
    found, then = (submission.read(f / "submission.csv") for f in (folder, runs / "07_lyft_resnet"))
    np.testing.assert_allclose(found.offsets, then.offsets, atol=1e-3)
    with pytest.raises(RuntimeError, match="has not been trained to predict paths"):
        cells.Run("07", tmp_path / "b", given | {"MODEL": "tiny"}).finish()
