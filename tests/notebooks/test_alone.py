"""A notebook by itself, with no installation of ours, no build tool and no network."""

import json
import shutil

import pytest

from benchmarks import cells
from common import offline
from common.cli import catalogue, wheels
from tests import live, support

SAMPLES = {"STRIDE": 60, "WORKERS": 2, "RASTER_SIZE": 32, "PIXEL_SIZE": 2}


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """Return a kernel's variables. They hide this checkout, and refuse all but the loopback."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.path[:] = [p for p in sys.path if p != {str(support.ROOT)!r}]\n"
        "def guard(event, given):\n"
        "    if event == 'socket.getaddrinfo' and given[0] not in ('localhost', '127.0.0.1'):\n"
        "        raise OSError('There is no network.')\n"
        "    is_ip = event == 'socket.connect' and isinstance(given[1], tuple)\n"
        "    if is_ip and given[1][0] != '127.0.0.1':\n"
        "        raise OSError('There is no network.')\n"
        "sys.addaudithook(guard)\n"
    )
    (inputs := tmp_path / "input").mkdir()
    variables = {"PYTHONPATH": folder, "KAGGLE_CACHE_MOUNT_FOLDER": inputs, "PIP_NO_INDEX": 1}
    variables |= {"HOME": tmp_path / "home", "HF_HOME": tmp_path / "home/hub"}
    return {name: str(value) for name, value in variables.items()}


def copy_project(target):
    target.mkdir(parents=True)
    for name in ("common", "data_samples", "full_runs", "notebooks"):
        debris = shutil.ignore_patterns("__pycache__")
        shutil.copytree(support.ROOT / name, target / name, ignore=debris)
    for name in ("tpu_notebooks.py", "pyproject.toml", "LICENSE"):
        shutil.copy(support.ROOT / name, target)
    return target


def add_strangers(*folders):
    for folder in folders:
        (folder / "common").mkdir(parents=True)
        (folder / "common/__init__.py").write_text("whose = 'another'")


def test_from_a_zip_that_kaggle_unpacked_beside_other_peoples_common(tmp_path, bare):
    project = copy_project(tmp_path / "input/datasets/someone/code/a/b/tpu-notebooks-main")
    add_strangers(tmp_path / "input/another", tmp_path / "work")
    before = sorted(project.rglob("*"))
    with live.Kernel(tmp_path / "work", **bare, PYTHONDONTWRITEBYTECODE="1") as kernel:
        assert kernel.value("__import__('common').whose") == "another"
        kernel.open("05", MODEL="tiny", STEPS=2, NUM_BUCKETS=1)
        kernel.run()
        assert kernel.value("str(paths.samples())") == str(project / "data_samples")
    scores = json.loads((tmp_path / "work/outputs/05_roberta_classifier/metrics.json").read_text())
    assert scores["examples"] == 96 and sorted(project.rglob("*")) == before


def test_from_a_zip_dropped_into_colabs_files_with_workers(tmp_path, bare):
    copy_project(tmp_path / "packed/tpu-notebooks-main")
    add_strangers(tmp_path / "work")
    shutil.make_archive(tmp_path / "work/a data set", "zip", tmp_path / "site")
    with live.Kernel(tmp_path / "work", **bare) as kernel:
        kernel.open("06", **SAMPLES)
        assert "is absent. Attach its ZIP" in kernel.run(may_fail=True).error
        shutil.make_archive(tmp_path / "work/code (1)", "zip", tmp_path / "packed")
        assert "Wrote " in kernel.run().text
        assert kernel.value("str(paths.samples())").startswith(str(tmp_path / "home"))


def test_a_kit_is_all_that_an_offline_run_needs(tmp_path, bare, monkeypatch):
    stored = support.ROOT / "tests/stored/releases/ab351d8/runs/05_roberta_classifier/model"
    pythons = []
    monkeypatch.setattr("common.hub.downloads.download", lambda *_: stored)
    monkeypatch.setattr(wheels, "download_lacking", lambda folder, python: pythons.append(python))
    (kit := tmp_path / "input/notebooks/someone/kit/outputs/08_offline_kit").mkdir(parents=True)
    offline.write_kit(["Someone/dates", "tiny"], kit)
    assert {"3.12", "3.13"} <= set(pythons)
    assert offline.contents(kit)["files"].to_dict() == {"wheels": 2, "models/someone--dates": 4}

    # As Kaggle mounts an output of very many files.
    shutil.make_archive(kit.parents[1] / "_output_", "zip", kit.parents[1], "outputs")
    shutil.rmtree(kit.parent)
    (tmp_path / "scratch").mkdir()
    bare["TMPDIR"] = str(tmp_path / "scratch")

    (tmp_path / "test.csv").write_text("id,text\na,1 May 1999\n")
    with live.Kernel(tmp_path / "work", **bare) as kernel:
        kernel.open("05", MODEL="someone/dates", TEST_DATA=[str(tmp_path / "test.csv")])
        assert kernel.run(may_fail=True).error == "SystemExit: 0"
        (kit,) = tmp_path.glob("scratch/kit-*/outputs/08_offline_kit")
        assert kernel.value("str(checkpoint.folder)") == str(kit / "models/someone--dates")
        found = "[str(f) for f in sys.modules['common.install']._wheel_folders('')]"
        assert kernel.value(found) == [str(kit / "wheels")]
    assert (tmp_path / "work/outputs/05_roberta_classifier/test_predictions.csv").exists()


def test_the_kit_refuses_a_folder_as_a_model(tmp_path):
    with pytest.raises(RuntimeError, match="is a folder, and the kit takes hub names"):
        cells.Run("08", tmp_path / "kit", {"MODEL": [str(tmp_path)]}).finish()


def test_every_notebook_has_the_same_set_up_cell():
    found = (catalogue.Notebook(name).with_values({}).cells[3] for name in catalogue.notebooks())
    (source,) = {cell.source for cell in found}
    assert "tpu_notebooks" in source and len(source.splitlines()) <= 25
