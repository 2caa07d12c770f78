"""The current release's notebooks run on today's `common`, and what any release wrote opens."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks import cells
from common import install
from tests import support
from tests.releases import pin, stand_ins, surface
from tests.releases.pin import CURRENT, FIRST

RUNS = {
    release.name: json.loads((release / "runs.json").read_text())
    for release in pin.STORED.iterdir()
}
NOTEBOOKS = {"released": pin.STORED / CURRENT / "notebooks", "today's": support.ROOT / "notebooks"}
TRAINING = [name for name, parameters in pin.PARAMETERS.items() if "STEPS" in parameters]
NOT_TRAINING = [name for name in pin.PARAMETERS if name not in TRAINING]
RESUMABLE = {
    release: [name for name, run in runs.items() if "resumed_losses" in run]
    for release, runs in RUNS.items()
}


def cases(whose, release, names, *, usual=None):
    """Return a case for each of a release's runs. If some are `usual`, the others are slow."""
    marks = {name: [] if usual is None or name in usual else [pytest.mark.slow] for name in names}
    return [pytest.param(whose, release, name, marks=marks[name]) for name in names]


def each(*groups):
    return pytest.mark.parametrize(("whose", "release", "name"), [c for g in groups for c in g])


@pytest.fixture
def run(release, name):
    """Return a run's entry. That of the first release leaves out what all its runs share."""
    return {"notebook": name, "resume_with": pin.MORE_STEPS} | RUNS[release][name]


@pytest.fixture
def stored(release, name, tmp_path, monkeypatch):
    """Work in a copy of the release's files, and return the run's own folder there."""
    work = shutil.copytree(pin.STORED, tmp_path / "releases") / release
    monkeypatch.chdir(work)
    return work / "runs" / name


@pytest.fixture
def notebook(whose, run, tmp_path):
    path = NOTEBOOKS[whose] / f"{run['notebook']}.ipynb"
    if "second_stage" in run:
        return pin.edit(path, tmp_path / path.name, second_stage=run["second_stage"])
    return path


def assert_writes_all_outputs(run, folder):
    assert list(surface.breaks(run["outputs"], surface.outputs(folder))) == []


def assert_same_predictions(folder, expected):
    found = pd.read_csv(folder / "test_predictions.csv")[expected.columns]
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3)


def assert_same_scores(folder, expected):
    found = json.loads((folder / "metrics.json").read_text())
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@each(
    cases("released", CURRENT, NOT_TRAINING),
    *(cases("today's", release, NOT_TRAINING, usual=["03_speech_inference"]) for release in RUNS),
)
def test_a_notebook_that_does_not_train_writes_the_same_files(notebook, run, stored):
    cells.Run(notebook, folder := stored.with_name("fresh"), run["parameters"]).finish()
    assert_writes_all_outputs(run, folder)


@each(
    cases("released", CURRENT, TRAINING),
    cases("today's", CURRENT, [*TRAINING, "05_lora"], usual=[]),
    cases("today's", FIRST, TRAINING, usual=["04_t5_text_to_text"]),
)
def test_a_notebook_trains_on_from_a_released_model(notebook, run, stored):
    parameters = run["parameters"] | {"MODEL": str(stored / "model")}
    if run["notebook"] == pin.CLASSIFIER:  # One in a real kernel, which is slow to start.
        done = support.NotebookRun(notebook, stored.parents[1], **parameters)
        folder, printed = done.output, done.printed
    else:
        printed = cells.Run(notebook, folder := stored.with_name("on"), parameters).finish()
    assert_writes_all_outputs(run, folder)
    assert "Newly initialised" not in printed and "Left out" not in printed

    # The baseline is the stored model, so it scores what that did when it was exported.
    scores = json.loads((stored / "metrics.json").read_text())
    del scores["examples"], scores["step"]
    history = pd.read_csv(folder / "history.csv")
    assert history.loc[0, list(scores)].to_dict() == pytest.approx(scores, rel=1e-4)
    assert history["step"].tolist() == [0, 1, 2]


def assert_resumed_as_the_release_did(run, stored_step, printed, folder):
    assert f"Resuming after step {stored_step}" in printed and not list(folder.rglob("previous"))
    np.testing.assert_allclose(pin.losses(folder), run["resumed_losses"], rtol=1e-3)
    if "resumed_test_predictions" in run:
        assert_same_predictions(folder, pd.DataFrame(run["resumed_test_predictions"]))
        assert_same_scores(folder, run["resumed_metrics"])


