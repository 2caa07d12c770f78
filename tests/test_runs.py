"""What a `Run` does with a folder and a model that have been used before."""

import itertools
import json
import signal
import types
from contextlib import nullcontext

import keras
import numpy as np
import pandas as pd
import pytest

from common import callbacks, runs, scoring, training
from common import compiled as compiling
from common.errors import InputError
from common.models import randomness, steps
from tests.resumable import DEFAULTS, results, saved_steps


class TwoLines(steps.Model):
    """Learns y = 0 from weights of 1, one layer of which starts frozen."""

    def __init__(self, dropout=0.3):
        super().__init__("lines")
        self.config = types.SimpleNamespace(dropout=dropout, to_dict=lambda: {"dropout": dropout})
        self.layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="first")
        self.layer.build((None, 4))
        self.layer.trainable = False
        self.kernel = self.add_weight((1,), "ones", name="kernel")
        self.keys = randomness.KeySource(0)
        self.built = True

    def call(self, x, training=False):
        key = self.keys.draw(training)
        return self.layer(randomness.dropout(x, self.config.dropout, key)) * self.kernel

    def unweighted_losses(self, inputs, targets, outputs):
        return outputs**2


def compiled(model=None, *, optimizer=None, warmup=1, loss=None, fast_factor=1, **values):
    """The notebook's own optimizer cell."""
    given, model = DEFAULTS | values, model or TwoLines()
    schedule = training.warmup_cosine(given["LEARNING_RATE"], given["STEPS"], warmup)
    options = {"fast_variables": [model.kernel], "fast_factor": fast_factor}
    options["global_clipnorm"] = given["CLIP_NORM"] or None
    model.compile(optimizer or training.AdamW(schedule, **options), loss)
    return model


def unfrozen(model):
    model.layer.trainable = True
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5))
    return model


def fit(folder, model=None, *, extra=(), data="abc", stop_at=0, options=None, **values):
    settings = DEFAULTS | {"OUTPUT_DIR": str(folder)} | values
    model = model or compiled(**values)

    def weights():
        return np.concatenate(
            [weight.numpy().ravel() for weight in (model.kernel, model.layer.kernel)]
        )

    def evaluate():
        error, beams = float(np.abs(weights()).sum()), settings["BEAMS"] or 4
        scores = {"examples": 1, "mine": np.float32(error)} | scoring.lower(error=error)
        scores |= scoring.higher(accuracy=error, f1=beams + error)  # These get worse.
        return callbacks.Evaluation(scores, pd.DataFrame({"weight": weights().tolist()}))

    def batches():
        for step in itertools.count(run.step):
            x = np.random.default_rng(step).normal(size=(8, 4)).astype("float32")
            yield x, x[:, :1], np.full((8, 1), 1 / 8, "float32")

    def press(batch, logs):
        if run.step == stop_at - 1:
            signal.raise_signal(signal.SIGINT)

    run = runs.Run(
        model,
        settings,
        rows=20,
        batch_size=settings["BATCH_SIZE"],
        must_match={"TRAIN_DATA": data},
        evaluate=evaluate,
        export=lambda target: np.save(target / "kernel.npy", weights()),
        **options or {},
    )
    listed = [*extra, run, callbacks.EarlyStopping(run, settings["PATIENCE"])]
    listed.append(keras.callbacks.LambdaCallback(on_train_batch_end=press))
    run.begin()
    if run.remaining:
        with run.feeding(batches()) as stream:
            model.fit(stream, callbacks=listed, **run.fit_options)
    run.restore_best()
    return run


@pytest.mark.parametrize(
    "change",
    [
        *({"LEARNING_RATE": 0.05}, {"CLIP_NORM": 0}, {"MONITOR": "val_Accuracy"}, {"STEPS": 4}),
        *({"BATCH_SIZE": 4}, {"SEED": 1}, {"data": "abd"}, {"RESTART": True}),
        {"options": {"recipe": {"the plateau schedule": 1}}},
    ],
    ids=str,
)
def test_a_change_to_a_finished_run_gives_what_a_fresh_run_does(tmp_path, change):
    model = fit(folder := tmp_path / "run").model
    before = results(folder)
    fit(folder, compiled(model, **change), **change)
    fit(tmp_path / "fresh", **change)
    assert results(folder) == results(tmp_path / "fresh")
    assert results(folder / "previous/1") == before
    assert saved_steps(folder / "previous/1") == [8]


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """It has no `get_config`, as a user's seldom does."""

    def __call__(self, step):
        return 0.1 * 0.5 ** keras.ops.cast(step, "float32")


def scaled_loss(factor):
    return lambda targets, outputs: factor * keras.ops.abs(outputs)


