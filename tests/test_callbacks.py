import json

import keras
import numpy as np
import pandas as pd
import pytest

from common import callbacks, compiled, training
from common.models import losses

pytestmark = pytest.mark.both_backends


class Slope(keras.Model):
    """The loss is the one weight, so each step of SGD lowers it by the learning rate."""

    def __init__(self):
        super().__init__()
        self.weight = self.add_weight((), "zeros")
        self.batch_loss = losses.BatchLoss()
        self.built = True

    def call(self, x):
        return x * self.weight

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        self.batch_loss.update_state(loss := keras.ops.mean(y_pred))
        return loss


def train(folder, scores, *, steps, every=1, rate=1.0, extra=lambda _: [], data=1.0, **options):
    model, scores = Slope(), iter(scores)
    model.compile(optimizer=keras.optimizers.SGD(rate))
    forward = compiled.function(model, model)

    def evaluate():
        seen = pd.DataFrame({"weight": forward(np.ones(1, "float32"))})
        return callbacks.Evaluation({"examples": 1, "error": next(scores)}, seen)

    tracker = callbacks.Tracker(
        model,
        folder,
        evaluate=evaluate,
        export=lambda target: np.save(target / "weight.npy", model.weight.numpy()),
        monitor="error",
        steps=steps,
        every=every,
        **options,
    )
    tracker.validate()
    x = np.full((steps, 1), data, "float32")
    model.fit(x, x, batch_size=1, callbacks=[tracker, *extra(tracker)], verbose=0)
    tracker.restore_best()
    return model, tracker


def test_the_best_model_is_kept_with_its_own_scores(tmp_path):
    model, _ = train(tmp_path, [9, 5, 3, 4], steps=5, every=2)
    history = pd.read_csv(tmp_path / "history.csv")
    assert list(history) == ["step", "loss", "learning_rate", "seconds", "error"]
    assert history["loss"].tolist()[1:] == [0, -1, -2, -3, -4]
    assert history.dropna(subset="error")["step"].tolist() == [0, 2, 4, 5]
    assert model.weight.numpy() == np.load(tmp_path / "model/weight.npy") == -4
    assert pd.read_csv(tmp_path / "predictions.csv")["weight"].item() == -4
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert scores == {"examples": 1, "error": 3, "step": 4}


def test_training_that_only_harms_is_reported(tmp_path, capsys):
    train(tmp_path, [9, 2, 1], steps=2, higher_is_better=True)
    assert "step 1.\nIts error is worse than it was before training" in capsys.readouterr().out


def test_early_stopping_waits_for_learning_to_begin(tmp_path):
    _, tracker = train(
        tmp_path,
        [1, 1, 1, 1, 1, 0.5, 0.6, 0.5, 0.1],
        steps=8,
        extra=lambda tracker: [callbacks.EarlyStopping(tracker, 2)],
        warming_up=lambda scores: scores["error"] == 1,
    )
    assert tracker.step == 7


def test_plateau_warms_up_and_then_halves(tmp_path):
    _, tracker = train(
        tmp_path,
        [9, 5, 4, 4, 4, 3, 3],
        steps=6,
        extra=lambda tracker: [callbacks.ReduceOnPlateau(tracker, 8.0, warmup_steps=1)],
    )
    history = tracker.history[1:]
    assert history["learning_rate"].tolist() == [4, 8, 8, 4, 2, 2]
    assert history["loss"].tolist() == [0, -4, -12, -20, -24, -26]


def test_the_logged_cosine_is_the_rate_that_was_used(tmp_path):
    _, tracker = train(tmp_path, [1, 1], steps=6, every=6, rate=training.warmup_cosine(3.0, 6, 2))
    expected = [1, 2, 3, 1.5 * (1 + 0.5**0.5), 1.5, 1.5 * (1 - 0.5**0.5)]
    np.testing.assert_allclose(tracker.history["learning_rate"][1:], expected, rtol=1e-5)
    np.testing.assert_allclose(-np.diff(tracker.history["loss"][1:]), expected[:-1], rtol=1e-5)


def test_a_loss_that_is_not_finite_stops_the_run_unsaved(tmp_path):
    with pytest.raises(FloatingPointError, match="at step 1"):
        train(tmp_path, [1, 1], steps=2, data=np.nan)
    assert not (tmp_path / "model").exists()


def test_a_failed_evaluation_leaves_the_model_its_weights():
    model = Slope()
    with pytest.raises(ZeroDivisionError):
        compiled.function(model, lambda x: 1 / 0)(np.ones(1))
    assert model.get_weights() == [0]


def test_what_a_tracker_remembers_can_be_assigned(tmp_path):
    _, tracker = train(tmp_path, [9, 5], steps=1)
    tracker.step, tracker.best, tracker.best_step, tracker.stale = 0, None, 0, [3]
    assert (tracker.remaining, tracker.best, tracker.best_step, tracker.stale) == (1, None, 0, [3])
