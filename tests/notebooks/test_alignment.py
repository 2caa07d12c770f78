"""Notebook 09 on real speech, with its default model."""

import shutil

import pandas as pd
import pysubs2
import pytest

from benchmarks import alignment as measured
from benchmarks import cells


def test_librispeech_with_flaws_the_sonnets_and_a_wrong_transcript(tmp_path, real_data, optimised):
    clips, others = (measured.clips_of("en_librispeech", s) for s in ("validation", "train"))
    written = measured.flawed(clips["sentence"].tolist(), 6, others["sentence"][1], 13)
    edges = measured.join(clips, tmp_path / "in/joined.flac", [text for _, text in written])
    measured.join(others[:1], tmp_path / "in/wrong.flac", others["sentence"][2:3])
    for name in ("sonnet1.mp3", "sonnet1.txt"):
        shutil.copy(real_data / "en_sonnets" / name, tmp_path / "in")
    (tmp_path / "in/broken.mp3").write_text("no audio")
    (tmp_path / "in/broken.txt").write_text("some words")
    values = {"AUDIO_DIR": [str(tmp_path / "in")]}
    cells.Run("09", tmp_path / "out", values).finish()

    segments = dict(list(pd.read_csv(tmp_path / "out/segments.csv").groupby("file_name")))
    assert list(segments) == ["joined.flac", "sonnet1.mp3"]
    scores = measured.score_cuts(segments["joined.flac"], written, edges)
    assert scores["kept"] >= 0.9 and scores["outside"] < 0.02
    assert scores["omitted_seconds_kept"] < 0.3
    cues = pysubs2.load(str(real_data / "en_sonnets/sonnet1.srt"))
    assert segments["sonnet1.mp3"]["sentence"].tolist() == [cue.text for cue in cues]
    stored = [cue.start / 1000 for cue in cues]
    assert segments["sonnet1.mp3"]["start"].tolist() == pytest.approx(stored, abs=0.5)
    reasons = pd.read_csv(tmp_path / "out/rejected.csv").set_index("sentence")["reason"]
    assert reasons[others["sentence"][1]] == "not heard in the recording"
    assert reasons[others["sentence"][2]] == "the transcript does not match the recording"
    assert reasons["some words"].startswith("undecodable")

    (tmp_path / "in/wrong.txt").write_text(others["sentence"][0])
    values |= {"RESUME_FROM": str(tmp_path / "out"), "MAX_SECONDS": 8}
    assert "3 of the 4 recordings were" in cells.Run("09", tmp_path / "again", values).finish()
    again = pd.read_csv(tmp_path / "again/segments.csv")
    assert "wrong.flac" in set(again["file_name"]) and (again["end"] - again["start"]).max() < 8.001
