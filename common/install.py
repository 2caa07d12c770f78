"""Install what a hosted image lacks, and leave its JAX, libtpu, NumPy and TensorFlow alone.

This runs before our dependencies exist, so it imports only what every notebook kernel has.
"""

import importlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from common.errors import InputError
from common.files import kaggle_mounts

__all__ = ["missing"]

DISTRIBUTION = "tpu-notebooks"
_PROTECTED = ("jax", "jaxlib", "libtpu", "numpy", "tensorflow", "tensorflow-cpu", "tensorflow-tpu")
_ONLY_FOR_BUNDLES = ("uv", "wheel")
_LOADED_EARLY = ("chardet",)  # `requests` imports it, and a kernel may have imported that.
# Several distributions provide each of these modules, and any one will do.
_MODULES = {
    "opencv-python-headless": "cv2",
    "tensorflow-cpu": "tensorflow",
    "tensorflow": "tensorflow",
}


def requirements(extra: str = "") -> list[Requirement]:
    """Return what the notebooks need, which is less than the package states."""
    stated = map(Requirement, importlib.metadata.requires(DISTRIBUTION) or [])
    return [
        each
        for each in stated
        if each.name not in _ONLY_FOR_BUNDLES
        and (each.marker is None or each.marker.evaluate({"extra": extra}))
    ]


def missing(source: str = "") -> None:
    """Install the requirements that are absent or of an unsuitable version, if there are any.

    Args:
        source: If this is a folder of wheels, they are used. So are attached ones.
    """
    present = _installed()
    if DISTRIBUTION not in present:  # A clone on the path, whose owner looks after it.
        return
    wanted = [each for each in requirements("cpu") if _lacks(each, present)]
    if not wanted:
        return
    if old := [each for each in wanted if each.name in _PROTECTED and each.name in present]:
        raise InputError(
            f"This image has {old[0].name} {present[old[0].name]}, and the notebooks need "
            f"{old[0].specifier}. Replacing it could break the TPU: choose a newer image."
        )
    print("Installing", ", ".join(each.name for each in wanted))
    links = [f"--find-links={folder}" for folder in _wheel_folders(source)]
    upgraded = {canonicalize_name(each.name) for each in wanted}
    untouched = {name: version for name, version in present.items() if name not in upgraded}
    protected = {name: present[name] for name in _PROTECTED if name in present}
    names = [f"{each.name}{each.specifier}" for each in wanted]
    # Attached wheels come before the package index, and changing nothing before changing little.
    for options in [[*links, "--no-index"], [*links, "--retries=1"]] if links else [[]]:
        for pins in (untouched, protected):
            if (result := _pip([*options, *names], pins)).returncode == 0:
                importlib.invalidate_caches()
                _forget(upgraded.intersection(_LOADED_EARLY))
                return
    raise InputError(
        f"pip could not install {', '.join(names)}:\n{result.stderr[-1500:]}\nTurn the internet "
        "on, or attach the wheels that `tpu-notebooks kaggle` writes, or set INSTALL_FROM to them."
    )


def _forget(packages: Collection[str]) -> None:
    """Have the next import of these load the version that was just installed."""
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _installed() -> dict[str, str]:
    found = reversed(list(importlib.metadata.distributions()))  # The first on the path wins.
    return {canonicalize_name(each.name): each.version for each in found if each.name}


def _lacks(requirement: Requirement, present: Mapping[str, str]) -> bool:
    name = canonicalize_name(requirement.name)
    if name in _MODULES:
        return importlib.util.find_spec(_MODULES[name]) is None
    return name not in present or not requirement.specifier.contains(present[name], True)


def _wheel_folders(source: str) -> list[Path]:
    named = Path(source).expanduser()
    named = named.parent if named.suffix == ".whl" else named
    found = [named] if source and named.is_dir() and any(named.glob("*.whl")) else []
    for depth in ("*", "datasets/*/*"):
        found += [w.parent for w in kaggle_mounts.root().glob(f"{depth}/tpu_notebooks-*.whl")]
    return found


def _pip(arguments: list[str], pins: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints.txt")
        # A system package may have a version that pip cannot parse.
        valid = (
            f"{n}=={v}\n" for n, v in pins.items() if re.fullmatch(VERSION_PATTERN, v, re.X | re.I)
        )
        constraints.write_text("".join(valid))
        command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
        command += ["--constraint", str(constraints), *arguments]
        return subprocess.run(command, capture_output=True, text=True)
