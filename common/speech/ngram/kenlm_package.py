"""Get the kenlm package, which only a language model in KenLM's binary format needs.

It is published as source alone, with C++ from a Cython too old for Python 3.13. So that file is
generated again before it is compiled.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from common import install, progress
from common.errors import InputError
from common.files import kaggle_mounts
from common.notebook import credentials

_SOURCE = "kenlm==0.3.0"


def open_binary(path: Path) -> Any:
    """Return a `kenlm.Model`. The package comes from an attached wheel, or else is built."""
    try:
        import kenlm
    except ImportError:
        attached = list(kaggle_mounts.search(f"kenlm-*-cp3{sys.version_info.minor}-*.whl"))
        with tempfile.TemporaryDirectory() as scratch:
            wheel = attached[0] if attached else build_wheel(Path(scratch), path)
            install.from_wheel("kenlm", wheel)
        import kenlm
    try:
        return kenlm.Model(str(path))
    except OSError as error:
        raise InputError(f"kenlm cannot read {path} ({str(error)[:200]}). Check LM.") from None


@progress.waiting("Compiling kenlm, which takes a minute or two")
def build_wheel(folder: Path, needed_by: Path) -> Path:
    """Write a wheel for this machine's Python into `folder`, and return it."""
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command: str) -> None:
            variables = os.environ | {"PIP_RETRIES": "1"}
            result = subprocess.run(
                [sys.executable, "-m", *command],
                cwd=scratch,
                env=variables,
                capture_output=True,
                text=True,
            )
            if result.returncode:
                raise InputError(
                    f"{credentials.redact(result.stderr)[-600:]}\n{needed_by} is in KenLM's binary "
                    "format, and the kenlm package could not be built, which takes the internet "
                    "and a C++ compiler. For a run with the internet off, list the hub model that "
                    "has this file in the MODEL of 08_offline_kit, run that on a session like this "
                    "one, and attach its output. Or do without kenlm: clear LM, and set LM_TEXT to "
                    "your training records or any text."
                )

        run("pip", "download", "--no-deps", "--no-binary=kenlm", _SOURCE)
        with tarfile.open(next(Path(scratch).glob("kenlm-*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        source = next(Path(scratch).glob("kenlm-*/setup.py")).parent
        run("pip", "install", "--target=.", "cython>=3.0.12,<4")  # `-m` finds it there.
        run("cython", "-3", "--cplus", str(source / "python/kenlm.pyx"))
        run("pip", "wheel", "--no-deps", f"--wheel-dir={folder.absolute()}", str(source))
    return next(folder.glob("kenlm-*.whl"))
