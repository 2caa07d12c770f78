from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile

from common.errors import InputError
from common.speech import reader, whisper
from common.speech.whisper import transcription
from tests.speech import helpers as speech_helpers
from tests.speech.whisper import helpers


class Listener:
    """Stands in for the search. It names each beep by its pitch, and can be made to loop."""

    def __init__(self, tokenizer, loops_over=np.inf):
        self.tokenizer, self.loops_over, self.batches = tokenizer, loops_over, []

    def start(self, inputs):
        self.batches.append(np.count_nonzero(inputs["num_samples"]))
        self.log_probabilities = np.full(len(inputs["audio"]), np.log(0.95))
        return lambda: list(map(self.write, inputs["audio"], inputs["num_samples"]))

    def write(self, samples, length):
        loud = np.flatnonzero(np.abs(samples) > 0.1)
        runs = np.split(loud, np.flatnonzero(np.diff(loud) > 800) + 1) if len(loud) else []
        pitches = [np.abs(np.fft.rfft(samples[r[0] : r[-1]], 16_000)).argmax() for r in runs]
        text = " ".join(word(round((pitch - 300) / 10)) for pitch in pitches) or "Thank you."
        text += " and so" * 9 * int(length > self.loops_over)
        return [*self.tokenizer.encode([text])[0], self.tokenizer.end][: self.tokenizer.max_tokens]


def word(number):
    return "বাংলাদেশ" + "".join("০১২৩৪৫৬৭৮৯"[int(digit)] for digit in str(number))


def beeps(numbers, gap=0.2):
    tones = (speech_helpers.tone(seconds=0.3, pitch=300 + 10 * number) for number in numbers)
    return np.concatenate([np.pad(tone, (0, round(16_000 * gap))) for tone in tones])


@pytest.fixture(scope="module")
def built():
    return helpers.load("tiny", "bn")


def scripted(built, **options):
    transcriber = whisper.Transcriber(built[0], built[2], 4)
    transcriber.generate = Listener(built[2], **options)
    return transcriber


def test_dense_bengali_loses_no_ending(built):
    transcriber, said = scripted(built), " ".join(map(word, range(150)))
    assert len(built[2].encode([said])[0]) > 444 * 75 / 30
    long, short = transcriber.streams([[beeps(range(150))], [beeps(range(40))]])
    assert long.text == said and said.startswith(short.text) and len(short.words) == 40
    assert long.confidence == pytest.approx(0.95) and len(long) == 75 * 50


def test_a_loop_is_tried_again_in_halves_and_then_cut_out(built):
    (mended,) = scripted(built, loops_over=48_000).streams([[beeps(range(12))]])
    assert mended.text == " ".join(map(word, range(12))) and mended.confidence > 0
    (stuck,) = scripted(built, loops_over=0).streams([[beeps(range(2))]])
    assert stuck.text == f"{word(0)} {word(1)} and so" and stuck.confidence == 0


def test_real_repeats_and_the_bytes_of_bengali_are_no_loop(built, real_data):
    (repeated,) = scripted(built).streams([[beeps([7] * 10, gap=0.4)]])
    assert repeated.text.split() == [word(7)] * 10
    lines = (real_data / "bn_text/openslr53_sentences.txt").read_text().splitlines()[:1500]
    lines += pd.read_csv(real_data / "en_bn/ntrex.csv").astype(str).stack().tolist()[:1500]
    assert list(map(transcription.without_loops, lines)) == lines


def test_files_share_batches_and_silence_gives_no_text(built, tmp_path, capsys):
    hiss = np.random.default_rng(0).normal(0, 0.002, 1_500_000)
    gapped = np.concatenate([hiss, beeps([1, 2]), hiss, beeps([3]), hiss])
    sounds = [gapped, hiss, hiss[:50_000], *[np.zeros(800)] * 30, *(beeps([n]) for n in range(6))]
    files = [tmp_path / f"{number}.wav" for number in range(len(sounds))]
    for file, sound in zip(files, sounds, strict=True):
        soundfile.write(file, sound, 16_000)
    transcriber = scripted(built)
    heard = transcriber.files([*files, None], workers=1, max_rejected=0.1)
    texts = [" ".join(map(word, [1, 2, 3])), *[""] * 32, *map(word, range(6)), ""]
    assert [clip.text for clip in heard.clips] == texts
    assert transcriber.generate.batches == [4, 4] and heard.reasons[39] == "missing file"
    assert "Windows that are silent, and give no text" in capsys.readouterr().out
    with pytest.raises(InputError, match="missing file"):
        transcriber.files([None] * 30, workers=1, max_rejected=0.1)


def test_the_models_doubt_drops_only_a_long_faint_window(built):
    transcriber, written = scripted(built), [[*built[2].encode(["you"])[0], built[2].end]] * 4
    transcriber.generate = SimpleNamespace(
        start=lambda inputs: written.copy, log_probabilities=np.full(4, -2.0)
    )
    transcriber._after_start = lambda inputs: np.eye(1112)[[built[2].no_speech] * 4]
    sounds = beeps(range(6)) / 100, beeps(range(6)), beeps(range(3)) / 100
    assert [each.text for each in transcriber.streams([[s] for s in sounds])] == ["", "you", "you"]


def test_validation_scores_generated_text_with_its_vowel_signs(built, tmp_path):
    for name, sound in {"a": beeps([1]), "b": beeps(range(70)), "c": beeps(range(30))}.items():
        soundfile.write(tmp_path / f"{name}.wav", sound, 16_000)
    said = [word(1).replace("ে", "ি") + "।", " ".join(map(word, range(70))), "জল"]
    pd.DataFrame({"path": list("abc"), "sentence": said}).to_csv(tmp_path / "t.csv", index=False)
    speech_helpers.write_records(tmp_path / "records", tmp_path / "t.csv", language="bn")
    clips = reader.index(tmp_path / "records").sort_values("id", ignore_index=True)

    def scores(rows):
        evaluate = whisper.GenerationEvaluator(built[0], built[2], clips[:rows], 2)
        evaluate._transcriber.generate = Listener(built[2])
        return evaluate().scores

    assert scores(2)["wer"] == 1 / 71 and scores(3)["unfinished_share"] == 1 / 3


def test_the_window_has_its_limits(built):
    with pytest.raises(InputError, match="WINDOW_SECONDS=31 must be from 1 to 30"):
        whisper.Transcriber(built[0], built[2], 1, seconds=31)


def test_the_card_gives_shorter_chunks_for_dense_speech(built):
    clips = pd.DataFrame({"num_tokens": [10, 100], "num_samples": 80_000})
    assert "chunk_length_s=30" in whisper.long_audio_note(clips[:1], built[2])
    assert "chunk_length_s=22" in whisper.long_audio_note(clips[1:], built[2])
