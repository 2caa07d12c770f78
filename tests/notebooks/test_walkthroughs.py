"""The manual's walk-throughs, as written, on small synthetic copies of their folders.

Only the sizes differ: the model is tiny, the run is short, and it is on the CPU.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import papermill
import pysubs2
import pytest
import safetensors.numpy

from benchmarks import alignment, cells
from common import cli, paths
from common.motion import chopping, mixtures, submission
from common.motion.lyft import metrics
from common.speech import samples
from tests import support
from tests.motion import helpers
from tests.speech.whisper import helpers as whisper_helpers


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (support.ROOT / "docs" / page).read_text(), re.S)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Run a page's commands. Kaggle's download is a ZIP of `competition`."""
    monkeypatch.chdir(tmp_path)

    def run(page, competition, shrink):
        printed = {}

        def execute(notebook, _, values, **__):
            if "ACCELERATOR" in values:
                values |= {"ACCELERATOR": "cpu"}
                values |= {} if Path(values["MODEL"]).exists() else {"MODEL": "tiny"}
            values |= {"WORKERS": 1} if notebook.name[:2] not in ("02", "09", "10") else {}
            values |= shrink(notebook.name[:2], values)
            name = values["OUTPUT_DIR"]
            printed[name] = cells.Run(notebook, tmp_path / name, values).finish()

        monkeypatch.setattr(papermill, "execute_notebook", execute)
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line)
            if program == "kaggle":
                assert arguments[:3] == ["competitions", "download", "-c"]
                shutil.make_archive(arguments[3], "zip", competition)
            elif program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            else:
                assert program == "tpu-notebooks" and not cli.main(arguments)
        return printed

    return run


def test_bengali_ai(tmp_path, follow):
    table = pd.read_csv(samples.VALID_TABLE, sep="\t")
    table = table.assign(id=table["path"].str[:-4], split=["train"] * 10 + ["valid"] * 8 + [""] * 6)
    mock = tmp_path / "mock"
    for folder, rows in {
        "train_mp3s": table[:18],
        "test_mp3s": table[18:21],
        "../unlabelled": table[21:],
    }.items():
        (mock / folder).mkdir(parents=True)
        for name in rows["path"]:
            shutil.copy(paths.samples("speech/clips", name), mock / folder)
    table[:18][["id", "sentence", "split"]].to_csv(mock / "train.csv", index=False)
    sample = table.iloc[[20, 18, 19]][["id"]].assign(sentence="ক")
    sample.to_csv(mock / "sample_submission.csv", index=False)

    def shrink(notebook, values):
        if notebook == "10":
            whisper_helpers.save_reference(tmp_path / "start", seconds=4, max_target_positions=80)
            return {"MODEL": str(tmp_path / "start"), "BATCH_SIZE": 4, "STEPS": 2}
        if "BEAMS" in values:
            return {"BATCH_SIZE": 2, "WINDOW_SECONDS": 4}
        small = {"BATCH_SIZE": 4, "NUM_BUCKETS": 1}
        if notebook == "03":
            return small | {"BEAM_WIDTH": 2, "MIN_CONFIDENCE": 0}
        if "EXCLUDE" in values:
            small["MAX_CER"] = float(pd.read_csv("errors/clip_errors.csv")["cer"].median())
        return small | {"STEPS": 2} if notebook == "02" else {}

    printed = follow("bengali-ai.md", mock, shrink)
    errors = pd.read_csv("errors/clip_errors.csv")
    assert (
        set(errors["id"]) == set(table["id"][:10]) and errors["reference"].str.contains("।").any()
    )
    worst = (errors["cer"] > errors["cer"].median()).sum()
    assert worst and f"leaves out {worst} training clips and 0 validation" in printed["second"]
    assert "pseudo_records: " in printed["second"] and "with joining" in printed["second"]
    assert json.loads(Path("second/metrics.json").read_text())["examples"] == 8
    assert "।" in Path("tuned/model/language_model/unigrams.txt").read_text()
    tuned = json.loads(Path("tuned/metrics.json").read_text())
    weights = f"LM_WEIGHT={tuned['lm_weight']} and WORD_BONUS={tuned['word_bonus']}"
    assert tuned["tuning_examples"] == 4 and weights in printed["final"]
    assert (tuned["lm_weight"], tuned["word_bonus"]) != (0.5, 1.5)
    for route in ("final", "whisper_final"):
        said = pd.read_csv(f"{route}/submission.csv")
        assert list(said) == list(sample) and said["id"].tolist() == sample["id"].tolist()
        assert said["sentence"].str[-1].isin(list("।?!")).all()

    (recipe,) = blocks("bengali-ai.md", "python")
    subprocess.run([sys.executable, "-c", recipe], check=True)
    first, second, mean = (
        safetensors.numpy.load_file(f"{folder}/model.safetensors")
        for folder in ("first/model", "second/model", "averaged")
    )
    assert (first["lm_head.bias"] != second["lm_head.bias"]).any() and mean.keys() == first.keys()
    for name, tensor in mean.items():
        np.testing.assert_array_equal(tensor, (first[name] + second[name]) / 2)


