"""Kill training again and again, and check that it ends as if it had been left alone.

    python -m benchmarks.kills [NOTEBOOK ...]

Each of the five training notebooks gets 13 kills with SIGKILL. They come at any moment since
the start, shortly after a checkpoint, or while a checkpoint or another file is half written.
"""

import functools
import itertools
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.numpy

from benchmarks import cells, support
from common import outputs

KILLS_EACH = 13
MOMENTS = ("in a checkpoint", "after a checkpoint", "at any time", "in another file")
# Shuffling and dropout are always on. Every run is long enough to start a second pass.
SHARED = {"MODEL": "tiny", "STEPS": 36, "EVALUATE_EVERY": 9, "CHECKPOINT_EVERY": 4, "PATIENCE": 0}
SETTINGS: dict[str, dict[str, Any]] = {
    "02": {
        **{"NUM_BUCKETS": 2, "SCHEDULE": "plateau", "LEARNING_RATE": 3e-3, "SPEC_AUGMENT": True},
        **{"AUGMENT_SPEED": 0.1, "AUGMENT_GAIN_DB": 6, "AUGMENT_NOISE": 0.1, "AUGMENT_REVERB": 0.5},
    },
    "04": {"NUM_BUCKETS": 2, "TASK": "pairs", "MAX_TARGET_TOKENS": 16, "BATCH_SIZE": 32},
    "05": {"NUM_BUCKETS": 2, "LEARNING_RATE": 3e-3},
    "07": {"RASTER_SIZE": 32, "PIXEL_SIZE": 2, "STRIDE": 40, "WORKERS": 1, "AVERAGE_DECAY": 0.9},
    "10": {"LEARNING_RATE": 3e-3, "DROPOUT": 0.1, "SPEC_AUGMENT": True, "AUGMENT_SPEED": 0.1},
}


def outcome(folder: Path) -> dict[str, bytes]:
    """Return all that a finished run must reproduce, bit for bit."""
    last = safetensors.numpy.load_file(max((folder / "checkpoints").glob("step-*")))
    found = {name: array.tobytes() for name, array in last.items() if name != "state"}
    history = pd.read_csv(folder / "history.csv", dtype=str).drop(columns="seconds")
    files = ("model/model.safetensors", "metrics.json", "predictions.csv")
    found |= {name: (folder / name).read_bytes() for name in files}
    return found | {"history.csv": history.to_csv().encode()}


def survive(notebook: str, kills: int, scratch: Path, **values: Any) -> Counter[str]:
    """Return the kills by their moment, or raise an error if any of them changed a result."""
    values, chance = SHARED | SETTINGS[notebook] | values, random.Random(notebook)
    started = time.monotonic()
    cells.Run(notebook, scratch / "left alone", values).finish()
    expected, seconds = outcome(scratch / "left alone"), time.monotonic() - started

    done: Counter[str] = Counter()
    folder = scratch / "killed"
    while True:
        moment = MOMENTS[done.total() % len(MOMENTS)] if done.total() < kills else ""
        plan = functools.partial(
            _plan_death, moment, chance.randint(1, 3), chance.random(), seconds
        )
        run = cells.Run(notebook, folder, values, before=plan)
        run.process.join(900)
        if run.process.exitcode == -signal.SIGKILL:
            done[moment] += 1
            continue
        run.finish(0)
        found = outcome(folder)
        if changed := [
            n for n in expected.keys() | found.keys() if expected.get(n) != found.get(n)
        ]:
            raise RuntimeError(f"After {dict(done)}, notebook {notebook} differs in {changed}.")
        if done.total() >= kills:
            return done
        shutil.rmtree(folder)


def die_writing(pattern: str) -> None:
    """Arrange this process's own SIGKILL, just before a file that matches becomes whole."""
    flush = outputs.flush

    def flush_or_die(path: Path) -> None:
        if path.match(pattern):
            os.kill(os.getpid(), signal.SIGKILL)
        flush(path)

    outputs.flush = flush_or_die


def _plan_death(moment: str, skipped: int, share: float, seconds: float) -> None:
    """Arrange this process's own SIGKILL, once `skipped` checkpoints have been written."""
    flush, saves = outputs.flush, itertools.count(1)
    saved = 0

    def die(after: float = 0) -> None:
        time.sleep(after)
        os.kill(os.getpid(), signal.SIGKILL)

    def flush_or_die(path: Path) -> None:
        nonlocal saved
        is_checkpoint = path.parent.name == outputs.CHECKPOINTS
        if saved >= skipped and moment == (
            "in a checkpoint" if is_checkpoint else "in another file"
        ):
            file = path / "model.safetensors" if path.is_dir() else path
            os.truncate(file, int(share * file.stat().st_size))
            die()
        flush(path)
        saved = next(saves) if is_checkpoint else saved
        if is_checkpoint and saved == skipped and moment == "after a checkpoint":
            threading.Thread(target=die, args=[share / 4], daemon=True).start()

    outputs.flush = flush_or_die
    if moment == "at any time":
        threading.Thread(target=die, args=[share * seconds / 2], daemon=True).start()


def main() -> None:
    """Print a line for each notebook."""
    for notebook in support.chosen(__doc__, list(SETTINGS)):
        with tempfile.TemporaryDirectory() as scratch:
            done = survive(notebook, KILLS_EACH, Path(scratch))
        print(f"{notebook}: nothing lost in {done.total()} kills: {dict(done)}", flush=True)


if __name__ == "__main__":
    main()
