"""Run the notebooks with their defaults, and store the outputs in them.

python scripts/refresh_notebooks.py [NUMBER ...]
"""

import base64
import io
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
import papermill
from PIL import Image

from common import plots, progress
from common.runtime import hardware

NOTEBOOKS = Path(__file__).absolute().parent.parent / "notebooks"
# The README's pictures, each by the call that draws it.
PICTURES = {"speech_plots.alignment(": "ctc_alignment.png", "evaluator(shown)": "three_modes.png"}
COVER_PIXELS = 760, 300  # So that the picture and the introduction share the first screen.
COVER_BYTES = 25_000
# The last three fold the set-up cell: in Jupyter, on Colab and on Kaggle.
KEPT_METADATA = ("tags", "jupyter", "cellView", "_kg_hide-input")


def tidy(notebook: Any) -> None:
    """Drop what differs from run to run, such as the lines of progress."""
    notebook.metadata = {name: notebook.metadata[name] for name in ("kernelspec", "language_info")}
    for cell in notebook.cells:
        cell.metadata = {key: cell.metadata[key] for key in KEPT_METADATA if cell.metadata.get(key)}
        merged: list[Any] = []
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                print(f"A cell wrote to stderr, which the tests refuse:\n{output.text}")
            if merged and output.get("name") == merged[-1].get("name") == "stdout":
                merged[-1].text += output.text
            else:
                merged.append(output)
        for output in merged:
            if "text" in output:
                lines = output.text.splitlines(keepends=True)
                output.text = "".join(s for s in lines if not s.startswith(progress.MARK))
        if merged:
            cell.outputs = [output for output in merged if output.get("text") != ""]


def picture_of(cell: Any) -> bytes:
    """Return the first picture that a cell drew, as a PNG file."""
    drawn = next(each.data for each in cell.outputs if "image/png" in each.get("data", {}))
    return base64.b64decode(drawn["image/png"])


def embed_cover(notebook: Any) -> None:
    """Give the first cell a small copy of the picture that the cell tagged `cover` drew.

    It goes in the link itself, since Colab draws no attachments and a notebook may travel alone.
    """
    (cell,) = (cell for cell in notebook.cells if "cover" in cell.metadata.get("tags", []))
    image = Image.open(io.BytesIO(picture_of(cell))).convert("RGB")
    image.thumbnail(COVER_PIXELS, Image.Resampling.LANCZOS)
    image.save(small := io.BytesIO(), "PNG")
    encoded = base64.b64encode(plots.compact_png(small.getvalue(), COVER_BYTES)).decode()
    first = notebook.cells[0]
    first.source = re.sub(r"(?<=data:image/png;base64,)[^)]*", encoded, first.source)


def save_pictures(notebook: Any) -> None:
    """Copy those of the README's pictures that this notebook draws."""
    for call, name in PICTURES.items():
        for cell in (cell for cell in notebook.cells if call in cell.source):
            (NOTEBOOKS.parent / "docs" / name).write_bytes(picture_of(cell))


def main() -> None:
    """Refresh the notebooks whose names start with an argument, or all of them."""
    os.environ.update(hardware.kernel_variables())
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        if path.name.startswith(tuple(sys.argv[1:]) or ""):
            started = time.monotonic()
            with tempfile.TemporaryDirectory() as scratch:
                notebook = papermill.execute_notebook(path, None, cwd=scratch, progress_bar=False)
            tidy(notebook)
            embed_cover(notebook)
            nbformat.write(notebook, path)
            save_pictures(notebook)
            print(f"{path.name}: {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