EDITS = {
    "warm-up": lambda: {"warmup": 3},
    "schedule": lambda: {"optimizer": training.AdamW(Halving(), global_clipnorm=1.0)},
    "typed rate": lambda: {"optimizer": training.AdamW(0.03)},
    "another optimizer": lambda: {"optimizer": keras.optimizers.SGD(0.01)},
    "fast_factor": lambda: {"fast_factor": 2},
    "loss": lambda: {"loss": scaled_loss(1)},
}


@pytest.mark.parametrize("same_model", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_optimizer_cell_is_a_new_run(tmp_path, edit, same_model):
    model = fit(folder := tmp_path / "run").model
    before = results(folder)
    model = fit(folder, compiled(model if same_model else None, **EDITS[edit]())).model
    fit(tmp_path / "fresh", compiled(**EDITS[edit]()))
    assert results(folder) == results(tmp_path / "fresh") != before
    assert results(folder / "previous/1") == before
    fit(folder, compiled(model, **EDITS[edit]()))
    assert not (folder / "previous/2").exists()


def test_the_models_config_is_part_of_the_run(tmp_path, capsys):
    fit(tmp_path)
    fit(tmp_path, compiled(TwoLines(dropout=0.1)))
    assert "the model's dropout was 0.3 and is now 0.1" in capsys.readouterr().out
    assert saved_steps(tmp_path / "previous/1") == [8]


def test_a_value_that_the_loss_reads_is_part_of_the_run_and_reaches_the_step(tmp_path):
    class_weights = {"late": 1.0}
    model = compiled(loss=lambda targets, outputs: class_weights["late"] * outputs**2)
    first = fit(tmp_path, model).history["loss"][1]
    class_weights["late"] = 3.0
    assert fit(tmp_path, model).history["loss"][1] == pytest.approx(3 * first)


def test_a_finished_run_in_resume_from_is_never_shown_for_other_settings(tmp_path):
    fit(earlier := tmp_path / "earlier")
    with pytest.raises(InputError, match=r"different run: .*schedule differs.*set MODEL"):
        fit(tmp_path / "next", compiled(warmup=3), RESUME_FROM=str(earlier))
    fit(tmp_path / "next", RESUME_FROM=str(earlier))
    assert results(tmp_path / "next") == results(earlier) and saved_steps(tmp_path / "next") == [8]


@pytest.mark.parametrize(("higher_is_better", "best_step"), [(True, 2), (False, 8)])
def test_a_score_of_ones_own_goes_the_way_that_it_is_told(tmp_path, higher_is_better, best_step):
    fit(tmp_path, MONITOR="mine", options={"higher_is_better": not higher_is_better})
    run = fit(tmp_path, MONITOR="mine", options={"higher_is_better": higher_is_better})
    assert run.best_step == json.loads((tmp_path / "metrics.json").read_text())["step"] == best_step


def test_an_unknown_or_contradicted_direction_is_asked_for_before_anything_moves(tmp_path):
    fit(tmp_path)
    with pytest.raises(InputError, match=r"'mine' does not say.*higher_is_better=True"):
        fit(tmp_path, MONITOR="mine")
    with pytest.raises(InputError, match="would keep the worst model by 'error'"):
        fit(tmp_path, options={"higher_is_better": True})
    with pytest.raises(InputError, match="Give EarlyStopping mode='max'"):
        fit(tmp_path / "other", extra=[keras.callbacks.EarlyStopping("val_mine")])
    assert not (tmp_path / "previous").exists() and saved_steps(tmp_path) == [4, 6, 8]


def test_making_a_run_moves_no_file(tmp_path):
    fit(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    settings = DEFAULTS | {"OUTPUT_DIR": str(tmp_path), "RESTART": True}
    options = {"rows": 1, "batch_size": 4, "must_match": {}, "evaluate": None, "export": None}
    runs.Run(compiled(), settings, **options)
    assert {*sorted(tmp_path.rglob("*"))} >= {*before} and not (tmp_path / "previous").exists()


@pytest.mark.both_backends
def test_batches_that_run_out_leave_the_run_unfinished(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runs.Run, "feeding", lambda run, all: nullcontext(itertools.islice(all, 3)))
        with pytest.raises(InputError, match="ran out after step 3 of 8"):
            fit(tmp_path)
    assert fit(tmp_path).step == 8 == fit(tmp_path / "whole").step
    assert results(tmp_path) == results(tmp_path / "whole")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("epochs", "STEPS"), ("class_weight", "loss="), ("validation_data", "VALID_DATA")],
)
def test_an_argument_that_fit_would_ignore_is_refused(tmp_path, name, advice):
    run = fit(tmp_path, STEPS=2)
    with pytest.raises(InputError, match=f"would ignore {name}.*{advice}"):
        run.model.fit([], callbacks=[run], **{name: 1}, **run.fit_options)


