"""Rows with times are cut from their recordings, in notebooks 01 and 03 alike."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import soundfile

from common import submissions
from common.errors import InputError
from common.files import audio_files
from common.speech import (
    audio,
    corpus,
    input_files,
    reader,
    recordings,
    submission,
    vocabulary,
    writer,
)
from tests.speech import helpers

SOUNDS = {
    name: np.random.default_rng(seed).integers(-9999, 9999, 8 * 16_000).astype(np.int16)
    for seed, name in enumerate("abc")
}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_files, "_BLOCK_VALUES", 10_000)
    for name, sound in SOUNDS.items():
        soundfile.write(tmp_path / f"{name}.wav", sound, 16_000)

    def write(text, name="t.csv"):
        (tmp_path / name).write_text(text.replace(" / ", "\n"))
        return tmp_path / name

    return write


@pytest.fixture
def decoded(monkeypatch):
    names, blocks = [], audio_files.blocks
    monkeypatch.setattr(audio_files, "blocks", lambda path: names.append(path.name) or blocks(path))
    return names


def stored(folder):
    """Return each record's samples by its text."""
    clips = pd.concat([reader.index(folder, split) for split in corpus.SPLITS]).to_dict("records")
    return {clip["text"]: (reader.waveform(clip) * 32768).tolist() for clip in clips}


def part(name, start, end):
    return SOUNDS[name][round(start * 16_000) : round(end * 16_000)].tolist()


def test_the_reported_segments(tmp_path, real_data):
    helpers.write_records(tmp_path / "out", real_data / "reported/segment_times/manifest.json")
    clips = reader.index(tmp_path / "out")
    assert (clips["num_samples"] / 16_000).tolist() == [1.0, 2.0, 1.5]
    assert clips["text"].tolist() == ["good morning", "i would like a ticket", "thank you"]
    assert clips["id"][0] == "call_0000500_0001500"


def test_segments_in_any_order_and_split_take_one_decoding(tmp_path, table, decoded):
    rows = [("a", 5, 7.5), ("b", 0, 0.25), ("a", 0.5, 6), ("a", 0.5, 1), ("b", 7, 8.2), ("a", 7, 8)]
    lines = [f"{n},{a},{b},s{at},{'valid' * (at % 2)}" for at, (n, a, b) in enumerate(rows)]
    clips = corpus.read(table(" / ".join(["path,start,end,text,split", *lines, "c,,,whole,"])))
    estimate = writer.check_room(clips[:-1], tmp_path, audio_format="wav", workers=1)
    writer.write(clips.assign(text=clips["sentence"]), tmp_path, language="en", workers=1)
    expected = {f"s{at}": part(*row) for at, row in enumerate(rows)}
    assert stored(tmp_path) == expected | {"whole": part("c", 0, 8)}
    assert reader.index(tmp_path)["text"].tolist() == ["s0", "s2", "s4", "whole"]
    assert sorted(decoded) == ["a.wav", "b.wav", "c.wav"]
    assert estimate == pytest.approx(2 * sum(map(len, expected.values())), rel=0.02)


@pytest.mark.parametrize(
    "text",
    [
        "path,offset,duration,text / a,1.5,1,x / a,3,2.25,y",
        "path,Begin Time,End Time (s),duration,text / a,1.5,2.5s,9,x / a,3,5.25,9,y",
        "path;start;stop;text / a;1,5;2,5;x / a;3;5,25;y",
        'path,start,end,text / a,"00:00:01,500",0:02.5,x / a,00:03,0:00:05.250000,y',
        "path,start_ms,end_ms,text / a,1500,2500,x / a,3000,5250,y",
        "path,onset,offset,duration,text / a,1.5,2.5,1,x / a,3,5.25,2.25,y",
    ],
)
def test_times_as_people_write_them(table, text):
    for clips in (corpus.read(table(text)), recordings.read([], table(text))):
        assert clips["span"].tolist() == [(1.5, 2.5), (3, 5.25)]
        assert clips["id"].tolist() == ["a_0001500_0002500", "a_0003000_0005250"]