def last_step(folder):
    (checkpoint,) = folder.rglob("checkpoints/step-*")
    return int(checkpoint.stem.removeprefix("step-"))


@each(
    *(cases("today's", release, names) for release, names in RESUMABLE.items()),
    cases("released", CURRENT, RESUMABLE[CURRENT], usual=["02_second_stage"]),
)
def test_a_released_run_resumes_in_its_own_folder(release, notebook, run, stored):
    step = last_step(stored)
    printed = cells.Run(notebook, stored, run["parameters"] | run["resume_with"]).finish()
    assert_resumed_as_the_release_did(run, step, printed, stored)
    has_first_records = run["notebook"] == pin.SPEECH and (release == FIRST or "continues" in run)
    assert ("lack the original text" in printed) == has_first_records


@each(*(cases("today's", release, names, usual=[]) for release, names in RESUMABLE.items()))
def test_a_released_run_resumes_from_another_folder(notebook, run, stored):
    parameters = run["parameters"] | run["resume_with"] | {"RESUME_FROM": str(stored)}
    printed = cells.Run(notebook, folder := stored.with_name("resumed"), parameters).finish()
    assert_resumed_as_the_release_did(run, last_step(stored), printed, folder)


@each(cases("today's", CURRENT, ["05_folds"]), cases("released", CURRENT, ["05_folds"], usual=[]))
def test_finished_folds_are_not_trained_again_and_predict_as_they_did(notebook, run, stored):
    predictions = pd.read_csv(stored / "test_predictions.csv")
    scores, history = json.loads((stored / "metrics.json").read_text()), pin.losses(stored)
    for name in ("test_predictions.csv", "metrics.json"):
        (stored / name).unlink()
    printed = cells.Run(notebook, stored, run["parameters"]).finish()
    assert "Fold 2 of 2 is finished" in printed and not list(stored.rglob("previous"))
    assert pin.losses(stored) == history
    assert_same_predictions(stored, predictions)
    assert_same_scores(stored, scores)


@each(cases("released", CURRENT, [pin.KIT]))
def test_the_kits_notebook_writes_the_same_files(notebook, run, stored):
    folder = stored.with_name("fresh")
    cells.Run(notebook, folder, run["parameters"], before=stand_ins.hub_and_no_wheels).finish()
    assert_writes_all_outputs(run, folder)


@pytest.mark.parametrize(("release", "name"), [(CURRENT, pin.KIT)])
def test_a_released_kit_supplies_its_model_and_wheels(run, stored, tmp_path, monkeypatch):
    kit = shutil.copytree(stored, tmp_path / "input/notebooks/someone/kit/outputs" / pin.KIT)
    (kit / "wheels").mkdir()
    for wheel in run["wheels"]:
        (kit / "wheels" / wheel).touch()
    monkeypatch.setenv("KAGGLE_CACHE_MOUNT_FOLDER", str(tmp_path / "input"))
    assert list(install._wheel_folders("")) == [kit / "wheels"]

    (model,), folder = run["parameters"]["MODEL"], stored.with_name("offline")
    parameters = {"MODEL": model, "TEST_DATA": "data/valid.csv"}
    cells.Run(pin.CLASSIFIER, folder, parameters, before=stand_ins.no_hub).finish()
    trained = stored.with_name(pin.CLASSIFIER)
    assert_same_predictions(folder, pd.read_csv(trained / "test_predictions.csv"))


@each(cases("today's", CURRENT, TRAINING), cases("released", CURRENT, TRAINING, usual=[]))
def test_preflight_takes_in_every_step_of_a_notebook(notebook, name, run, stored):
    folder = stored.with_name("preflight")
    cells.Run(notebook, folder, run["parameters"] | {"PREFLIGHT": "v5e-1"}).finish()
    report = json.loads((folder / "preflight.json").read_text())
    steps = ["train", "evaluate", *["generate"] * name.startswith("04")]
    assert [shape["step"] for shape in report["shapes"]] == steps
    keys = {"format_version", "target", "precision", "fits", "peak_gib", "limit_gib", "advice"}
    assert keys <= report.keys() and report["fits"] is not False
    keys = {"shape", "memory_gib", "flops", "compile_seconds", "fits"}
    assert all(keys <= shape.keys() for shape in report["shapes"])
