"""Alignment of synthetic talks: each word is a tone, and the model hears every letter."""

import json
import string

import numpy as np
import pandas as pd
import pytest
import soundfile

from common.errors import InputError
from common.speech import alignment, corpus, vocabulary, whole_transcripts, windows
from common.speech.align import word_times
from tests.speech import helpers

TOKENS = vocabulary.build([string.ascii_lowercase], "en")
CUTTER = windows.Cutter(480_000, 48_000, 320)


def sentences(seed, count):
    generator = np.random.default_rng(seed)

    def word():
        return "".join(generator.choice(list(string.ascii_lowercase), generator.integers(2, 8)))

    return [" ".join(word() for _ in range(generator.integers(6, 12))) for _ in range(count)]


class Talk:
    """Stands in for the aligner. Sentences are 0.6 s apart, and a comma is a pause of 0.3 s."""

    def __init__(self, folder, said, name="talk"):
        path, self.spans, self.calls = [0] * 20, [], 0
        for sentence in said:
            start = len(path)
            for character in sentence:
                sounds = [-1, *TOKENS.encode(character), -1] if character != " " else [-1]
                path += [0] * 15 if character == "," else sounds
            self.spans.append((start * 0.02, len(path) * 0.02))
            path += [0] * 30
        self.logits = 15 * np.eye(len(TOKENS), dtype="float32")[np.maximum(path, 0)]
        self.is_sound = np.array(path) != 0
        samples = helpers.tone(seconds=len(path) / 50) * np.repeat(self.is_sound, 320)
        self.file, self.folder = folder / f"{name}.wav", folder
        soundfile.write(self.file, samples, 16_000)

    def __call__(self, file, transcript):
        self.calls += 1
        return alignment.align(self.logits, file, transcript, TOKENS, CUTTER)

    def key(self, file, transcript):
        return f"{file.stem}-{len(transcript)}"

    def cut(self, transcript, max_seconds=15, min_confidence=0.05):
        self.file.with_suffix(".txt").write_text(transcript)
        recordings = whole_transcripts.read([], self.folder)
        alignments = alignment.run(self, recordings, self.folder / "out")
        return alignment.write(
            recordings, alignments, self.folder / "out", max_seconds, min_confidence
        )


@pytest.mark.parametrize("seed", range(12))
def test_flaws_are_in_no_segment_and_every_word_is_accounted_for(tmp_path, seed):
    *said, added = sentences(seed, 13)
    omitted, place = np.random.default_rng(seed).integers(0, 12, 2)
    omitted, place = {0: (0, 0), 1: (11, 11), 2: (5, 5)}.get(seed, (omitted, place))
    written = [text for number, text in enumerate(said) if number != omitted]
    kept = list(written)
    written.insert(place, added)
    talk = Talk(tmp_path, said)
    segments, rejected, words = talk.cut(" ".join(written), max_seconds := 5 + seed)

    assert " ".join(segments["sentence"]) == " ".join(kept) == " ".join(words["word"])
    assert rejected[["sentence", "reason"]].to_numpy().tolist() == [
        [added, word_times.NOT_HEARD],
        ["", alignment.OMITTED],
    ]
    assert tuple(rejected.loc[1, ["start", "end"]]) == pytest.approx(talk.spans[omitted], abs=0.05)
    for row in segments.itertuples():
        spans = zip(said, talk.spans, strict=True)
        within = [text for text, (start, end) in spans if start < row.end and row.start < end]
        assert " ".join(within) == row.sentence and row.end - row.start <= max_seconds + 1e-9
        assert not talk.is_sound[[round(50 * row.start), round(50 * row.end)]].any()


def test_segments_keep_their_spelling_and_notebook_01_reads_them(tmp_path):
    said = ["it was in nineteen eighty four, i think", "he said its late, at the cafe", "yes sir"]
    written = ["— It was in 1984, I think. [door slams]", "He said: «It’s LATE, at the café!»"]
    segments, rejected, _ = Talk(tmp_path, said).cut("\r\n".join([*written, "=Yes,\tsir …"]))
    assert " ".join(segments["sentence"]) == " ".join([*written, "=Yes, sir …"]) and rejected.empty
    assert segments["sentence"][0] == written[0] and (segments["confidence"] > 0.99).all()
    clips = corpus.read(tmp_path / "out/segments.csv", valid_fraction=0)
    assert clips["span"].tolist() == list(zip(segments["start"], segments["end"], strict=True))
    assert clips["sentence"].tolist() == segments["sentence"].tolist() and not any(clips["reason"])


def test_a_segment_keeps_the_silence_after_it_but_no_other_sound(tmp_path):
    first, last = sentences(0, 2)
    talk = Talk(tmp_path, [first + "," * 12, last])  # A pause of 4.2 s.
    end = talk.spans[0][1] - 3.6
    assert 2.1 < talk.cut(f"{first}. {last}").segments["end"][0] - end < 2.5
    samples, _ = soundfile.read(talk.file)
    samples[round(16_000 * (end + 1.5)) :][:8000] = helpers.tone(seconds=0.5)
    soundfile.write(talk.file, samples, 16_000)
    assert 1.2 < talk.cut(f"{first}! {last}!").segments["end"][0] - end < 1.4


def test_a_number_does_not_hide_an_omitted_sentence(tmp_path):
    first, omitted, last = sentences(0, 3)
    talk = Talk(tmp_path, [f"{first}, six", omitted, last])
    segments, rejected, _ = talk.cut(f"{first}, 6. {last}")
    assert segments["sentence"].tolist() == [f"{first},", last]
    assert rejected["sentence"].tolist() == ["6.", ""]