def test_kaldis_segments_and_offsets_that_come_late_in_a_manifest(table):
    table("r a.wav", "wav.scp"), table("u r 1 2 / v r 3 4.5", "segments")
    clips = recordings.read([], table("v y / u x", "text"))
    assert clips[["id", "span"]].to_numpy().tolist() == [["v", (3, 4.5)], ["u", (1, 2)]]
    rows = [{"path": "b", "text": "x"}] * 100 + [{"path": "a", "offset": 1, "duration": 2}]
    clips = recordings.read([], table("\n".join(map(json.dumps, rows)), "t.jsonl"))
    assert clips["span"].tolist() == [None] * 100 + [(1, 3)]


@pytest.mark.parametrize(
    "text",
    [
        "path,duration,text / a,3,x / b,8000,y",
        "path,offset,duration,text / a,0,8.04,x / b,0,7.96,y",
        "path,begin_time,end_time,text / a,100,108,x / b,512.5,520.5,y",
        "path,start,end,text / a,2021-03-04 10:00,2021-03-04 10:01,x / b,,,y",
    ],
)
def test_what_marks_no_segment(table, text):
    assert corpus.read(table(text))[["id", "span"]].to_numpy().tolist() == [
        ["a", None],
        ["b", None],
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            "a,0,1500,x / a,2000,4000,y",
            "not seconds: line 2 runs from 0 to 1500 .* 8.0 s.*start_ms",
        ),
        ("a,8000,24000,x", "not seconds"),
        ("a,0.01,0.03,x / a,0.05,0.1,y", "not seconds"),
        ("a,1m2s,1m3s,x", "No row of .* has times to cut by"),
    ],
)
def test_other_units_are_never_taken_for_seconds(table, rows, message):
    with pytest.raises(InputError, match=message):
        corpus.read(table(f"path,start,end,text / {rows}"))


def test_bad_times_are_counted_with_their_lines_and_can_be_excluded(tmp_path, table):
    reasons = {
        "2,1": "the end is not after the start",
        "-1,1": "the start is negative",
        "soon,3": "missing, or not a number",
        "3,": "missing, or not a number",
        ",": "missing, or not a number",
        "7,9": "past the end of the recording",
        "50,51": "past the end of the recording",
        '"1,200","1,204"': "under 0.05 s long",
    }
    path = table(" / ".join(["path,start,end,text", *(f"a,{t},x" for t in ["1,2", *reasons])]))
    helpers.write_records(tmp_path / "out", path)
    rejected = pd.read_csv(listed := tmp_path / "out/rejected.csv")
    assert rejected["reason"].tolist() == [f"bad times: {each}" for each in reasons.values()]
    assert rejected["line"].tolist() == list(range(3, 11))
    for each in (listed, listed.with_suffix(".xlsx")):
        assert corpus.read(path, exclude=[str(each)])["reason"].tolist() == ["", *["excluded"] * 8]


