"""What the benchmarks share: where the real data is, and how to run a notebook."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import papermill

from common.cli import catalogue
from common.runtime import hardware

ROOT = Path(__file__).absolute().parent.parent
DATA = Path(os.environ.get("TPU_NOTEBOOKS_REAL_DATA", ROOT.parent / "shared" / "data")).absolute()
OUTPUTS = ROOT / "outputs"


def execute(notebook: str, folder: Path, **parameters: Any) -> Path:
    """Run one notebook with `folder` as its `OUTPUT_DIR`, printing what it prints."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(hardware.kernel_variables())
    papermill.execute_notebook(
        catalogue.Notebook(notebook).path,
        folder / "executed.ipynb",
        {**parameters, "OUTPUT_DIR": str(folder)},
        progress_bar=False,
        stdout_file=sys.stdout,
    )
    return folder


def execute_afresh(results: Path, notebook: str, name: str, **parameters: Any) -> Path:
    """Run one notebook into the folder of `results` called `name`, which is emptied first."""
    shutil.rmtree(results / name, ignore_errors=True)  # Or it would resume, and train nothing.
    return execute(notebook, results / name, **parameters)


def chosen(description: str | None, names: list[str]) -> list[str]:
    """Return the names on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; by default, all")
    given = parser.parse_args().names
    if unknown := set(given) - set(names):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    return given or names
