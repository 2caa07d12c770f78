"""A release's notebooks run on today's `common`, and what they wrote opens and resumes."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks import cells
from tests import support
from tests.releases import pin, surface

RUNS = [
    pytest.param(release, name, run, id=f"{release.name}-{name}")
    for release in sorted(pin.STORED.iterdir())
    for name, run in json.loads((release / "runs.json").read_text()).items()
]
TRAINING_RUNS = [each for each in RUNS if "resumed_losses" in each.values[2]]
OTHER_RUNS = [each for each in RUNS if each not in TRAINING_RUNS]
either_notebook = pytest.mark.parametrize("whose", ["released", "today's"])


@pytest.fixture
def stored(release, name, tmp_path, monkeypatch):
    """Work in a copy of the release's files, and return the run's own folder there."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "work"))
    return tmp_path / "work/runs" / name


@pytest.fixture
def notebook(release, name, whose):
    return (release if whose == "released" else support.ROOT) / f"notebooks/{name}.ipynb"


def assert_writes_all_outputs(run, folder):
    assert list(surface.breaks(run["outputs"], surface.outputs(folder))) == []


@either_notebook
@pytest.mark.parametrize(("release", "name", "run"), OTHER_RUNS)
def test_a_notebook_that_does_not_train_writes_the_same_files(notebook, run, stored):
    cells.Run(notebook, folder := stored.with_name("fresh"), run["parameters"]).finish()
    assert_writes_all_outputs(run, folder)


@pytest.mark.parametrize(("release", "name", "run"), TRAINING_RUNS)
def test_a_released_notebook_trains_on_from_a_released_model(release, name, run, stored):
    parameters = run["parameters"] | {"MODEL": str(stored / "model")}
    done = support.NotebookRun(release / f"notebooks/{name}.ipynb", stored.parents[1], **parameters)
    assert_writes_all_outputs(run, done.output)
    assert "Newly initialised" not in done.printed and "Left out" not in done.printed

    # The baseline is the stored model, so it scores what that did when it was exported.
    scores = json.loads((stored / "metrics.json").read_text())
    del scores["examples"], scores["step"]
    history = done.csv("history.csv")
    assert history.loc[0, list(scores)].to_dict() == pytest.approx(scores, rel=1e-4)
    assert history["step"].tolist() == [0, 1, 2]


@either_notebook
@pytest.mark.parametrize(("release", "name", "run"), TRAINING_RUNS)
def test_a_released_run_resumes_as_it_did_then(notebook, run, stored):
    printed = cells.Run(notebook, stored, run["parameters"] | {"STEPS": pin.RESUMED_STEPS}).finish()
    assert "Resuming after step 2" in printed and not (stored / "previous").exists()
    is_speech = stored.name.startswith("02")
    assert ("lack the original text" in printed) == is_speech
    losses = pd.read_csv(stored / "history.csv")["loss"][1:]
    np.testing.assert_allclose(losses, run["resumed_losses"], rtol=1e-3)


@pytest.mark.parametrize(("release", "name", "run"), TRAINING_RUNS)
def test_todays_notebook_writes_the_same_files(name, run, stored):
    folder = stored.with_name("fresh")
    cells.Run(name, folder, run["parameters"]).finish()
    assert_writes_all_outputs(run, folder)


@either_notebook
@pytest.mark.parametrize(("release", "name", "run"), TRAINING_RUNS)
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