def test_a_long_recording_takes_little_memory_and_is_not_too_long(tmp_path, table, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 60)
    soundfile.write(tmp_path / "long.wav", np.tile(SOUNDS["a"], 50), 16_000)
    helpers.write_records(tmp_path / "imports", table("path,start,end,text / a,1,2,x"))
    path = table("path,start,end,text / long,1,3,x / long,393,396,y / long,0,61,z")
    tracemalloc.start()
    helpers.write_records(tmp_path / "out", path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6  # All of it takes 26 MB.
    assert stored(tmp_path / "out") == {"x": part("a", 1, 3), "y": part("a", 1, 4)}
    assert pd.read_csv(tmp_path / "out/rejected.csv")["reason"].tolist() == ["too long: over 60 s"]


def test_milliseconds_are_refused_even_if_they_lie_within_the_recording(tmp_path, table):
    soundfile.write(tmp_path / "hours.wav", np.zeros(7200), 1)
    with pytest.raises(InputError, match="not seconds"):
        corpus.read(table("path,start,end,text / hours,500,1500,yes / hours,2000,4000,thank you"))
    chapters = recordings.read([], table("path,start,end / hours,500,1500 / hours,2000,4000"))
    assert chapters["span"].tolist() == [(500, 1500), (2000, 4000)]


@pytest.mark.parametrize("speakers", [" " * 12, "pq" * 6, "pqpqrsrstutu"])
def test_a_hold_out_takes_whole_recordings(table, speakers):
    rows = [
        f"{'abc'[n // 4]},{n % 4},{n % 4 + 1},s{n % 5},{speakers[n]},{n % 4}" for n in range(12)
    ]
    path = table(" / ".join(["path,start,end,text,speaker,up_votes", *rows]))
    for seed in range(3):
        clips = corpus.read(path, seed=seed)
        (held_out,) = set(clips.loc[clips["split"] == "valid", "path"])
        others = clips[(clips["path"] == held_out) & (clips["split"] != "valid")]
        assert len(others) == 1 and others["reason"].str.contains("held out").all()


def test_inference_cuts_each_recording_once(table, decoded):
    path = table("id,path,start,end / u,a,5,5.5 / v,b,, / w,a,2,1 / x,a,9,10 / y,a,0,0.25")
    clips = recordings.read([], path)
    with input_files.measured(clips["file"].tolist(), workers=1) as measured:
        files, stated = measured._files, measured.lengths | measured.reasons
        lengths = [stated[row] for row in range(len(files))]
        assert clips["id"].tolist() == [*"uvwxy"] and decoded == ["a.wav"]
        assert [str(each)[:9] for each in lengths] == ["8000", "128000", *["bad times"] * 2, "4000"]
        for file in (files[0], clips["file"][0]):
            assert (audio.opening(file, 8) * 32768).tolist() == part("a", 5, 5.5)
    assert not files[0].exists()


def test_errors_and_pseudo_labels_name_segments_and_not_their_recordings(tmp_path, table):
    path = table("id,path,start,end,text,split / 1,a,1,2,x, / 2,a,3,4,y, / 3,b,1,2,z,valid")
    clips, tokens = recordings.read([], path), vocabulary.build(["xyz"])
    (out := tmp_path / "out").mkdir()
    submission.write_errors(clips, clips["sentence"], [*"xxz"], tokens, out, [1] * 3)
    submission.write_pseudo_labels(clips, [*"xyz"], [0, 1, 1], 0.9, out)
    planned = submission.plan(submissions.read_sample(""), clips)
    submission.write(clips, [*"xyz"], {1: "silent clip"}, ["id", "text"], out, planned)
    helpers.write_records(tmp_path / "records", path)
    splits = reader.index_splits(tmp_path / "records", [])

    lists = [str(out / name) for name in ("clip_errors.csv", "clip_errors.xlsx", "rejected.csv")]
    for entry in (*lists, "a_0003000_0004000", "2"):
        assert corpus.read(path, exclude=[entry])["reason"].tolist() == ["", "excluded", ""]
        assert entry == "2" or reader.without(*splits, [entry])[0]["text"].tolist() == ["x"]
    assert corpus.read(path, exclude=["a.wav"])["reason"].tolist() == ["excluded"] * 2 + [""]
    assert reader.without(*splits, ["a"])[0].empty

    for name in "ab":
        (tmp_path / f"{name}.wav").rename(out / f"{name}.wav")
    helpers.write_records(tmp_path / "again", out / "pseudo_labels.csv")
    assert stored(tmp_path / "again") == {"y": part("a", 3, 4), "z": part("b", 1, 2)}


def test_ids_that_are_the_recordings_get_the_times(table):
    clips = recordings.read([], table("id,start,end / a,1,2 / a,2,3 / b,1,2"))
    assert clips["id"].tolist() == ["a_0001000_0002000", "a_0002000_0003000", "b_0001000_0002000"]
