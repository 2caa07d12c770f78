"""A run of a model with four weights, set up as the notebooks set up theirs."""

import itertools

import keras
import numpy as np
import pandas as pd

from common import callbacks, checkpoints, outputs, training
from common.models import randomness, steps

SCORES = [9, 5, 4, 4, 4, 3, 6, 6, 6, 6, 6]  # By step, halved.


class Line(steps.Model):
    def __init__(self):
        super().__init__("line")
        self.kernel = self.add_weight((4,), "ones", name="kernel")
        self.keys = randomness.KeySource(0)
        self.built = True

    def call(self, x, training=False):
        return randomness.dropout(x * self.kernel, 0.3, self.keys.draw(training))

    def unweighted_losses(self, inputs, targets, outputs):
        return (outputs - targets) ** 2


def run(folder, steps=12, *, at=None, patience=0, max_hours=0, identity=None, poison=0, **storing):
    """Train, calling `at[step]()` after that step. The batch of step `poison` holds NaN."""
    model = Line()
    model.compile(training.AdamW(0.1))
    folder = outputs.prepare(folder, outputs.TRAINING_OUTPUTS)

    def evaluate():
        seen = pd.DataFrame({"id": "007", "weight": model.kernel.numpy().tolist()})
        return callbacks.Evaluation({"examples": 4, "error": SCORES[tracker.step // 2]}, seen)

    def batches():
        for step in itertools.count(tracker.step + 1):
            x, y = np.random.default_rng(step).normal(size=(2, 8, 4)).astype("float32")
            yield x * np.nan if step == poison else x, y, np.full((8, 1), 1 / 8, "float32")

    tracker = callbacks.Tracker(
        model,
        folder,
        evaluate=evaluate,
        export=lambda target: np.save(target / "kernel.npy", model.kernel.numpy()),
        monitor="error",
        steps=steps,
        every=2,
        store=checkpoints.Store(folder, identity or {"BATCH_SIZE": 8}, **storing),
        max_hours=max_hours,
    )
    fit_callbacks = [
        tracker,
        callbacks.EarlyStopping(tracker, patience),
        callbacks.ReduceOnPlateau(tracker, 0.1, warmup_steps=2),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: (at or {}).get(tracker.step, int)()
        ),
    ]
    tracker.begin()
    if tracker.remaining:
        with tracker.feeding(batches()) as stream:
            model.fit(
                stream,
                steps_per_epoch=tracker.remaining,
                callbacks=fit_callbacks,
                shuffle=False,
                verbose=0,
            )
    tracker.restore_best()
    return tracker


def results(folder):
    history = pd.read_csv(folder / "history.csv", dtype=str).drop(columns="seconds").to_csv()
    names = ("model/kernel.npy", "metrics.json", "predictions.csv")
    return [history, *((folder / name).read_bytes() for name in names)]


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*"))
