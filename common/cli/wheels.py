"""Gather the wheels that Kaggle's TPU image needs to run the notebooks offline."""

import base64
import hashlib
import importlib.metadata
import subprocess
import sys
import tempfile
import zipfile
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
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 37))]
_UV_PLATFORM = "x86_64-manylinux_2_36"


def write_own(folder: Path) -> Path:
    """Pack this very installation as a wheel. It may have no source tree to build from."""
    own = importlib.metadata.distribution(install.DISTRIBUTION)
    stem, package = f"tpu_notebooks-{own.version}", Path(__file__).parents[1]
    roots = {"common": package, **{f"common/{name}": paths.shipped(name) for name in _SHIPPED}}
    files = {
        f"{prefix}/{path.relative_to(root).as_posix()}": path.read_bytes()
        for prefix, root in roots.items()
        for path in sorted(root.rglob("*"))
        if path.is_file() and path.parent.name not in ("__pycache__", ".ipynb_checkpoints")
    }
    for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (own.read_text(name) or "").encode()
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[record] = "\n".join([*lines, f"{record},,\n"]).encode()
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content, zipfile.ZIP_DEFLATED)
    return path


def download_lacking(folder: Path, python: str) -> None:
    """Download our requirements that the image lacks, and theirs, for its Python on Linux.

    uv chooses them, because pip would go by this machine's Python and system.
    """
    with tempfile.TemporaryDirectory() as scratch:
        wanted, present, chosen = (Path(scratch, f"{name}.txt") for name in ("in", "has", "out"))
        wanted.write_text("\n".join(map(str, install.requirements())))
        present.write_text("\n".join(ON_KAGGLE))
        resolve = ["uv", "pip", "compile", f"--excludes={present}", f"--output-file={chosen}"]
        resolve += [f"--python={sys.executable}", f"--python-platform={_UV_PLATFORM}", str(wanted)]
        download = ["pip", "download", "--no-deps", f"--dest={folder}", f"--requirement={chosen}"]
        download += [f"--platform={platform}" for platform in _PLATFORMS]
        for tool in (resolve, download):
            command = [
                sys.executable,
                "-m",
                *tool,
                "--only-binary=:all:",
                f"--python-version={python}",
            ]
            if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise InputError(
                    f"{tool[0]} could not get the wheels for Python {python}:\n"
                    f"{result.stderr[-1000:]}\nCheck --python, and that the internet is on."
                )


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
