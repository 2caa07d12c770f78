"""Store what a release offers and writes, for the tests beside this file to hold us to.

python -m tests.releases.pin COMMIT
"""

import functools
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

from tests.releases import stand_ins, surface

ROOT = Path(__file__).absolute().parents[2]
STORED = ROOT / "tests/stored/releases"
FIRST, CURRENT = "ab351d8", "29f687f"

SPEECH, CLASSIFIER, KIT = "02_wav2vec2_ctc", "05_roberta_classifier", "08_offline_kit"
MORE_STEPS = {"STEPS": 4}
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
    SPEECH: _ONE_SHAPE | {"TRAIN_DATA": "runs/01_speech_records", "SPEC_AUGMENT": True},
    "03_speech_inference": {
        **{"MODEL": "runs/02_wav2vec2_ctc/model", "TABLE": "data/dev.tsv", "NUM_BUCKETS": 1},
        **{"LM_TEXT": "data/train.tsv", "BEAM_WIDTH": 4, "WORD_TIMESTAMPS": True, "WORKERS": 1},
    },
    "04_t5_text_to_text": _TEXT | {"TASK": "pairs", "MAX_TARGET_TOKENS": 12},
    CLASSIFIER: _TEXT | {"TEST_DATA": "data/valid.csv", "TENSORBOARD": True},
    "06_lyft_records": {"RASTER_SIZE": 32, "PIXEL_SIZE": 2, "CHOP_FRAMES": 100, "WORKERS": 1},
    "07_lyft_resnet": _SMALL
    | dict.fromkeys(("TRAIN_DATA", "VALID_DATA"), "runs/06_lyft_records")
    | {"AVERAGE_DECAY": 0.9},
}
_FOLDS = _TEXT | {"TEST_DATA": "data/valid.csv"}
# The recipe in docs/notebooks.md.
_SECOND_STAGE = """model.feature_encoder.trainable = True
model.compile(training.AdamW(1e-3), jit_compile=True)
STEPS = 4"""
_PRESS_STOP = """import itertools, signal, keras

steps_begun = itertools.count(1)


class PressStop(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if next(steps_begun) == {step}:
            signal.raise_signal(signal.SIGINT)
"""


def planned_runs():
    """Return what to run, in order. tests/stored/README.md explains the keys."""
    runs = {
        name: {"notebook": name, "parameters": parameters}
        | ({"resume_with": MORE_STEPS} if "STEPS" in parameters else {})
        for name, parameters in PARAMETERS.items()
    }
    runs["05_lora"] = {
        "notebook": CLASSIFIER,
        "parameters": _TEXT | {"LORA_RANK": 2},
        "resume_with": MORE_STEPS,
    }
    runs["02_second_stage"] = {
        "notebook": SPEECH,
        "parameters": PARAMETERS[SPEECH],
        "second_stage": _SECOND_STAGE,
        "stopped_after": 4,
        "resume_with": {},
    }
    runs["05_folds"] = {"notebook": CLASSIFIER, "parameters": _FOLDS | {"FOLDS": 2}}
    runs["05_folds_stopped"] = {
        "notebook": CLASSIFIER,
        "parameters": _FOLDS | {"FOLDS": 3, "STEPS": 4},
        "stopped_after": 6,
        "resume_with": {},
    }
    for notebook in (SPEECH, CLASSIFIER):
        parameters = {
            name: f"../{FIRST}/{value}" if name.endswith("_DATA") else value
            for name, value in PARAMETERS[notebook].items()
        }
        runs[f"{notebook[:2]}_continued_from_{FIRST}"] = {
            "notebook": notebook,
            "parameters": parameters | MORE_STEPS,
            "continues": f"../{FIRST}/runs/{notebook}",
            "resume_with": {"STEPS": 6},
        }
    return runs


def edit(notebook, target, *, second_stage=None, stopped_after=None):
    """Write a copy of a training notebook to `target`, and return that.

    Args:
        second_stage: A cell to put after the one with `model.fit`, followed by a copy of that one.
        stopped_after: Press the stop button during this step, counted over all calls of `fit`.
    """
    content = nbformat.read(notebook, 4)
    (at,) = (
        place
        for place, cell in enumerate(content.cells)
        if cell.cell_type == "code" and "model.fit(" in cell.source
    )
    fit, sources = content.cells[at].source, []
    if stopped_after:
        assert "callbacks=fit_callbacks" in fit
        fit = fit.replace("callbacks=fit_callbacks", "callbacks=[*fit_callbacks, PressStop()]")
        sources.append(_PRESS_STOP.format(step=stopped_after))
    sources += [fit, second_stage, fit] if second_stage else [fit]
    content.cells[at : at + 1] = map(nbformat.v4.new_code_cell, sources)
    nbformat.write(content, target)
    return target


