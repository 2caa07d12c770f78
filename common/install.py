"""Install what a hosted image lacks, and leave its JAX, libtpu, NumPy and TensorFlow alone.

This runs before our dependencies exist, so it imports only what every notebook kernel has.
"""

import email
import importlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from common import progress
from common.errors import InputError
from common.files import kaggle_mounts
from common.notebook import credentials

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


def metadata() -> str:
    """Return the package's METADATA file, from its source tree if it has one."""
    root = Path(__file__).parents[1]
    source = root / "pyproject.toml"
    project = tomllib.loads(source.read_text("utf-8")).get("project", {}) if source.exists() else {}
    if project.get("name") != DISTRIBUTION:
        found = importlib.metadata.distributions(name=DISTRIBUTION, path=[str(root), *sys.path])
        return next((each.read_text("METADATA") or "" for each in found), "")
    lines = ["Metadata-Version: 2.4", f"Name: {DISTRIBUTION}", f"Version: {project['version']}"]
    lines += [f"Requires-Python: {project['requires-python']}", "License-File: LICENSE"]
    lines += [f"Requires-Dist: {each}" for each in project["dependencies"]]
    for extra, stated in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        for name, _, marker in (each.partition("; ") for each in stated):
            condition = f"({marker}) and " * bool(marker)
            lines.append(f"Requires-Dist: {name}; {condition}extra == '{extra}'")
    return "\n".join([*lines, ""])


def version() -> str:
    """Return the package's version."""
    return email.message_from_string(metadata())["Version"]


def requirements(extra: str = "") -> list[Requirement]:
    """Return what the notebooks need, which is less than the package states."""
    return [each for each in _stated(extra) if each.name not in _ONLY_FOR_BUNDLES]


def missing(source: str = "") -> None:
    """Install the requirements that are absent or of an unsuitable version, if there are any.

    Args:
        source: If this is a folder of wheels, they are used. So are attached ones.
    """
    _install(requirements("cpu"), source)


def tools() -> None:
    """Install what gathering wheels needs."""
    _install([each for each in _stated("") if each.name in _ONLY_FOR_BUNDLES], "")


def from_wheel(name: str, wheel: Path) -> None:
    """Install a package that only some runs need."""
    _install([Requirement(name)], str(wheel))


def _stated(extra: str) -> list[Requirement]:
    stated = map(Requirement, email.message_from_string(metadata()).get_all("Requires-Dist", []))
    return [each for each in stated if not each.marker or each.marker.evaluate({"extra": extra})]


def _install(needed: list[Requirement], source: str) -> None:
    present = _installed()
    wanted = [each for each in needed if _lacks(each, present)]
    if not wanted:
        return
    if old := [each for each in wanted if each.name in _PROTECTED and each.name in present]:
        raise InputError(
            f"This image has {old[0].name} {present[old[0].name]}, and the notebooks need "
            f"{old[0].specifier}. Replacing it could break the TPU: choose a newer image."
        )
    print("Installing", ", ".join(each.name for each in wanted))
    folders = _wheel_folders(source)
    links = [f"--find-links={folder}" for folder in folders]
    upgraded = {canonicalize_name(each.name) for each in wanted}
    untouched = {name: version for name, version in present.items() if name not in upgraded}
    protected = {name: present[name] for name in _PROTECTED if name in present}
    names = [f"{each.name}{each.specifier}" for each in wanted]
    failures = []
    # Attached wheels come before the package index, and changing nothing before changing little.
    for options in (
        [[*links, "--no-index"], [*links, "--retries=1"]] if links else [["--retries=1"]]
    ):
        for pins in (untouched, protected):
            if (result := _pip([*options, *names], pins)).returncode == 0:
                importlib.invalidate_caches()
                _forget(upgraded.intersection(_LOADED_EARLY))
                return
            failures.append(result)
    # The second says what attached wheels lack. Any later one says only that there is no internet.
    said = credentials.redact(failures[1].stderr)[-1500:]  # The cut could halve a URL.
    raise InputError(f"pip could not install {', '.join(names)}:\n{said}\n{_advice(folders)}")


def _advice(folders: list[Path]) -> str:
    """Say why the wheels in `folders` did not do, and what will."""
    if not folders:
        return (
            "Turn the internet on, or attach the output of 08_offline_kit, or set INSTALL_FROM to "
            "a folder of wheels."
        )
    names = " ".join(wheel.name for folder in folders for wheel in folder.glob("*.whl"))
    pythons = sorted({f"3.{minor}" for minor in re.findall(r"-cp3\d+-cp3(\d+)-", names)})
    here, cause = f"3.{sys.version_info[1]}", "lack a library, or do not suit this machine's"
    if pythons and here not in pythons:
        cause = f"are for Python {' and '.join(pythons)}, and this is Python {here}"
    return (
        f"The wheels in {' and '.join(map(str, folders))} {cause}. Turn the internet on, or make "
        "them again: run 08_offline_kit on a session like this one and attach its output, or give "
        f"`tpu-notebooks kaggle` --python {here}."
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
    named = Path(source.removeprefix("file://")).expanduser()
    named = named.parent if named.suffix == ".whl" else named
    found = list(kaggle_mounts.search("*.whl", [named] if source else []))
    found += kaggle_mounts.search("tpu_notebooks-*.whl")
    return list(dict.fromkeys(wheel.parent for wheel in found))


@progress.waiting("Installing")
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