def test_long_recordings(tmp_path, follow, optimised):
    for folder in ("talks", "new_talks", "noise"):
        (tmp_path / folder).mkdir()
    samples.write_talk(tmp_path / "talks")
    clips = pd.read_csv(samples.ENGLISH_TABLE)[8:12]
    clips["path"] = [next(paths.samples("english/clips").glob(f"{name}.*")) for name in clips["id"]]
    alignment.join(clips, tmp_path / "talks/other.flac", clips["sentence"])
    shutil.copy("talks/talk.flac", "new_talks")
    shutil.copy(paths.samples("speech/clips/synthetic_bn_0239.mp3"), "noise")

    def shrink(notebook, _):
        small = {"BATCH_SIZE": 2, "NUM_BUCKETS": 1}
        return {"02": small | {"STEPS": 2}, "03": small}.get(notebook, {})

    printed = follow("long-audio.md", None, shrink)
    assert len(segments := pd.read_csv("aligned/segments.csv")) == 7 + 4
    splits = json.loads(Path("records/manifest.json").read_text())["splits"]
    assert (splits["train"]["examples"], splits["valid"]["examples"]) == (7, 4)
    assert splits["train"]["seconds"] + splits["valid"]["seconds"] == pytest.approx(
        (segments["end"] - segments["start"]).sum()
    )
    assert "NOISE_DATA has 1 recordings" in printed["trained"]
    cues = pysubs2.load("subtitled/subtitles/talk.srt")
    (said,) = pd.read_csv("subtitled/submission.csv")["sentence"]
    assert "".join("".join(cue.plaintext.split()) for cue in cues) == said.replace(" ", "")
    assert len(cues) > 2 and max(cue.duration for cue in cues) <= 7000


def test_lyft(tmp_path, follow):
    def shrink(_, values):
        if "RASTER_SIZE" not in values:
            return {"BATCH_SIZE": 32, "WORKERS": 2}
        sizes = {"RASTER_SIZE": values["RASTER_SIZE"] // 14, "PIXEL_SIZE": values["PIXEL_SIZE"] * 8}
        return sizes | {"BATCH_SIZE": 32, "STRIDE": 240}

    printed = follow("lyft.md", paths.samples("motion"), shrink)
    assert (
        "tracked for 0 frames back and 10 ahead" in printed["first"]
        and "2 passes" in printed["first"]
    )
    assert (
        "trained on 25 x 16 x 16 at 4.0 m a pixel, and goes on at 25 x 32 x 32" in printed["second"]
    )
    flags = np.load(paths.samples("motion/scenes/mask.npz"))["arr_0"]
    assert pd.read_csv("final/submission.csv").shape == (flags.sum(), 305)

    # Each run's own submission is of the validation agents. Pooled from those files, and scored
    # against gt.csv, they give the ensemble's score.
    maker = helpers.maker(chop_frames=100)
    chopping.write(maker.zarr, maker.selection, tmp_path)
    truth = submission.read(tmp_path / "gt.csv", submission.TRUTH_COLUMNS)
    both = [submission.read(tmp_path / name / "submission.csv") for name in ("first", "second")]
    weights, offsets = (np.concatenate([own[part] for own in both], axis=1) for part in (1, 2))
    scores = metrics.score(
        *mixtures.reduce(offsets, weights / 2), truth.offsets[:, 0], truth.weights
    )
    reported = json.loads(Path("final/metrics.json").read_text())
    assert reported["examples"] == len(truth.keys)
    assert reported["nll"] == pytest.approx(scores["nll"].mean(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("notebook", ["02", "07"])
def test_a_run_with_the_recipes_resumes_exactly(tmp_path, speech_records, motion_records, notebook):
    sets = [str(speech_records / name) for name in ("train", "unverified")]
    values = {"MODEL": "tiny", "STEPS": 6, "BATCH_SIZE": 8, "EVALUATE_EVERY": 3} | {
        "02": {"TRAIN_DATA": sets, "TRAIN_WEIGHTS": [1, 1], "JOIN_CLIPS": 0.5, "NUM_BUCKETS": 2},
        "07": {"TRAIN_DATA": str(motion_records), "CUTOUT": 0.5},
    }[notebook]
    cells.Run(notebook, tmp_path / "whole", values).finish()
    halfway = {"RESUME_FROM": str(tmp_path / "whole/checkpoints/step-000000003.safetensors")}
    assert "after step 3" in cells.Run(notebook, tmp_path / "resumed", values | halfway).finish()
    whole, resumed = (pd.read_csv(tmp_path / name / "history.csv") for name in ("whole", "resumed"))
    assert len(whole) == 7 and whole["loss"].equals(resumed["loss"])
