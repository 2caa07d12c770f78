"""Cells run again and out of order in one kernel. The reference is a fresh run in a new process."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from benchmarks import cells, kills
from tests import live

SPEECH = {"MODEL": "tiny", "STEPS": 4, "EVALUATE_EVERY": 2, "NUM_BUCKETS": 1, "OUTPUT_DIR": "run"}
TEXT = SPEECH | {"LEARNING_RATE": 3e-3}
FIT, OPTIMIZER, RESULTS = "model.fit(stream", "model.compile(\n", "plots.curves"
LIVE_BYTES = "__import__('gc').collect() * 0 + sum(a.nbytes for a in jax.live_arrays())"


@pytest.fixture
def kernel(tmp_path):
    with live.Kernel(tmp_path / "work") as started:
        yield started


def history(folder):
    return pd.read_csv(folder / "history.csv").set_index("step")


def test_records_then_speech_training_with_every_kind_of_second_thought(kernel, tmp_path):
    kernel.open("01", OUTPUT_DIR="records", WORKERS=1)
    kernel.run()
    assert kernel.value("'keras' in sys.modules")
    values = SPEECH | {"TRAIN_DATA": [str(kernel.folder / "records")], "MAX_SECONDS": 1.5}
    kernel.open("02", **values)
    shown = kernel.run()
    bars = [html for html in shown.html if "<progress" in html and "Training" in html]
    assert 'value="0" max="4"' in bars[0] and 'value="4" max="4"' in bars[-1]
    assert bars[0].partition("<div")[0] != bars[-1].partition("<div")[0]  # The curves.
    assert sum("<audio" in html for html in shown.html) == 1 + 4 + 3

    # Screening again, with a higher limit, gets back the clips that were too long.
    clips = kernel.value("len(usable), len(train)")
    kernel.edit(MAX_SECONDS=15.4)
    kernel.run("batches.screen", "batches.screen")
    assert clips[0] < kernel.value("len(usable)") == clips[1] - 1
    assert "begins `mix = " in kernel.run(FIT, may_fail=True).error
    kernel.edit(MAX_SECONDS=1.5)
    kernel.run("batches.screen", RESULTS)

    # A new rate and folder, from the optimizer down.
    kernel.edit(LEARNING_RATE=3e-3, OUTPUT_DIR="second")
    error = kernel.run(FIT, may_fail=True).error
    assert "LEARNING_RATE has changed" in error and "`model.feature_encoder.trainable" in error
    kernel.run(OPTIMIZER, RESULTS)
    cells.Run("02", tmp_path / "fresh", values | {"LEARNING_RATE": 3e-3}).finish()
    second = kernel.folder / "second"
    assert kills.outcome(second) == kills.outcome(tmp_path / "fresh")

    # Rows that are filtered after a run.
    whole = kernel.value("len(usable)")
    kernel.execute("usable = usable[1:]")
    error = kernel.run(FIT, may_fail=True).error
    assert "`usable` has been made again" in error and "begins `mix = " in error
    assert kills.outcome(second) == kills.outcome(tmp_path / "fresh")
    kernel.run("batches.screen", RESULTS)
    assert kernel.value("len(usable)") == whole

    # A failed call leaves the weights, whether or not we saw it coming.
    transcript = kernel.run("evaluate.transcribe").text
    assert transcript == repr(kernel.value("best.predictions['prediction'].iloc[-1]"))
    assert "takes a dict" in kernel.execute("model.predict(clip[None])").error
    assert kernel.execute("model.predict({'audio': clip[None]})").error
    assert kernel.run("evaluate.transcribe").text == transcript

    # A second stage, with the convolutions unfrozen.
    before = safetensors.numpy.load_file(second / "model/model.safetensors")
    stage = "model.feature_encoder.trainable = True\nmodel.compile(training.AdamW(1e-7))\nSTEPS = 2"
    assert not kernel.execute(stage).error
    assert "Stage 2 goes on" in kernel.run(FIT, RESULTS).text
    assert history(second)["learning_rate"][[5, 6]].tolist() == pytest.approx([1e-7] * 2)
    last = safetensors.numpy.load_file(second / "checkpoints/step-000000006.safetensors")
    (head,) = (a for n, a in last.items() if n.startswith("model/") and n.endswith("head/kernel"))
    np.testing.assert_allclose(head.T, before["lm_head.weight"], atol=1e-6)
    assert len(last) > len(safetensors.numpy.load_file(max(tmp_path.glob("fresh/checkpoints/*"))))
    assert not (second / "previous").exists()


def test_run_all_stop_and_more_steps_in_the_classifier(kernel, tmp_path):
    kernel.open("05", **TEXT)
    kernel.run()
    kernel.execute("import jax")
    started, first_bytes = kernel.value(f"runtime.started, {LIVE_BYTES}")
    first = kills.outcome(folder := kernel.folder / "run")

    kernel.type(CHECKPOINT_GB=5)
    assert "This run ended at step 4" in kernel.run().text and kills.outcome(folder) == first

    kernel.type(LEARNING_RATE=1e-3)
    kernel.run(end="roberta_pretrained.build_model")
    assert kernel.value(LIVE_BYTES) < first_bytes / 2  # The new weights, with no optimizer yet.
    assert "LEARNING_RATE was 0.003 and is now 0.001" in kernel.run(OPTIMIZER).text
    assert kills.outcome(folder / "previous/1") == first
    assert (folder / "previous/1/test_predictions.csv").exists()
    assert kernel.value(LIVE_BYTES) < 1.1 * first_bytes
    assert kernel.value("runtime.started") == started

    kernel.type(BATCH_SIZE=16, SEED=1)
    assert "BATCH_SIZE was 32 and is now 16" in kernel.run(end=RESULTS).text
    assert history(folder / "previous/2")["learning_rate"].max() == pytest.approx(1e-3)

    kernel.execute("STEPS = 100_000\nPATIENCE = 0\nEVALUATE_EVERY = 10")
    error = kernel.run(FIT, may_fail=True).error
    assert "STEPS has changed" in error and "begins `dummies = batches.dummy_batches" in error
    shown = kernel.run(OPTIMIZER, RESULTS, press_stop_at=["step     10  loss"])
    assert "Resuming after step 4" in shown.text and "it was interrupted" in shown.text
    assert shown.text.index("Stopping after this step") < shown.text.index("Kept the model")
    assert 10 <= history(folder).index[-1] < 100_000

    # A second press, while a slow callback holds up the step.
    slow = (
        "import keras, time\n"
        "wait = lambda batch, logs: print('waiting', flush=True) or time.sleep(300)\n"
        + kernel.cell(FIT).replace(
            "*run.loggers", "keras.callbacks.LambdaCallback(on_train_batch_end=wait)"
        )
    )
    assert "KeyboardInterrupt" in kernel.execute(slow, ["waiting", "Stopping after"]).error
    kernel.run(RESULTS, RESULTS)  # Looking at the last results is never refused.
    error = kernel.run("best.ensemble.write", may_fail=True).error
    assert "did not finish" in error and "Run from that cell down" in error
    assert sum(kernel.value("evaluator.classify('Hello', count=99).tolist()")) == pytest.approx(1)
    assert json.loads((folder / "metrics.json").read_text())["step"] >= 2


@pytest.mark.slow
def test_folds_stop_go_on_and_never_start_from_a_trained_fold(tmp_path):
    values = TEXT | {"FOLDS": 2, "STEPS": 600, "EVALUATE_EVERY": 300, "BATCH_SIZE": 8}
    with live.Kernel(tmp_path) as kernel:
        kernel.open("05", **values)
        shown = kernel.run(press_stop_at=["step     60  loss"], may_fail=True)
        assert "in fold 1 of 2: it was interrupted" in shown.text
        assert not (tmp_path / "run/submission.csv").exists()
        assert "Resuming after step" in kernel.run(FIT).text
    first_loss = history(tmp_path / "run")["loss"][1].tolist()

    with live.Kernel(tmp_path) as kernel:  # It only loads the folds' weights, to predict.
        kernel.open("05", **values)
        assert "Fold 2 of 2 is finished" in kernel.run().text
        kernel.edit(LEARNING_RATE=1e-3)
        assert "This is a new run" in kernel.run(OPTIMIZER).text
    assert history(tmp_path / "run")["loss"][1].tolist() == first_loss
