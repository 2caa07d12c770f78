"""The wheels of a bundle are those for Kaggle's Python and system, and not this machine's."""

import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from common import install
from common.cli import wheels
from common.errors import InputError


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Make a folder of synthetic wheels the only place where uv and pip look."""
    (folder := tmp_path / "index").mkdir()
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{folder}']\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setattr(
        install, "requirements", lambda: [Requirement("first"), Requirement("keras")]
    )

    def add(name, version, *requires, tag="py3-none-any"):
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
        with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *lines, ""]))
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")

    for version in ("2.1.3", "2.4.0", "2.9.0"):
        add("numpy", version)
    return add


def test_markers_conflicts_and_what_the_image_has(tmp_path, index):
    minor = 13 if sys.version_info.minor == 12 else 12
    there = f"second; python_version == '3.{minor}'"
    index("first", 1, "native", "numpy", there, "absent; sys_platform == 'win32'")
    index("second", 1, "native<2")
    for version in (1, 2):
        index("native", version, tag=f"cp3{minor}-cp3{minor}-manylinux_2_28_x86_64")
        index("native", version, tag=f"cp3{minor}-cp3{minor}-win_amd64")
    wheels.download_lacking(tmp_path / "out", f"3.{minor}")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "first-1-py3-none-any.whl",
        f"native-1-cp3{minor}-cp3{minor}-manylinux_2_28_x86_64.whl",
        "second-1-py3-none-any.whl",
    ]


def test_transformers_travels_with_the_libraries_that_it_needs(tmp_path, index, monkeypatch):
    monkeypatch.setattr(install, "requirements", lambda: [Requirement("transformers")])
    names = ["huggingface_hub", "safetensors", "tokenizers"]
    index("transformers", 1, "numpy", *names)
    for name in names:
        index(name, 1)
    wheels.download_lacking(tmp_path / "out", "3.12")
    found = sorted(path.name.partition("-")[0] for path in (tmp_path / "out").iterdir())
    assert found == [*names, "transformers"]


def test_one_folder_serves_both_images_and_leaves_each_its_numpy(tmp_path, index):
    for minor in (12, 13):
        for version, numpy in enumerate(["numpy>=2", "numpy>=2.3", "numpy>=2.9"], 1):
            index("first", version, numpy, tag=f"cp3{minor}-cp3{minor}-manylinux_2_28_x86_64")
    assert wheels.gather(tmp_path / "out", ["3.12"]) == ["3.12", "3.13"]
    found = [path.name.split("-")[:3] for path in sorted(tmp_path.glob("out/*.whl"))]
    assert found[:-1] == [["first", "1", "cp313"], ["first", "2", "cp312"]]
    assert found[-1][0] == "tpu_notebooks"


def test_a_wheel_that_does_not_exist_is_named(tmp_path, index):
    index("first", 1, "absent")
    with pytest.raises(InputError, match=r"(?s)absent.*for Python 3\.11.*--python"):
        wheels.download_lacking(tmp_path / "out", "3.11")
