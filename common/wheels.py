"""Gather the wheels that Kaggle's TPU image needs to run the notebooks offline."""

import base64
import email
import hashlib
import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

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
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


def write_own(folder: Path) -> Path:
    """Pack this very installation as a wheel. It may have no source tree to build from."""
    own = importlib.metadata.distribution(install.DISTRIBUTION)
    stem, package = f"tpu_notebooks-{own.version}", Path(__file__).parent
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

    pip would choose dependencies by this machine's Python and system, so they are followed here.
    """
    target = {"python_version": python, "python_full_version": f"{python}.0"}
    target |= {**_LINUX, "platform_machine": "x86_64"}
    settled, wanted = set(ON_KAGGLE), install.requirements(None, target)
    while wanted := [each for each in wanted if canonicalize_name(each.name) not in settled]:
        before = set(folder.glob("*.whl"))
        _download([f"{each.name}{each.specifier}" for each in wanted], folder, python)
        settled |= {canonicalize_name(each.name) for each in wanted}
        lines = [line for path in set(folder.glob("*.whl")) - before for line in _requires(path)]
        wanted = install.requirements(lines, target)


def _download(names: list[str], folder: Path, python: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += [f"--dest={folder}", f"--python-version={python}"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    if (result := subprocess.run([*command, *names], capture_output=True, text=True)).returncode:
        raise InputError(
            f"pip could not download {', '.join(names)} for Python {python}:\n"
            f"{result.stderr[-1000:]}\nCheck --python, and that the internet is on."
        )


def _requires(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as wheel:
        name = min((n for n in wheel.namelist() if n.endswith(".dist-info/METADATA")), key=len)
        return email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist", [])


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