def losses(folder):
    """Return the loss of each step in a run's history. A baseline's row has none."""
    return pd.read_csv(folder / "history.csv")["loss"].dropna().tolist()


def _write_data(samples, folder):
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


def _write_notebooks(source, folder):
    folder.mkdir()
    for path in source.glob("*.ipynb"):
        notebook = nbformat.read(path, 4)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.outputs, cell.execution_count = [], None
        nbformat.write(notebook, folder / path.name)


def _prepare_process(tree):
    import common

    assert Path(common.__file__).is_relative_to(tree), f"{common.__file__} is not the release's."
    stand_ins.hub_with_one_model()


def _execute(tree, notebook, folder, parameters):
    from benchmarks import cells  # It imports `common`, which by now is the release's.

    print(f"Running {folder.name}", flush=True)
    folder.parent.mkdir(exist_ok=True)
    before = functools.partial(_prepare_process, tree)
    cells.Run(notebook, folder, parameters, before=before).finish()
    folder.with_name(f"{folder.name}.log").unlink()


def _pin_run(tree, name, run):
    """Write `runs/name`, and return what the tests should expect of it."""
    folder, parameters = Path("runs", name), run["parameters"]
    first = again = Path(f"notebooks/{run['notebook']}.ipynb")
    if "stopped_after" in run:
        stage, step = run.get("second_stage"), run["stopped_after"]
        first = edit(first, tree / "stopped.ipynb", second_stage=stage, stopped_after=step)
        again = edit(again, tree / "resumed.ipynb", second_stage=stage)
    earlier = {"RESUME_FROM": run["continues"]} if "continues" in run else {}
    _execute(tree, first, folder, parameters | earlier)
    for checkpoints in folder.rglob("checkpoints"):
        for older in sorted(checkpoints.glob("step-*"))[:-1]:
            older.unlink()

    expected = {"outputs": surface.outputs(folder)}
    if "resume_with" in run:
        resumed = shutil.copytree(folder, tree / "resumed" / name)
        _execute(tree, again, resumed, parameters | run["resume_with"])
        expected["resumed_losses"] = losses(resumed)
        if "FOLDS" in parameters:
            predictions = pd.read_csv(resumed / "test_predictions.csv")
            expected["resumed_test_predictions"] = predictions.to_dict("list")
            expected["resumed_metrics"] = json.loads((resumed / "metrics.json").read_text())
    return expected


def _pin_kit(tree):
    """Write a kit. Its wheels are too large to keep, so return their names."""
    folder, parameters = Path("runs", KIT), {"MODEL": ["someone/dates"]}
    _execute(tree, Path(f"notebooks/{KIT}.ipynb"), folder, parameters)
    wheels = sorted(path.name for path in (folder / "wheels").iterdir())
    shutil.rmtree(folder / "wheels")
    outputs = surface.outputs(folder)
    return {"notebook": KIT, "parameters": parameters, "outputs": outputs, "wheels": wheels}


def _pin(tree):
    """Fill the working directory from the release that is unpacked in `tree`."""
    _write_data(tree / "data_samples", Path("data"))
    _write_notebooks(tree / "notebooks", Path("notebooks"))
    runs = {name: run | _pin_run(tree, name, run) for name, run in planned_runs().items()}
    runs[KIT] = _pin_kit(tree)

    from common import runtime

    runtime.setup(accelerator="cpu")
    for name, content in {"surface": surface.describe(tree), "runs": runs}.items():
        Path(f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def main(commit):
    if (STORED / commit).exists():
        raise SystemExit(f"{commit} is pinned, and a release is never pinned again.")
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(tree := Path(scratch, "tree"), filter="data")
        for ours in ("benchmarks", "tests"):  # Today's drive the release.
            shutil.rmtree(tree / ours)
        # This process and the notebooks' then import the release's own `common`.
        sys.path.insert(0, str(tree))
        os.environ["PYTHONPATH"] = str(tree)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(scratch, "compiled"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

        work = shutil.copytree(STORED, Path(scratch, "releases")) / commit
        work.mkdir()
        os.chdir(work)
        _pin(tree)
        os.chdir(ROOT)
        shutil.copytree(work, STORED / commit)


if __name__ == "__main__":
    main(*sys.argv[1:])
