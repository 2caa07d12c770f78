import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import tensorflow as tf

from common.errors import InputError
from common.files import kaggle_mounts
from common.speech import audio, corpus, reader, samples, writer
from tests.speech.helpers import tone, write_clips, write_records


def test_every_row_becomes_a_record_or_a_rejection(tmp_path):
    write_clips(tmp_path, ["good.wav", "wordless.wav"])
    (tmp_path / "empty.wav").touch()
    (tmp_path / "broken.mp3").write_text("<html>Not found</html>")
    for name, values in {"silent": [0.0] * 99, "nan": [0.1, np.nan], "no_frames": []}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.array(values), 16_000, subtype="FLOAT")
    expected = {
        "missing.wav": "missing file",
        "empty.wav": "empty file",
        "no_frames.wav": "empty audio",
        "broken.mp3": "undecodable audio",
        "silent.wav": "silent clip",
        "nan.wav": "non-finite samples",
    }
    rows = [f"{name},hello" for name in ["good.mp3", *expected]]
    (tmp_path / "t.csv").write_text("\n".join(["path,sentence", *rows, "wordless.wav,..."]))

    manifest = write_records(tmp_path / "out", tmp_path / "t.csv")
    rejected = pd.read_csv(tmp_path / "out/rejected.csv").set_index("path")["reason"].to_dict()
    assert rejected == expected | {"wordless.wav": "empty transcript"}
    assert (manifest["rows"], manifest["splits"]["train"]["examples"]) == (8, 1)
    (clip,) = reader.index(tmp_path / "out").to_dict("records")
    assert (clip["id"], clip["text"], clip["num_samples"]) == ("good", "hello", 1600)
    np.testing.assert_allclose(reader.waveform(clip), tone(seconds=0.1), atol=1e-4)


def test_any_number_of_workers_writes_the_same_bytes(tmp_path):
    def files(workers):
        folder = tmp_path / str(workers)
        write_records(folder, samples.TRAIN_TABLE, workers=workers, shard_megabytes=1)
        return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    assert files(1) == files(3)
    assert len(list(tmp_path.glob("1/train/*.tfrecord"))) > 2


def test_wav_and_flac_hold_the_same_samples(tmp_path):
    clips = {}
    for name in ("wav", "flac"):
        write_records(tmp_path / name, samples.VALID_TABLE, audio_format=name)
        clips[name] = reader.index(tmp_path / name).iloc[0]
    assert clips["flac"]["size"] < clips["wav"]["size"]
    assert np.array_equal(reader.waveform(clips["wav"]), reader.waveform(clips["flac"]))


def test_a_shard_copied_without_its_index_reads_the_same(speech_records, tmp_path):
    shutil.copy(speech_records / "valid/shard-00000.tfrecord", tmp_path)
    alone, indexed = reader.index(tmp_path), reader.index(speech_records, "valid")
    pd.testing.assert_frame_equal(alone.drop(columns="shard"), indexed.drop(columns="shard"))


def test_splits_join_and_validation_is_found_beside_them(speech_records):
    train, valid = reader.index_splits([speech_records / "train/*", speech_records / "unv*"], [])
    splits = json.loads((speech_records / "manifest.json").read_text())["splits"]
    assert len(train) == splits["train"]["examples"] + splits["unverified"]["examples"]
    assert len(valid) == splits["valid"]["examples"]
    assert not set(train["text"]) & set(valid["text"])


def test_a_table_given_as_records_points_to_notebook_01():
    with pytest.raises(InputError, match="Run 01_speech_records"):
        reader.index(samples.TRAIN_TABLE)


def old_records(folder, tokens, labels):
    """Write the public layout with TensorFlow alone, and return its vocabulary's path."""
    (folder / "part").mkdir(parents=True)
    wav = tf.audio.encode_wav(tone()[:, None].astype("float32"), 16_000).numpy()
    with tf.io.TFRecordWriter(str(folder / "part/0.tfrecord")) as file:
        for label in labels:
            example = tf.train.Example()
            example.features.feature["audio"].bytes_list.value.append(wav)
            example.features.feature["label"].bytes_list.value.append(label.encode())
            file.write(example.SerializeToString())
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    return str(folder / "vocab.json")