def test_nothing_is_cut_inside_speech_or_kept_when_unsure(tmp_path):
    talk = Talk(tmp_path, [" ".join(sentences(0, 3)), "a short one, with a pause in it"])
    text = " ".join(sentences(0, 3)) + ". A short one, with a pause in it."
    segments, rejected, _ = talk.cut(text, max_seconds=1.8)
    assert segments["sentence"].tolist() == ["A short one,", "with a pause in it."]
    assert rejected["reason"].tolist() == [alignment.NO_PAUSE]
    talk.logits[-70:] /= 4
    segments, rejected, _ = talk.cut(text + "!", max_seconds=1.8, min_confidence=0.9)
    assert rejected["reason"].tolist() == [alignment.NO_PAUSE, alignment.UNSURE]


def test_a_transcript_of_another_recording_is_rejected_whole(tmp_path):
    said, other = sentences(0, 12), sentences(1, 12)
    with pytest.raises(InputError, match=r"does not match the recording.*rejected.csv"):
        Talk(tmp_path, said).cut(text := " ".join([said[0], *other]))  # They share a greeting.
    assert pd.read_csv(tmp_path / "out/rejected.csv")["sentence"].tolist() == [text]


def test_a_transcript_may_be_of_a_part_or_of_a_whole_book(tmp_path):
    talk = Talk(tmp_path, said := sentences(0, 30))
    assert (
        talk.cut(". ".join(said[10:13])).segments["sentence"].str.strip(".").tolist() == said[10:13]
    )
    book = "\n".join([*sentences(1, 300), *said, *sentences(2, 300)])
    assert talk.cut(book).segments["sentence"].tolist() == said


def test_a_stopped_run_goes_on_from_its_last_whole_recording(tmp_path):
    said = sentences(0, 4)
    for name in "abc":
        talk = Talk(tmp_path, said, name)
        (tmp_path / f"{name}.txt").write_text("\n".join([*said[1:], "and nothing more is said"]))
    recordings = whole_transcripts.read([], tmp_path)

    def results(name, resume_from=""):
        alignments = alignment.run(talk, recordings, tmp_path / name, resume_from)
        alignment.write(recordings, alignments, tmp_path / name, 15, 0)
        return [(tmp_path / name / file).read_text() for file in alignment.OUTPUTS[:3]]

    whole, talk.calls = results("whole"), 0
    alignment.run(talk, recordings[:2], tmp_path / "stopped")
    assert results("stopped") == whole and talk.calls == 3
    assert results("elsewhere", str(tmp_path / "stopped")) == whole and talk.calls == 3
    saved = next(tmp_path.glob("stopped/alignments/*"))
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        results("stopped")


def test_each_row_of_a_table_has_its_file_or_a_reason(tmp_path):
    helpers.write_clips(tmp_path, ["a.wav", "b.wav"])
    long = "a line of verse;\n" * 20_000 + "end"
    rows = [("a.wav", long, "x"), ("b.wav", "", "y"), ("c.wav", "lost", "z"), ("a.wav", long, "x")]
    table = pd.DataFrame(rows, columns=["File", "Transcript", "client_id"])
    table.to_csv(tmp_path / "t.csv", sep=";", index=False)
    recordings = whole_transcripts.read(tmp_path / "t.csv")
    reasons = ["", "empty transcript", "missing file", "duplicate of a clip in TABLE"]
    assert recordings["reason"].tolist() == reasons
    assert (recordings["sentence"][0], recordings["speaker"][0]) == (long, "x")
    (tmp_path / "t.csv").write_text("path,start,end,text\na.wav,0,1,x\na.wav,1,2,y\n")
    with pytest.raises(InputError, match=r"has times already.*01_speech_records"):
        whole_transcripts.read(tmp_path / "t.csv")


def test_a_text_file_is_paired_by_its_name_and_never_by_a_guess(tmp_path):
    for name in ("audio", "text", "more"):
        (tmp_path / name).mkdir()
    helpers.write_clips(tmp_path / "audio", ["a.wav", "b.wav"])
    with pytest.raises(InputError, match=r"no recording with a .txt file"):
        whole_transcripts.read([], tmp_path)
    (tmp_path / "text/a.TXT").write_text("ভালো\r\nআছি", "utf-16")
    assert whole_transcripts.read([], tmp_path)["sentence"].tolist() == ["ভালো\nআছি", ""]
    with pytest.raises(InputError, match=r"Clear TABLE, and set AUDIO_DIR = .*text.*audio"):
        whole_transcripts.read(tmp_path / "text/a.TXT", tmp_path / "audio")
    (tmp_path / "more/a.txt").write_text("another")
    with pytest.raises(InputError, match=r"Both .*a.txt and .*a.TXT could be"):
        whole_transcripts.read([], tmp_path)


def test_an_omitted_sentence_that_is_faintly_heard_is_still_left_out(tmp_path):
    talk = Talk(tmp_path, said := sentences(0, 3))
    omitted = slice(*(round(50 * seconds) for seconds in talk.spans[1]))
    talk.logits[omitted, 0] = np.maximum(talk.logits[omitted, 0], 14.9)
    segments, rejected, _ = talk.cut(f"{said[0]} {said[2]}")
    assert segments["sentence"].tolist() == said[::2]
    assert rejected["reason"].tolist() == [alignment.OMITTED]


def test_a_stray_letter_before_the_first_word_loses_nothing(tmp_path):
    (said,) = sentences(0, 1)
    segments, rejected, _ = Talk(tmp_path, [f"a {said}"]).cut(said)
    assert segments["sentence"].tolist() == [said] and rejected.empty
