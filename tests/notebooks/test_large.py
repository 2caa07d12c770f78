"""SHARD_WEIGHTS, LORA_RANK and ADAPTER, through the notebooks' own code."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import transformers

from benchmarks import cells, kills
from tests import live, support
from tests.speech.model.test_adapters import write_mms

SHORT = {"STEPS": 4, "EVALUATE_EVERY": 2, "CHECKPOINT_EVERY": 1, "NUM_BUCKETS": 1}
SHARDED = {"SHARD_WEIGHTS": True, "CPU_DEVICES": 8}
FIT = "model.fit(stream"


def losses(folder):
    return pd.read_csv(folder / "history.csv")["loss"][1:].to_numpy()


def state_bytes(folder):
    return json.loads((folder / "pace.json").read_text())["state_bytes_per_device"]


def after_step(folder, step):
    return str(folder / f"checkpoints/step-{step:09d}.safetensors")


@pytest.mark.parametrize(
    "notebook", ["05", *(pytest.param(n, marks=pytest.mark.slow) for n in ("02", "04"))]
)
def test_a_sharded_run_equals_a_whole_one_and_they_exchange_checkpoints(
    tmp_path, speech_records, notebook
):
    values = kills.SHARED | kills.SETTINGS[notebook] | SHORT
    values |= {"TRAIN_DATA": str(speech_records)} if notebook == "02" else {}
    whole, sharded, back, on = (tmp_path / name for name in ("whole", "sharded", "back", "on"))
    cells.Run(notebook, whole, values).finish()
    cells.Run(notebook, sharded, values | SHARDED).finish()
    np.testing.assert_allclose(losses(sharded), losses(whole), atol=1e-4)
    assert state_bytes(sharded) <= state_bytes(whole) / 6
    pd.testing.assert_frame_equal(*(pd.read_csv(f / "predictions.csv") for f in (whole, sharded)))

    cells.Run(notebook, back, values | {"RESUME_FROM": after_step(sharded, 2)}).finish()
    resumed = {"RESUME_FROM": after_step(whole, 2), "CPU_DEVICES": 2}
    assert "after step 2" in cells.Run(notebook, on, values | SHARDED | resumed).finish()
    for folder in (back, on):
        np.testing.assert_allclose(losses(folder), losses(whole), atol=1e-4)


def test_a_lora_run_stores_little_resumes_exactly_and_exports_a_plain_model(tmp_path):
    values = kills.SHARED | kills.SETTINGS["05"] | SHORT | {"LORA_RANK": 2, "LEARNING_RATE": 0.03}
    first, second = tmp_path / "first", tmp_path / "second"
    cells.Run("05", first, values).finish()
    cells.Run("05", second, values | {"RESUME_FROM": after_step(first, 3)}).finish()
    assert kills.outcome(second) == kills.outcome(first)
    stored = safetensors.numpy.load_file(after_step(first, 3))
    assert any(name.startswith("best/") for name in stored)
    parts = ("lora_kernel", "head", "pooler", "seed_generator", "iteration", "state")
    assert [name for name in stored if not any(part in name for part in parts)] == []

    support.load_strictly(transformers.RobertaForSequenceClassification, first / "model")
    rows = pd.read_csv(support.ROOT / "data_samples/text/tickets_test.csv")
    theirs = pd.DataFrame(
        transformers.pipeline(model=str(first / "model"), task="text-classification")(
            list(rows["text"])
        )
    )
    ours = pd.read_csv(first / "test_predictions.csv")
    assert list(ours["prediction"]) == list(theirs["label"])
    np.testing.assert_allclose(ours["confidence"], theirs["score"], atol=1e-4)


def test_mms_learns_a_language_and_notebook_03_transcribes_it(tmp_path, speech_records):
    values = SHORT | {"STEPS": 2, "TRAIN_DATA": str(speech_records), "ADAPTER": "asm"}
    model = str(write_mms(tmp_path / "mms"))
    printed = cells.Run("02", run := tmp_path / "run", values | {"MODEL": model}).finish()
    assert "ADAPTER='asm' is new" in printed and (run / "model/adapter.asm.safetensors").exists()

    shutil.copy(run / "model/adapter.asm.safetensors", model)
    vocabularies = [
        json.loads((f / "vocab.json").read_text()) for f in (tmp_path / "mms", run / "model")
    ]
    (tmp_path / "mms/vocab.json").write_text(json.dumps(vocabularies[0] | vocabularies[1]))
    clips = str(support.ROOT / "data_samples/speech/clips/synthetic_bn_023*.mp3")
    written = []
    for number, own in enumerate([model, str(run / "checkpoints")]):
        values = {"MODEL": own, "ADAPTER": "asm", "AUDIO_DIR": clips, "NUM_BUCKETS": 1}
        cells.Run("03", folder := tmp_path / str(number), values).finish()
        written.append(pd.read_csv(folder / "submission.csv"))
    pd.testing.assert_frame_equal(*written)
    assert len(written[0]) == 10


@pytest.mark.slow
def test_lora_and_sharding_in_a_live_kernel_with_a_second_stage_and_folds(tmp_path):
    values = {"MODEL": "tiny", "STEPS": 4, "NUM_BUCKETS": 1, "LEARNING_RATE": 0.03}
    values |= {"CPU_DEVICES": 2, "OUTPUT_DIR": "run"}
    stage = "model.blocks[0].trainable = True\nmodel.compile(training.AdamW(1e-3))"
    with live.Kernel(tmp_path) as kernel:
        kernel.open("05", **values)
        kernel.run()
        kernel.edit(LORA_RANK=2, SHARD_WEIGHTS=True)
        assert "SHARD_WEIGHTS has changed" in kernel.run(FIT, may_fail=True).error
        assert "LORA_RANK was 0 and is now 2" in kernel.run().text
        assert state_bytes(tmp_path / "run") < state_bytes(tmp_path / "run/previous/1") / 4

        assert not kernel.execute(stage).error
        assert "Stage 2 goes on" in kernel.run(FIT).text
        staged = kills.outcome(tmp_path / "run")
        assert "model/block_0/query/kernel" in staged and "model/block_1/query/kernel" not in staged
        kernel.run()  # A new model, for which the checkpoint has more than stage 1 trains.
        assert not kernel.execute(stage).error
        kernel.run(FIT)
        assert kills.outcome(tmp_path / "run") == staged

        # Scoring the folds loads merged weights into the frozen ones, which must not stay.
        kernel.type(FOLDS=2, OUTPUT_DIR="folds")
        kernel.run()
        kernel.edit(OUTPUT_DIR="again")
        kernel.run(FIT)
    first, second = (tmp_path / f"{n}/folds/2/model/model.safetensors" for n in ("folds", "again"))
    assert first.read_bytes() == second.read_bytes()
    together, *parts = (
        pd.read_csv(tmp_path / "folds" / part / "predictions.csv").set_index("id")["prediction"]
        for part in ("", "folds/1", "folds/2")
    )
    assert together.to_dict() == pd.concat(parts).to_dict()
