import itertools
import json

import keras
import numpy as np
import pandas as pd
import pytest

from common import callbacks, compiled, runs, training
from common.models import steps
from tests.resumable import DEFAULTS

pytestmark = pytest.mark.both_backends


class Slope(steps.Model):
    """The loss is the one weight, so each step of SGD lowers it by the learning rate."""

    def __init__(self):
        super().__init__("slope")
        self.weight = self.add_weight((), "zeros")
        self.built = True

    def call(self, x):
        return x * self.weight

    def unweighted_losses(self, inputs, targets, outputs):
        return outputs


def train(folder, scores, *, steps, every=1, rate=1.0, extra=lambda _: [], data=1.0, **options):
    model, scores = Slope(), iter(scores)
    model.compile(optimizer=keras.optimizers.SGD(rate))
    forward = compiled.function(model, model)

    def evaluate():
        seen = pd.DataFrame({"weight": forward(np.ones(1, "float32"))})
        return callbacks.Evaluation({"examples": 1, "error": next(scores)}, seen)

    run = runs.Run(
        model,
        DEFAULTS | {"OUTPUT_DIR": str(folder), "STEPS": steps, "EVALUATE_EVERY": every},
        rows=1,
        batch_size=1,
        must_match={},
        evaluate=evaluate,
        export=lambda target: np.save(target / "weight.npy", model.weight.numpy()),
        **{"higher_is_better": False} | options,
    )
    listed = [run, *extra(run)]
    run.begin()
    x = np.float32([data])
    model.fit(itertools.repeat((x, x, np.float32([1]))), callbacks=listed, **run.fit_options)
    run.restore_best()
    return model, run


def test_the_best_model_is_kept_with_its_own_scores(tmp_path):
    model, _ = train(tmp_path, [9, 5, 3, 4], steps=5, every=2)
    history = pd.read_csv(tmp_path / "history.csv")
    assert list(history) == ["step", "loss", "learning_rate", "seconds", "error"]
    assert history["loss"].tolist()[1:] == [0, -1, -2, -3, -4]
    assert history.dropna(subset="error")["step"].tolist() == [0, 2, 4, 5]
    assert model.weight.numpy() == np.load(tmp_path / "model/weight.npy") == -4
    assert pd.read_csv(tmp_path / "predictions.csv")["weight"].item() == -4
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert scores == {"examples": 1, "error": 3, "step": 4, "last_error": 4, "last_step": 5}


def test_training_that_only_harms_is_reported(tmp_path, capsys):
    train(tmp_path, [9, 2, 1], steps=2, higher_is_better=True)
    assert "step 1.\nIts error is worse than it was before training" in capsys.readouterr().out


def test_early_stopping_waits_for_learning_to_begin(tmp_path):
    _, run = train(
        tmp_path,
        [1, 1, 1, 1, 1, 0.5, 0.6, 0.5, 0.1],
        steps=8,
        extra=lambda run: [callbacks.EarlyStopping(run, 2)],
        warming_up=lambda scores: scores["error"] == 1,
    )
    assert run.step == 7


def test_plateau_warms_up_and_then_halves(tmp_path):
    _, run = train(
        tmp_path,
        [9, 5, 4, 4, 4, 3, 3],
        steps=6,
        extra=lambda run: [callbacks.ReduceOnPlateau(run, 8.0, warmup_steps=1)],
    )
    history = run.history[1:]
    assert history["learning_rate"].tolist() == [4, 8, 8, 4, 2, 2]
    assert history["loss"].tolist() == [0, -4, -12, -20, -24, -26]


def test_the_logged_cosine_is_the_rate_that_was_used(tmp_path):
    _, run = train(tmp_path, [1, 1], steps=6, every=6, rate=training.warmup_cosine(3.0, 6, 2))
    expected = [1, 2, 3, 1.5 * (1 + 0.5**0.5), 1.5, 1.5 * (1 - 0.5**0.5)]
    np.testing.assert_allclose(run.history["learning_rate"][1:], expected, rtol=1e-5)
    np.testing.assert_allclose(-np.diff(run.history["loss"][1:]), expected[:-1], rtol=1e-5)


def test_a_loss_that_is_not_finite_stops_the_run_unsaved(tmp_path):
    with pytest.raises(FloatingPointError, match="at step 1"):
        train(tmp_path, [1, 1], steps=2, data=np.nan)
    assert not (tmp_path / "model").exists()


def test_a_failed_evaluation_leaves_the_model_its_weights():
    model = Slope()
    with pytest.raises(ZeroDivisionError):
        compiled.function(model, lambda x: 1 / 0)(np.ones(1))
    assert model.get_weights() == [0]


def test_keras_callbacks_get_every_event_and_a_rate_that_they_set_is_logged(tmp_path):
    events = []

    def noting(event):
        return lambda *arguments: events.append((event, *arguments[:-1]))

    names = [
        f"{part}_{end}" for part in ("train", "epoch", "train_batch") for end in ("begin", "end")
    ]
    note = keras.callbacks.LambdaCallback(**{f"on_{name}": noting(name) for name in names})
    by_epoch = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 2.0 + epoch)
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True)
    listed = [note, by_epoch, saver, keras.callbacks.TerminateOnNaN()]
    _, run = train(tmp_path, [9, 5, 4], steps=3, every=2, extra=lambda run: listed)
    steps = [[("train_batch_begin", n), ("train_batch_end", n)] for n in (0, 1)]
    assert events == [
        *[("train_begin",), ("epoch_begin", 0), *steps[0], *steps[1], ("epoch_end", 0)],
        *[("epoch_begin", 1), *steps[0], ("epoch_end", 1), ("train_end",)],
    ]
    assert run.history["learning_rate"][1:].tolist() == [2, 2, 3]
    assert run.model.history.history["loss"] == [-1, -4] and (tmp_path / "2.weights.h5").exists()
