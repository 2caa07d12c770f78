"""A run of a model with four weights, set up as the notebooks set up theirs."""

import itertools

import keras
import numpy as np
import pandas as pd

from common import callbacks, runs, scoring, training
from common.cli import catalogue
from common.models import randomness, steps

SCORES = [9, 5, 4, 4, 4, 3, 6, 6, 6, 6, 6]  # By step, halved.
DEFAULTS = catalogue.Notebook("04").defaults | {"MODEL": "tiny", "MONITOR": "error", "STEPS": 8}
DEFAULTS |= {"LEARNING_RATE": 0.1, "BATCH_SIZE": 8, "EVALUATE_EVERY": 2, "PATIENCE": 0}


class Line(steps.Model):
    def __init__(self, shape=(4,)):
        super().__init__("line")
        self.kernel = self.add_weight(shape, "ones", name="kernel")
        self.keys = randomness.KeySource(0)
        self.built = True

    def call(self, x, training=False):
        kernel = self.kernel
        if kernel.ndim > 1:  # Only to take up room.
            kernel = keras.ops.mean(keras.ops.reshape(kernel, (-1, 4)), axis=0)
        return randomness.dropout(x * kernel, 0.3, self.keys.draw(training))

    def unweighted_losses(self, inputs, targets, outputs):
        return (outputs - targets) ** 2


def run(folder, steps=12, *, at=None, identity=None, poison=0, shape=(4,), options=None, **values):
    """Train, calling `at[step]()` after that step. The batch of step `poison` holds NaN."""
    settings = DEFAULTS | {"OUTPUT_DIR": str(folder), "STEPS": steps} | values
    model = Line(shape)
    model.compile(training.AdamW(0.1))

    def evaluate():
        weights = model.kernel.numpy().ravel()[:4].tolist()
        scores = {"examples": 4} | scoring.lower(error=SCORES[made.step // 2])
        return callbacks.Evaluation(scores, pd.DataFrame({"id": "007", "weight": weights}))

    def batches():
        for step in itertools.count(made.step + 1):
            x, y = np.random.default_rng(step).normal(size=(2, 8, 4)).astype("float32")
            yield x * np.nan if step == poison else x, y, np.full((8, 1), 1 / 8, "float32")

    made = runs.Run(
        model,
        settings,
        rows=8,
        batch_size=settings["BATCH_SIZE"],
        must_match=identity or {},
        evaluate=evaluate,
        export=lambda target: np.save(target / "kernel.npy", model.kernel.numpy()),
        in_background=False,
        **options or {},
    )
    fit_callbacks = [
        made,
        callbacks.EarlyStopping(made, settings["PATIENCE"]),
        callbacks.ReduceOnPlateau(made, 0.1, warmup_steps=2),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: (at or {}).get(made.step, int)()
        ),
    ]
    made.begin()
    if made.remaining:
        with made.feeding(batches()) as stream:
            model.fit(stream, callbacks=fit_callbacks, **made.fit_options)
    made.restore_best()
    return made


def results(folder):
    history = pd.read_csv(folder / "history.csv", dtype=str).drop(columns="seconds").to_csv()
    names = ("model/kernel.npy", "metrics.json", "predictions.csv")
    return [history, *((folder / name).read_bytes() for name in names)]


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*"))