def test_older_records_are_read_through_their_own_vocabularies(tmp_path):
    first = old_records(tmp_path / "a", ["|", "ক", "খ", "[PAD]"], ["1 1 0 2", "4 2 1 5"])
    second = old_records(tmp_path / "b", ["<s>", "œ", "</s>", "[UNK]"], ["0 1 3 2"])
    named = [first, f"{tmp_path / 'b'}={second}"]
    clips = reader.index([tmp_path / "a", tmp_path / "b"], vocabularies=named)
    assert clips["text"].tolist() == ["কক খ", "খক", "œ\ufffd"]
    assert clips["num_samples"].tolist() == [audio.SAMPLE_RATE] * 3
    np.testing.assert_allclose(reader.waveform(clips.iloc[1]), tone(), atol=1e-4)


def test_older_records_need_the_right_vocabulary(tmp_path):
    small = old_records(tmp_path, ["|", "a"], ["1 29"])
    with pytest.raises(InputError, match=r"0\.tfrecord holds label ids.*RECORD_VOCABULARY"):
        reader.index(tmp_path)
    with pytest.raises(InputError, match="record 1, holds id 29, but its vocabulary has 2"):
        reader.index(tmp_path, vocabularies=[small])


def test_records_keep_their_language_and_the_text_as_given(tmp_path):
    write_clips(tmp_path, ["a.wav"])
    (tmp_path / "t.csv").write_text("path,sentence\na.wav,Işık  [noise] var.")
    write_records(tmp_path / "out", tmp_path / "t.csv", language="Turkish")
    clip = reader.index(tmp_path / "out").iloc[0]
    assert clip[["text", "raw_text", "language"]].tolist() == [
        "Işık var.",
        "Işık  [noise] var.",
        "tr",
    ]


def test_a_clip_that_is_too_long_is_counted_in_hours(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(audio, "MAX_SECONDS", 1)
    write_clips(tmp_path, ["a.wav"])
    soundfile.write(tmp_path / "b.wav", tone(1000, 90, 100), 1000)
    (tmp_path / "t.csv").write_text("path,sentence\na.wav,x\nb.wav,x\n")
    write_records(tmp_path / "out", tmp_path / "t.csv")
    assert "too long: 1 clips, 0.025 hours" in capsys.readouterr().out


def test_the_size_is_estimated_before_anything_is_written(speech_records, tmp_path, monkeypatch):
    clips = corpus.read(samples.TRAIN_TABLE, samples.VALID_TABLE)
    written = sum(path.stat().st_size for path in speech_records.rglob("*.tfrecord"))
    assert writer.check_room(clips, tmp_path, workers=1) == pytest.approx(written, rel=0.1)
    monkeypatch.setattr(kaggle_mounts, "OUTPUT_BYTES", int(written / 1.5))
    monkeypatch.setattr(kaggle_mounts, "WORKING", tmp_path)
    writer.check_room(clips[:200], tmp_path, workers=1)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    with pytest.raises(InputError, match="Multiply NUM_PARTS by 2"):
        writer.check_room(clips, tmp_path, workers=1)
    usage = shutil.disk_usage(tmp_path)._replace(free=int(written / 2.5))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match="Multiply NUM_PARTS by 3"):
        writer.check_room(clips, tmp_path, workers=1)


def test_a_recording_too_long_to_train_on_is_kept_for_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 1)
    monkeypatch.setattr(audio, "MAX_LONG_SECONDS", 100)
    for name, seconds in {"a": 0.5, "b": 90, "c": 101}.items():
        soundfile.write(tmp_path / f"{name}.wav", tone(1000, seconds, 100), 1000)
    (tmp_path / "t.csv").write_text("path,sentence,split\na,x,train\nb,x,valid\nc,x,valid\n")
    manifest = write_records(tmp_path / "out", tmp_path / "t.csv")
    assert manifest["splits"]["valid"]["seconds"] == pytest.approx(90, abs=0.01)
    assert "c,too long: over 100 s" in (tmp_path / "out/rejected.csv").read_text()