def test_what_an_earlier_model_predicted_never_lies_beside_a_newer_one(tmp_path):
    options = {"also_writes": ["submission.csv"]}
    fit(tmp_path, options=options)
    (tmp_path / "submission.csv").write_text("of step 8")
    fit(tmp_path, options=options)
    assert (tmp_path / "submission.csv").exists()
    fit(tmp_path, options=options, STEPS=10)
    assert not (tmp_path / "submission.csv").exists()
    assert (tmp_path / "outdated/submission.csv").read_text() == "of step 8"


def test_no_credential_is_stored_or_printed(tmp_path, capsys):
    secrets = {"INSTALL_FROM": "git+https://s3cret@example.com/a", "HF_TOKEN": "s3cret"}
    fit(tmp_path, **secrets, MIRROR="https://me:s3cret@example.com")
    fit(tmp_path, STEPS=10, MIRROR="")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"s3cret" not in stored and "s3cret" not in capsys.readouterr().out


@pytest.mark.both_backends
def test_a_used_optimizer_starts_again_in_a_new_folder(tmp_path):
    fit(tmp_path / "second", fit(tmp_path / "first").model)
    assert results(tmp_path / "second") == results(tmp_path / "first")


@pytest.mark.parametrize(
    ("first", "second", "end"),
    [
        ({"stop_at": 3}, {"LEARNING_RATE": 0.05}, 8),
        ({}, {"STEPS": 10, "LEARNING_RATE": 0.05}, 10),
        ({}, {"EPOCHS": 4}, 12),
        ({"PATIENCE": 1, "MONITOR": "accuracy"}, {"PATIENCE": 2, "MONITOR": "accuracy"}, 6),
        ({}, {"CHECKPOINT_GB": 1, "MAX_HOURS": 99, "EVALUATE_EVERY": 3}, 8),
    ],
    ids=str,
)
def test_otherwise_it_goes_on(tmp_path, first, second, end):
    before = fit(tmp_path, **first).history["loss"]
    after = fit(tmp_path, **second).history["loss"]
    assert after.index[-1] == end and after[: len(before)].equals(before)
    assert not (tmp_path / "previous").exists()


def test_a_mismatch_with_resume_from_is_refused_before_anything_moves(tmp_path):
    for name in "ab":
        fit(tmp_path / name, STEPS=2)
    with pytest.raises(InputError, match="BATCH_SIZE was 8 and is now 4"):
        fit(tmp_path / "b", RESUME_FROM=str(tmp_path / "a"), BATCH_SIZE=4)
    with pytest.raises(InputError, match=r"MONITOR='eror'.*Did you mean error"):
        fit(tmp_path / "b", MONITOR="eror")
    assert not (tmp_path / "b/previous").exists()


def test_other_decoding_scores_again_and_trains_nothing(tmp_path):
    before = fit(tmp_path)
    after = fit(tmp_path, BEAMS=14)
    assert after.history.equals(before.history) and after.begin().metrics["f1"] == 14 + 5
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert scores["f1"] == pytest.approx(before.best.metrics["f1"] + 10)


def test_epochs_are_passes_over_the_rows(tmp_path, capsys):
    history = fit(tmp_path, EPOCHS=3, EVALUATE_EVERY=0).history
    assert history.dropna(subset="error")["step"].tolist() == [0, 3, 6, 9]  # 20 rows, 8 a step.
    assert "9 steps make 3 passes over the 20 training rows" in capsys.readouterr().out


@pytest.mark.both_backends
def test_keras_callbacks_see_each_validation_even_after_a_resume(tmp_path):
    fit(tmp_path, stop_at=4, EVALUATE_EVERY=3, STEPS=10)
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    history = fit(tmp_path, extra=[logger], EVALUATE_EVERY=3, STEPS=10).history
    log = pd.read_csv(tmp_path / "log.csv")
    assert log["epoch"].tolist() == [1, 2, 3]
    np.testing.assert_allclose(log["val_error"], history["error"][[6, 9, 10]])
    fit(tmp_path / "whole", EVALUATE_EVERY=3, STEPS=10)
    assert results(tmp_path) == results(tmp_path / "whole")


def test_keras_early_stopping_knows_which_way_is_up_and_ends_the_run(tmp_path):
    def stopper(score):
        return [keras.callbacks.EarlyStopping(score, patience=1, restore_best_weights=True)]

    assert fit(tmp_path / "falls", extra=stopper("val_error")).step == 8
    run = fit(tmp_path, extra=stopper("val_accuracy"))
    assert run.step == run.best_step == 4
    assert run.model.kernel.numpy() == np.load(tmp_path / "model/kernel.npy")[0]
    assert [fit(tmp_path).step, fit(tmp_path, STEPS=9).step] == [4, 9]
    with pytest.raises(InputError, match=r"'val_cer'.*val_error, val_accuracy"):
        fit(tmp_path / "other", extra=stopper("val_cer"))


