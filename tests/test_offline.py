"""A kit and a bundle hold what an offline run reads of a hub model, and no other weights."""

import shutil

import huggingface_hub
import nbformat
import pytest
from huggingface_hub.utils import filter_repo_objects

from common import cli, offline
from common.cli import wheels
from common.hub import downloads
from common.speech import language_model
from common.speech.ngram import kenlm_package

NEEDED = {
    "config.json": '{"model_type": "wav2vec2"}',
    "alphabet.json": "{}",
    "pytorch_model.bin": "",
    "language_model/5gram.bin": "mmap lm ",
    "language_model/attrs.json": "{}",
    "language_model/unigrams.txt": "",
}
UNUSED = dict.fromkeys(["pytorch_model.generator.bin", "training_args.bin", "tf_model.h5"], "")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Return the cache of a hub that has one model, and heeds patterns as the real one does."""
    folder, files = tmp_path / "cache/snapshots/0", NEEDED | UNUSED

    def download(name, **patterns):
        for file in filter_repo_objects(files, **patterns):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(files[file])
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(downloads, "download", downloads.download.__wrapped__)
    monkeypatch.setattr(wheels, "download_lacking", lambda folder, python: None)
    monkeypatch.setenv("KAGGLE_CACHE_MOUNT_FOLDER", str(tmp_path / "input"))
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}


def test_a_kit_has_the_language_model_and_not_the_generator(tmp_path, snapshot, monkeypatch):
    (kit := tmp_path / "input/kit").mkdir(parents=True)
    monkeypatch.setattr(kenlm_package, "build_wheel", lambda to, _: (to / "kenlm.whl").touch())
    offline.write_kit(["owner/speech"], kit)
    assert (kit / "wheels/kenlm.whl").is_file()
    assert files_in(snapshot) == files_in(packed := kit / "models/owner--speech") == set(NEEDED)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert language_model.find("owner/speech") == packed / "language_model/5gram.bin"


def test_a_bundles_model_serves_as_its_lm_whatever_else_is_cached(tmp_path, snapshot):
    huggingface_hub.snapshot_download("owner/speech", ignore_patterns="*/*")
    values = ["-p", "MODEL", "owner/speech", "-p", "LM", "owner/speech", "--user", "me"]
    out = tmp_path / "out"
    assert cli.main(["kaggle", "03", *values, "--output", str(out)]) == 0
    assert files_in(out / "model") == {*NEEDED, "dataset-metadata.json"}
    exec(nbformat.read(*out.glob("kernel/*.ipynb"), 4).cells[1].source, got := {})
    mount = shutil.copytree(out / "model", tmp_path / "input/datasets" / got["MODEL"])
    assert language_model.find(got["LM"]) == mount / "language_model/5gram.bin"
