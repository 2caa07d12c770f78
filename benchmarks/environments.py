"""Build the Python environments that peers and hosted images need, under `outputs/`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import support


def build(
    name: str, version: str, requirements: Sequence[str], *, reuse: bool = True, as_of: str = ""
) -> Path:
    """Return the interpreter of an environment that holds `requirements`.

    Args:
        as_of: A date. Nothing released after it is installed.
    """
    folder = support.OUTPUTS / "environments" / name
    python, stamp, wanted = folder / "bin/python", folder / "built", f"{version} {requirements}"
    if not (reuse and stamp.is_file() and stamp.read_text() == wanted):
        subprocess.run([_find(version), "-m", "venv", "--clear", folder], check=True)
        # Most modules are never imported, so compiling them all would be wasted.
        install = [str(python), "-m", "pip", "install", "--quiet", "--no-compile", *requirements]
        if as_of:
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", *requirements]
            install += [f"--python={python}", f"--exclude-newer={as_of}"]
        subprocess.run(install, check=True, env=isolated())
        stamp.write_text(wanted)
    return python


def isolated() -> dict[str, str]:
    """Return the environment variables, less Python's own, which could import this checkout."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def _find(version: str) -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for candidate in filter(None, found):
        # pyenv puts a stand-in on the path even for a version that is not selected.
        if subprocess.run([candidate, "--version"], capture_output=True).returncode == 0:
            return str(candidate)
    raise SystemExit(f"This needs python{version}, on the path or under pyenv.")