def test_a_rate_that_keras_lowers_is_recorded_and_is_no_new_stage(tmp_path):
    (model := TwoLines()).compile(keras.optimizers.SGD(0.04))
    halving = keras.callbacks.ReduceLROnPlateau("val_accuracy", factor=0.5, patience=1)
    rates = fit(tmp_path, model, extra=[halving]).history["learning_rate"][1:]
    assert rates.tolist() == pytest.approx([0.04] * 4 + [0.02] * 2 + [0.01] * 2)
    assert fit(tmp_path, model).step == 8


@pytest.mark.both_backends
@pytest.mark.parametrize("second", ["run", "another"])
def test_a_second_stage_goes_on_from_the_weights_and_resumes_exactly(tmp_path, second):
    first = fit(whole := tmp_path / "whole")
    start = first.model.kernel.numpy().item()
    done = fit(whole, unfrozen(first.model), STEPS=5)
    assert done.history["learning_rate"][9:].tolist() == pytest.approx([0.01] * 5)
    assert done.history.dropna(subset="error")["step"].tolist() == [0, 2, 4, 6, 8, 10, 12, 13]
    assert 0 < done.model.kernel.numpy().item() < start < 1
    assert (done.model.layer.kernel.numpy() < 1).all()

    for stop_at in (11, 0, 0):  # Each time in a new kernel, from the top.
        model = unfrozen(fit(tmp_path / "run").model)
        fit(tmp_path / second, model, STEPS=5, stop_at=stop_at)
    assert results(tmp_path / second) == results(whole)
    assert not list(tmp_path.glob("*/previous"))


@pytest.mark.parametrize(
    ("options", "limit"), [({}, 0.25), ({"global_clipnorm": None}, None), ({"clipvalue": 1}, None)]
)
def test_a_stage_clips_as_the_one_before_unless_it_says_otherwise(tmp_path, options, limit):
    for stop_at in (11, 0):  # The second time in a new kernel, from the top.
        model = fit(tmp_path, CLIP_NORM=0.25).model
        model.compile(training.AdamW(0.01, **options))
        assert fit(tmp_path, model, stop_at=stop_at).first_step == 8
        assert model.optimizer.global_clipnorm == limit


def test_unfreezing_alone_is_a_stage_and_a_new_rate_after_it_is_a_new_run(tmp_path):
    model = fit(folder := tmp_path / "run").model
    model.layer.trainable = True
    history = fit(folder, model).history
    assert history["learning_rate"][9:].tolist() == history["learning_rate"][1:9].tolist()
    model.layer.trainable = False
    fit(folder, compiled(model, LEARNING_RATE=0.05), LEARNING_RATE=0.05)
    fit(tmp_path / "fresh", LEARNING_RATE=0.05)
    assert results(folder) == results(tmp_path / "fresh")


def test_a_new_rate_is_for_the_first_stage_though_the_second_is_unfinished(tmp_path):
    model = fit(folder := tmp_path / "run").model
    model.compile(training.AdamW(training.warmup_cosine(0.01, 8, 1)))
    assert fit(folder, model, stop_at=11).step == 11
    assert fit(folder, compiled(model, LEARNING_RATE=0.05), LEARNING_RATE=0.05).step == 8
    assert saved_steps(folder / "previous/1")[-1] == 11


def test_a_stage_that_dies_before_its_first_checkpoint_costs_none(tmp_path, monkeypatch):
    model = unfrozen(fit(tmp_path).model)
    monkeypatch.setattr("safetensors.numpy.save_file", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, model)
    assert saved_steps(tmp_path)[-1] == 8


def test_a_step_that_fails_after_using_up_its_arrays_leaves_the_best_weights(tmp_path):
    def out_of_memory(state, batch):
        for array in keras.tree.flatten(state):
            array.delete()
        raise MemoryError

    def sabotage(epoch, logs):
        if epoch == 2:
            compiling.TrainingStep.of(model)._step = out_of_memory

    model = compiled()
    with pytest.raises(MemoryError):
        fit(tmp_path, model, extra=[keras.callbacks.LambdaCallback(on_epoch_begin=sabotage)])
    assert model.kernel.numpy() == np.load(tmp_path / "model/kernel.npy")[0]
    fit(tmp_path, compiled(model))
    fit(tmp_path / "whole")
    assert results(tmp_path) == results(tmp_path / "whole")
