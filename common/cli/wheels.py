"""Gather the wheels that Kaggle's TPU image needs to run the notebooks offline."""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import install, paths
from common.errors import InputError

# From tpu/requirements.in of Kaggle/docker-python, and what those cannot do without.
ON_KAGGLE = (
    *("filelock", "huggingface-hub", "ipykernel", "joblib", "keras", "matplotlib", "nbformat"),
    *("numpy", "opencv-python-headless", "packaging", "pandas", "papermill", "protobuf", "pyarrow"),
    *("pyyaml", "safetensors", "scikit-learn", "scipy", "tokenizers", "tqdm", "transformers"),
)
_SHIPPED = ("data_samples", "notebooks", "full_runs")
_DEBRIS = ("__pycache__", ".ipynb_checkpoints")
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 37))]
_UV_PLATFORM = "x86_64-manylinux_2_36"


def write_own(folder: Path) -> Path:
    """Pack this very installation as a wheel. It may have no source tree to build from."""
    own = importlib.metadata.distribution(install.DISTRIBUTION)
    stem, debris = f"tpu_notebooks-{own.version}", shutil.ignore_patterns(*_DEBRIS)
    roots = {"": Path(__file__).parents[1], **{name: paths.shipped(name) for name in _SHIPPED}}
    with tempfile.TemporaryDirectory() as tree:
        for name, root in roots.items():
            shutil.copytree(root, Path(tree, "common", name), ignore=debris, dirs_exist_ok=True)
        (info := Path(tree, f"{stem}.dist-info")).joinpath("licenses").mkdir(parents=True)
        for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
            (info / name).write_text(own.read_text(name) or "", "utf-8")
        _run(["wheel", "pack", f"--dest-dir={folder}", tree], "Check that --output is writable.")
    return folder / f"{stem}-py3-none-any.whl"


def download_lacking(folder: Path, python: str) -> None:
    """Download our requirements that the image lacks, and theirs, for its Python on Linux.

    uv chooses them, because pip would go by this machine's Python and system.
    """
    target = ["--only-binary=:all:", f"--python-version={python}"]
    advice = f"Check --python, which is {python}, and that the internet is on."
    with tempfile.TemporaryDirectory() as scratch:
        wanted, present, chosen = (Path(scratch, f"{name}.txt") for name in ("in", "has", "out"))
        wanted.write_text("\n".join(map(str, install.requirements())))
        present.write_text("\n".join(ON_KAGGLE))
        options = [f"--python={sys.executable}", f"--python-platform={_UV_PLATFORM}", *target]
        options += [f"--excludes={present}", f"--output-file={chosen}"]
        _run(["uv", "pip", "compile", str(wanted), *options], advice)
        options = [*(f"--platform={platform}" for platform in _PLATFORMS), *target]
        _run(
            ["pip", "download", "--no-deps", f"--dest={folder}", "-r", str(chosen), *options],
            advice,
        )


def _run(command: list[str], advice: str) -> None:
    result = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    if result.returncode:
        raise InputError(
            f"{command[0]} could not gather the wheels:\n{result.stderr[-1000:]}\n{advice}"
        )
