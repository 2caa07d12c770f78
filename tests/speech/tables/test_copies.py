import hashlib
import json

import numpy as np
import pandas as pd
import pytest
import soundfile
import tensorflow as tf

from common.data import records
from common.errors import InputError
from common.speech import audio, corpus, reader
from common.speech.tables import copies
from tests.speech.helpers import write_records


def sound(number):
    """All have one length, and differ in a single sample."""
    pcm = np.random.default_rng(0).integers(1, 9999, 8000).astype(np.int16)
    pcm[-9] = number
    return pcm


def table(folder, name, sounds, suffix="wav", **columns):
    """Write a table whose clips all say one sentence, under names of their own."""
    names = [f"{name}{place}.{suffix}" for place in range(len(sounds))]
    for file, number in zip(names, sounds, strict=True):
        soundfile.write(folder / file, sound(number), 16_000)
    rows = pd.DataFrame({"path": names, "sentence": "yes", **columns})
    rows.to_csv(folder / f"{name}.csv", index=False)
    return folder / f"{name}.csv"


def record_set(folder, name, sounds, kind):
    """Write records as today, as the earlier releases did, or as public datasets have them."""
    if kind == "public":
        (folder / name).mkdir()
        with tf.io.TFRecordWriter(str(folder / name / "0.tfrecord")) as file:
            for number in sounds:
                wav = audio.encode(np.pad(sound(number), 7), "wav")
                file.write(records.serialise({"audio": wav, "label": "0"}))
        return folder / name
    write_records(folder / name, table(folder, name, sounds), audio_format=kind.split()[-1])
    if kind.startswith("earlier"):
        index = json.loads((path := folder / name / "train/shard-00000.index.json").read_text())
        del index["records"]["audio_checksum"]
        path.write_text(json.dumps(index))
    return folder / name / "train"


def test_the_checksum_is_that_of_the_samples_in_either_format():
    expected = int(hashlib.md5(sound(1).tobytes()).hexdigest()[:16], 16) // 2
    assert {copies.checksum(audio.encode(sound(1), form)) for form in ("flac", "wav")} == {expected}


@pytest.mark.parametrize(
    ("training", "validation"),
    [("flac", "wav"), ("earlier flac", "earlier wav"), ("public", "flac")],
)
def test_training_loses_the_same_audio_and_keeps_the_same_sentence(
    tmp_path, capsys, training, validation
):
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    sets = (
        record_set(tmp_path, "t", [1, 2, 3, 2], training),
        record_set(tmp_path, "v", [2, 4], validation),
    )
    train, valid = reader.index_splits(*sets, [str(tmp_path / "vocab.json")])
    kept = [audio.trim(reader.waveform(clip))[-9] * 32768 for clip in train.to_dict("records")]
    assert kept == [1, 3] and len(valid) == 2 and not reader.notes(train, valid)
    assert "copies of validation clips: 2 clips, 0.00028 hours" in capsys.readouterr().out
    assert reader.fingerprint(train).origin[1:] == (4, 2)


@pytest.mark.parametrize("kind", ["wav", "earlier flac"])
def test_clips_of_one_length_are_compared_without_fetching_them(tmp_path, monkeypatch, kind):
    sets = record_set(tmp_path, "t", [1, 2], kind), record_set(tmp_path, "v", [2], kind)
    monkeypatch.delattr(records, "fetch")
    assert reader.index_splits(*sets)[0]["id"].tolist() == ["t0"]


def test_a_validation_table_takes_its_copies_out_of_training(tmp_path):
    tables = table(tmp_path, "t", [1, 2, 3]), table(tmp_path, "v", [2, 4, 5], "flac")
    write_records(tmp_path / "out", *tables)
    rejected = pd.read_csv(tmp_path / "out/rejected.csv").to_numpy().tolist()
    assert rejected == [["t1.wav", "duplicate of a clip in valid", 3, str(tables[0])]]


def test_copies_that_would_empty_training_stop_the_run(tmp_path):
    train = table(tmp_path, "t", [1, 2, 2, 1])
    with pytest.raises(InputError, match=r"No clip is left to train on: 4 of the 4 .*VALID_TABLE"):
        write_records(tmp_path / "out", train, table(tmp_path, "v", [1, 2]))
    pd.read_csv(train)[:3].to_csv(tmp_path / "v.csv")
    with pytest.raises(InputError, match="No clip is left to train on: 3 of the 3"):
        corpus.read(table(tmp_path, "t", [1, 2, 3, 4], up_votes=[1, 1, 1, 0]), tmp_path / "v.csv")


def test_so_do_copies_that_would_empty_a_weighted_set_or_what_is_not_excluded(tmp_path):
    sets = [record_set(tmp_path, *each, "wav") for each in [("a", [1, 2]), ("b", [1]), ("v", [1])]]
    with pytest.raises(InputError, match=r"Every clip of \S+b/train is a copy of a validation"):
        reader.index_splits(sets[:2], sets[2], weights=[1, 1])
    with pytest.raises(InputError, match="the other 1 are copies of validation clips"):
        reader.without(*reader.index_splits(sets[0], sets[2]), ["a1"])


@pytest.mark.parametrize("is_renamed", [False, True])
def test_validating_on_the_training_data_trains_and_says_so(tmp_path, is_renamed):
    given = table(tmp_path, "t", [1, 2])
    write_records(tmp_path / "out", given, table(tmp_path, "v", [2, 1]) if is_renamed else given)
    train, valid = reader.index_splits(tmp_path / "out", [])
    assert len(train) == len(valid) == 2
    assert "of the training data itself: 2 of the 2" in reader.notes(train, valid)[0]


@pytest.mark.parametrize("column", ["speaker", "sentence"])
def test_a_hold_out_keeps_copies_together_with_their_groups(tmp_path, column):
    # Of twelve groups, 0 and 1 share a clip, as do 1 and 2, and 4 and 5.
    sounds = [*range(1, 13), 2, 3, 33, 34, 6, *range(36, 43)]
    path = table(tmp_path, "t", sounds, **{column: [f"g{n % 12}" for n in range(24)]})
    held_out = set()
    for seed in range(6):
        clips = corpus.read(path, valid_fraction=0.4, seed=seed).assign(sound=sounds)
        assert (clips["reason"] == "").all() and 6 <= (clips["split"] == "valid").sum() <= 9
        for key in (column, "sound"):
            assert (clips.groupby(key)["split"].nunique() == 1).all()
        held_out |= set(clips.loc[clips["split"] == "valid", column])
    assert {"g0", "g4"} <= held_out


def test_two_speakers_who_share_a_clip_still_give_a_hold_out(tmp_path):
    path = table(tmp_path, "t", [1, 2, 3, 3, 4, 5], speaker=[*"pppqqq"], up_votes=[1] * 5 + [0])
    clips = corpus.read(path)
    assert clips["split"].tolist()[:5] == ["train"] * 3 + ["valid"] * 2
    assert clips["reason"].tolist() == [""] * 5 + ["unverified, and its speaker is held out"]
