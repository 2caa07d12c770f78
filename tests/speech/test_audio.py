import numpy as np
import pytest
import soundfile

from common.speech import audio
from tests.speech.helpers import tone


@pytest.mark.parametrize("rate", [8000, 16_000, 32_000, 44_100, 48_000])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_a_second_of_tone_keeps_its_length_and_pitch(tmp_path, rate, channels):
    padded = np.pad(tone(rate), (500, 900))
    soundfile.write(tmp_path / "a.wav", np.tile(padded[:, None], channels), rate)
    pcm = audio.load(tmp_path / "a.wav")
    assert pcm.shape == (16_000,)
    assert np.abs(np.fft.rfft(pcm)).argmax() == 440


@pytest.mark.parametrize("suffix", [".mp3", ".flac", ".ogg"])
def test_compressed_formats(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a{suffix}", tone(44_100), 44_100)
    pcm = audio.load(path)
    assert len(pcm) == pytest.approx(16_000, abs=200)
    assert np.abs(np.fft.rfft(pcm, 16_000)).argmax() == 440


@pytest.mark.parametrize("audio_format", ["flac", "wav"])
def test_16_bit_audio_reaches_the_model_unchanged(tmp_path, audio_format):
    pcm = np.array([-32768, 32767, 0, 0, 1, -1], np.int16)
    soundfile.write(tmp_path / "a.wav", pcm, 16_000)
    stored = audio.encode(audio.load(tmp_path / "a.wav"), audio_format)
    assert (audio.decode(stored) * 32768).tolist() == pcm.tolist()


def test_a_loud_float_clip_is_scaled_and_not_clipped(tmp_path):
    soundfile.write(tmp_path / "a.wav", 2000 * tone(), 16_000, subtype="FLOAT")
    np.testing.assert_allclose(audio.load(tmp_path / "a.wav") / 32768, 2 * tone(), atol=1e-4)


def test_finding_prefers_the_exact_name_then_any_format(tmp_path):
    for name in ("a.mp3", "a.wav", "b.wav", "c.1.FLAC"):
        (tmp_path / name).touch()
    found = [
        audio.find(name, [tmp_path]) for name in ("a.wav", "b.mp3", "b", "c.1", "d", "x" * 999)
    ]
    assert [path and path.name for path in found] == [
        *("a.wav", "b.wav", "b.wav", "c.1.FLAC"),
        *(None, None),
    ]
