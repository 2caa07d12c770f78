"""Store what a release offers and writes, for the tests beside this file to hold us to.

python -m tests.releases.pin COMMIT
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import nbformat
import pandas as pd
import papermill

from tests.releases import surface

ROOT = Path(__file__).absolute().parents[2]
STORED = ROOT / "tests/stored/releases"
RESUMED_STEPS = 4
_SMALL = {"MODEL": "tiny", "STEPS": 2, "EVALUATE_EVERY": 2, "BATCH_SIZE": 4, "LEARNING_RATE": 1e-2}
_ONE_SHAPE = _SMALL | {"NUM_BUCKETS": 1}
_TEXT = _ONE_SHAPE | {"TRAIN_DATA": "data/train.csv", "VALID_DATA": "data/valid.csv"}
# Paths are relative to a folder that holds the release's `data` and `runs`.
PARAMETERS = {
    "00_tpu_setup": {},
    "01_speech_records": {
        "TRAIN_TABLE": "data/train.tsv",
        "VALID_TABLE": "data/dev.tsv",
        "WORKERS": 1,
    },
    "02_wav2vec2_ctc": _ONE_SHAPE | {"TRAIN_DATA": "runs/01_speech_records", "SPEC_AUGMENT": True},
    "03_speech_inference": {
        **{"MODEL": "runs/02_wav2vec2_ctc/model", "TABLE": "data/dev.tsv", "NUM_BUCKETS": 1},
        **{"LM_TEXT": "data/train.tsv", "BEAM_WIDTH": 4, "WORD_TIMESTAMPS": True, "WORKERS": 1},
    },
    "04_t5_text_to_text": _TEXT | {"TASK": "pairs", "MAX_TARGET_TOKENS": 12},
    "05_roberta_classifier": _TEXT | {"TEST_DATA": "data/valid.csv", "TENSORBOARD": True},
    "06_lyft_records": {"RASTER_SIZE": 32, "PIXEL_SIZE": 2, "CHOP_FRAMES": 100, "WORKERS": 1},
    "07_lyft_resnet": _SMALL
    | dict.fromkeys(("TRAIN_DATA", "VALID_DATA"), "runs/06_lyft_records")
    | {"AVERAGE_DECAY": 0.9},
}


def write_data(samples, folder):
    """Take a few rows of the synthetic samples, which may change after the release."""
    (folder / "clips").mkdir(parents=True)
    for name, count in {"train.tsv": 7, "dev.tsv": 2}.items():
        header, *rows = (samples / "speech" / name).read_text().splitlines(True)[: count + 1]
        (folder / name).write_text("".join([header, *rows]))
        for row in rows:
            shutil.copy(samples / "speech/clips" / row.split("\t")[1], folder / "clips")
    for name, count in {"train": 24, "valid": 4}.items():
        pairs = pd.read_csv(samples / f"text/pairs_{name}.csv", nrows=count)
        labels = ["early" if target < "2000" else "late" for target in pairs["target"]]
        pairs.assign(text=pairs["input"], label=labels).to_csv(folder / f"{name}.csv", index=False)


def pin(tree, target):
    write_data(tree / "data_samples", target / "data")
    (target / "notebooks").mkdir()
    runs = {}
    for name, parameters in PARAMETERS.items():
        notebook = nbformat.read(tree / f"notebooks/{name}.ipynb", 4)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.outputs, cell.execution_count = [], None
        nbformat.write(notebook, path := target / f"notebooks/{name}.ipynb")

        papermill.execute_notebook(
            path, None, parameters | {"OUTPUT_DIR": f"runs/{name}"}, cwd=target
        )
        runs[name] = {"parameters": parameters, "outputs": surface.outputs(target / "runs" / name)}
        if "STEPS" in parameters:
            more = {"STEPS": RESUMED_STEPS, "RESUME_FROM": f"runs/{name}"}
            more["OUTPUT_DIR"] = str(resumed := tree / "resumed" / name)
            papermill.execute_notebook(path, None, parameters | more, cwd=target)
            runs[name]["resumed_losses"] = pd.read_csv(resumed / "history.csv")["loss"][1:].tolist()

    from common import runtime

    runtime.setup(accelerator="cpu")
    for name, content in {"surface": surface.describe(tree), "runs": runs}.items():
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def main(commit):
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    (target := STORED / commit).mkdir(parents=True)  # A release is never pinned again.
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(scratch, filter="data")
        # This process and the notebooks' kernels then import the release's own `common`.
        sys.path.insert(0, scratch)
        os.environ["PYTHONPATH"] = scratch
        pin(Path(scratch), target)


if __name__ == "__main__":
    main(*sys.argv[1:])
