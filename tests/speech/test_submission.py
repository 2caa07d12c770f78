import jiwer
import numpy as np
import pandas as pd
import pytest
import scipy.stats

from common import submissions
from common.errors import InputError
from common.speech import (
    corpus,
    decoding,
    inference,
    pretrained,
    recordings,
    submission,
    vocabulary,
    windows,
)
from tests.speech import helpers


@pytest.fixture
def clips(tmp_path):
    for name in ("test/one", "test/two"):
        (tmp_path / name).mkdir(parents=True)
    helpers.write_clips(tmp_path / "test", ["007.wav", "one/x.wav", "two/x.wav", "y.1.wav"])
    return recordings.read(tmp_path / "test")


def submitted(folder, clips, sample):
    (folder / "sample.csv").write_text(sample)
    planned = submission.plan(submissions.read_sample(folder / "sample.csv", "id"), clips)
    submission.write(clips, ["a", "b", "c", "d"], {}, ["id", "sentence"], folder, planned)
    return (folder / "submission.csv").read_text().split()


@pytest.mark.parametrize(
    "names",
    [
        ["y.1", "two/x", "007", "one/x"],
        ["y.1.mp3", "two/x.mp3", "007.mp3", "one/x.mp3"],
        ["moved/y.1.wav", "test/two/x.wav", "./007.WAV", "one\\x.wav"],
    ],
)
def test_the_submission_has_the_samples_header_names_and_order(tmp_path, clips, names):
    found = submitted(tmp_path, clips, "path,text\n" + "".join(f"{name},\n" for name in names))
    assert found == ["path,text", *map(",".join, zip(names, "dcab", strict=True))]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (
            "id,s 007, one/x, two/x, y.1, z,",
            r"sample.csv has 1 ids that AUDIO_DIR or TABLE lacks: 'z'",
        ),
        ("id,s 007, one/x, two/x,", r"TABLE has 1 ids that .*sample.csv lacks: 'y.1'"),
        ("id,s 007, x, y.1,", "repeats 1 ids: 'x'"),
        ("id,sentence,age 007,, one/x,, two/x,, y.1,,", r"filled: 'age'.*'sentence'. Check SAMPLE"),
    ],
)
def test_a_sample_that_does_not_fit_the_clips_is_refused(tmp_path, clips, sample, message):
    with pytest.raises(InputError, match=message):
        submitted(tmp_path, clips, sample.replace(" ", "\n"))


@pytest.mark.parametrize("sample", ["", "id,text\n007,\none/x,\ntwo/x,\ny.1,\n"])
def test_no_cell_is_one_that_a_scorer_reads_as_missing(tmp_path, clips, sample):
    tokens = vocabulary.build(["null"])
    paths = [np.int32([0]), np.int32([2, 1]), np.int32([4, 5, 3, 0, 3]), np.int32([4])]
    (path := tmp_path / "sample.csv").write_text(sample)
    planned = submission.plan(submissions.read_sample(path if sample else "", "id"), clips)
    texts = submission.sentences(paths, tokens, "de")
    submission.write(clips, texts, {}, ["id", "text"], tmp_path, planned)
    assert pd.read_csv(tmp_path / "submission.csv")["text"].tolist() == [".", ".", "null ", "n"]


def test_training_records_are_scored_only_if_they_are_all_that_is_given(speech_records):
    clips = recordings.read(speech_records)
    assert clips["is_scored"].tolist() == [False] * 219 + [True] * 24
    assert recordings.read(speech_records / "train")["is_scored"].all()


def test_pseudo_labels_are_the_sure_transcripts_and_are_only_trained_on(tmp_path, clips):
    submission.write_pseudo_labels(clips, ["a", "b", ".", "d"], [0.91, 0.9, 1, 0.99], 0.9, tmp_path)
    pseudo = tmp_path / "pseudo_labels.csv"
    assert pd.read_csv(pseudo)[["sentence", "confidence"]].to_numpy().tolist() == [
        ["d", 0.99],
        ["a", 0.91],
    ]
    assert corpus.read(pseudo, valid_fraction=0.9)["split"].tolist() == ["train"] * 2

    (true := tmp_path / "true.csv").write_text("path,sentence\ntest/007.wav,e\ntest/one/x.wav,f\n")
    for seed in range(4):
        found = corpus.read([pseudo, true], valid_fraction=0.5, seed=seed)
        assert (
            found["split"].tolist()[:2] == ["train"] * 2 and (found["split"] == "valid").sum() == 1
        )
        assert found["reason"].tolist() == ["", "duplicate of a clip in train", "", ""]
    with pytest.raises(InputError, match=r"line 2, is a pseudo-label.*TRAIN_TABLE"):
        corpus.read(true, pseudo)

    moved = (tmp_path / "test").rename(tmp_path / "moved")
    assert corpus.read(pseudo, audio_dir=moved)["path"].tolist() == ["y.1", "007"]


def test_confidence_ranks_real_clips_by_their_error(real_data):
    clips = recordings.read([], real_data / "en_fsdd/validation.csv")
    checkpoint = pretrained.open_checkpoint("facebook/wav2vec2-base-960h")
    tokens, cutter = checkpoint.vocabulary, windows.Cutter.of(30, 6, checkpoint.config)
    model, files = pretrained.build_model(checkpoint, tokens), clips["file"].tolist()
    logits = inference.run(model, files, cutter, 8, num_buckets=2, normalise=True, workers=1).clips
    paths = list(map(decoding.greedy, logits))
    sure = [decoding.confidence(*pair, tokens) for pair in zip(logits, paths, strict=True)]
    said = [decoding.text(path, tokens).lower() for path in paths]
    assert scipy.stats.spearmanr(sure, list(map(jiwer.cer, clips["sentence"], said)))[0] < -0.4


def test_a_file_that_is_named_twice_keeps_its_first_name(tmp_path, clips):
    (tmp_path / "link.wav").symlink_to(clips["file"][0])
    assert recordings.read([clips["file"][0], tmp_path / "link.wav"])["id"].tolist() == ["007"]
