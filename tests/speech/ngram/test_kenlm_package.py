"""A KenLM binary gets the package that it needs, or advice that does without it."""

import json
import sys
import zipfile

import pytest

from common.errors import InputError
from common.speech.ngram import kenlm_package
from tests import support

STORED = support.ROOT / "tests/stored/kenlm"


@pytest.fixture(autouse=True)
def attached(tmp_path, monkeypatch):
    """Return an input folder. What is installed goes into a folder of the test's own."""
    (folder := tmp_path / "input/kit/wheels").mkdir(parents=True)
    (target := tmp_path / "installed").mkdir()
    monkeypatch.setenv("KAGGLE_CACHE_MOUNT_FOLDER", str(tmp_path / "input"))
    monkeypatch.syspath_prepend(target)
    install = kenlm_package.install
    pip = install._pip
    monkeypatch.setattr(install, "_pip", lambda names, _: pip([f"--target={target}", *names], {}))
    yield folder
    sys.modules.pop("kenlm", None)


def go_offline(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "")


def test_offline_with_a_wheel_for_another_python_it_says_what_works(attached, monkeypatch):
    go_offline(monkeypatch)
    (attached / "kenlm-0.3.0-cp39-cp39-linux_x86_64.whl").touch()
    with pytest.raises(InputError, match=r"built.bin is in KenLM's.*08_offline_kit.*LM_TEXT"):
        kenlm_package.open_binary(STORED / "built.bin")


def test_offline_it_installs_an_attached_wheel(attached, monkeypatch):
    go_offline(monkeypatch)
    tag = f"cp3{sys.version_info.minor}-none-any"
    files = {
        "kenlm.py": "Model = str",
        "kenlm-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: kenlm\nVersion: 1\n",
        "kenlm-1.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        "kenlm-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(attached / f"kenlm-1-{tag}.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    assert kenlm_package.open_binary(STORED / "built.bin") == str(STORED / "built.bin")


@pytest.mark.slow
def test_it_is_compiled_and_scores_as_the_arpa_file_does():
    model = kenlm_package.open_binary(STORED / "built.bin")
    for sentence, expected in json.loads((STORED / "scores.json").read_text())["built"].items():
        assert model.score(sentence) == pytest.approx(expected, abs=1e-4)
