"""Gather the wheels that Kaggle's images need to run the notebooks offline."""

import email
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from common import install, paths, progress
from common.errors import InputError
from common.notebook import credentials

FOLDER = "wheels"
# The Python of the TPU image, and that of the CPU and GPU image, which scores competitions. Each
# keeps its own NumPy, so the wheels must suit that.
KAGGLE_NUMPY = {"3.12": "numpy==2.4.*", "3.13": "numpy==2.1.*"}
# What both have: tpu/requirements.in of Kaggle/docker-python, and what those cannot do without.
# The TPU image's transformers is too old, so that travels, with the libraries that it needs.
ON_KAGGLE = (
    *("filelock", "ipykernel", "joblib", "keras", "matplotlib", "nbformat"),
    *("opencv-python-headless", "packaging", "pandas", "papermill", "protobuf", "pyarrow"),
    *("pyyaml", "scikit-learn", "scipy", "tqdm"),
)
_WHEEL_FILES = {
    "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "entry_points.txt": "[console_scripts]\ntpu-notebooks = common.cli:main\n",
}
_SHIPPED = ("data_samples", "notebooks", "full_runs")
_DEBRIS = {"__pycache__", ".ipynb_checkpoints"}
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 37))]
_UV_PLATFORM = "x86_64-manylinux_2_36"


def gather(folder: Path, others: Iterable[str] = ()) -> list[str]:
    """Fill a new folder for both images and any `others`, and return all those Pythons.

    They share the folder, since most wheels suit them all, and pip takes the ones that fit.
    """
    folder.mkdir(parents=True)
    own = write_own(folder)
    # A set-up cell can see this inside an `_output_.zip`, where it cannot look into a wheel.
    with zipfile.ZipFile(own) as wheel:
        wheel.extract("tpu_notebooks.py", folder)
    pythons = sorted({*KAGGLE_NUMPY, *others})
    for python in pythons:
        with progress.waiting(f"Downloading wheels for Python {python}"):
            download_lacking(folder, python)
    return pythons


def write_own(folder: Path) -> Path:
    """Pack this very copy as a wheel. It may have no source tree, and needs no build tool."""
    metadata, package = install.metadata(), Path(__file__).parents[1]
    stem = f"tpu_notebooks-{email.message_from_string(metadata)['Version']}"
    roots = {"": package, **{name: paths.shipped(name) for name in _SHIPPED}}
    licences = [package.with_name(f"{stem}.dist-info") / "licenses", package.parent]
    licence = next(path for each in licences if (path := each / "LICENSE").is_file())
    files = {"tpu_notebooks.py": package.with_name("tpu_notebooks.py")}
    files[f"{stem}.dist-info/licenses/LICENSE"] = licence
    for name, root in roots.items():
        found = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
        files |= {f"common/{name}/{p}": root / p for p in found if _DEBRIS.isdisjoint(p.parts)}
    with tempfile.TemporaryDirectory() as tree:
        for name, source in files.items():
            (target := Path(tree, name)).parent.mkdir(parents=True, exist_ok=True)
            _copy(source, target)
        for name, text in {**_WHEEL_FILES, "METADATA": metadata}.items():
            Path(tree, f"{stem}.dist-info", name).write_text(text, "utf-8")
        _run(["wheel", "pack", f"--dest-dir={folder}", tree], f"Check that {folder} is writable.")
    return folder / f"{stem}-py3-none-any.whl"


def download_lacking(folder: Path, python: str) -> None:
    """Download our requirements that the image lacks, and theirs, for its Python on Linux.

    uv chooses them, because pip would go by this machine's Python and system.
    """
    target = ["--only-binary=:all:", f"--python-version={python}"]
    advice = f"They are for Python {python}. Check that the internet is on"
    advice += "." if python in KAGGLE_NUMPY else ", and for the command, --python."
    with tempfile.TemporaryDirectory() as scratch:
        wanted, present, chosen = (Path(scratch, f"{name}.txt") for name in ("in", "has", "out"))
        numpy = KAGGLE_NUMPY.get(python, "numpy")
        wanted.write_text("\n".join([*map(str, install.requirements()), numpy]))
        present.write_text("\n".join(ON_KAGGLE))
        options = [f"--python={sys.executable}", f"--python-platform={_UV_PLATFORM}", *target]
        options += [f"--excludes={present}", "--no-emit-package=numpy", f"--output-file={chosen}"]
        _run(["uv", "pip", "compile", str(wanted), *options], advice)
        options = [*(f"--platform={platform}" for platform in _PLATFORMS), *target]
        _run(
            ["pip", "download", "--no-deps", f"--dest={folder}", "-r", str(chosen), *options],
            advice,
        )


def _copy(source: Path, target: Path) -> None:
    """Copy without the mode, which may be read-only, or a token that was typed into a clone."""
    if source.suffix == ".ipynb":
        target.write_text(credentials.redact_json(source.read_text("utf-8")), "utf-8")
    elif source.suffix == ".yaml":  # Latin-1 leaves every other byte as it is.
        target.write_text(credentials.redact(source.read_text("latin-1")), "latin-1")
    else:
        shutil.copyfile(source, target)


def _run(command: list[str], advice: str) -> None:
    result = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    if result.returncode:
        said = credentials.redact(result.stderr)[-1000:]  # The cut could halve a URL.
        raise InputError(f"{command[0]} could not gather the wheels:\n{said}\n{advice}")
