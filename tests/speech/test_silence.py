import hypothesis
import numpy as np
import pytest
import scipy.signal
from hypothesis import strategies

from common.speech import silence
from tests.speech.whisper import helpers

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("level", [0, 1e-5, 1e-3, 0.02])
def test_steady_noise_of_any_colour_is_silence_even_beside_zeros(level):
    hiss = RANDOM.normal(0, level, 160_000)
    rumble = scipy.signal.lfilter([0.1], [1, -0.99], hiss)
    hum = level * np.sin(np.arange(160_000) * 2 * np.pi * 50 / 16_000) + hiss / 10
    for sound in (hiss, rumble, hum, hiss + 0.3, np.pad(hiss, 32_000)):
        assert silence.is_silent(sound)


@pytest.mark.parametrize("corpus", ["en_fsdd", "bn_openslr53", "en_librispeech"])
def test_no_real_clip_is_silence_when_it_is_faint_or_in_noise(real_data, corpus):
    for sound in helpers.sounds(real_data / corpus / "validation.csv", 120):
        noisy = np.pad(sound, 16_000) + RANDOM.normal(0, sound.std() / 2, len(sound) + 32_000)
        assert not any(map(silence.is_silent, (sound, sound / 30, noisy)))


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    strategies.lists(
        strategies.tuples(strategies.integers(5000, 30_000), strategies.integers(4000, 90_000)),
        min_size=1,
    ),
    strategies.sampled_from([0, 1e-3]),
    strategies.integers(1, 9),
)
def test_every_sample_comes_once_and_no_word_is_cut_or_skipped(spans, hiss, blocks):
    is_word = np.concatenate([np.repeat([True, False], span) for span in spans])
    sound = (RANDOM.normal(size=len(is_word)) * np.where(is_word, 0.2, hiss)).astype("float32")
    stretches = list(silence.PauseCutter(96_000).cut(np.array_split(sound, blocks)))
    np.testing.assert_array_equal(np.concatenate([s.samples for s in stretches]), sound)
    assert (len(stretches) == 1) == (len(sound) <= 96_000)
    for samples, start, is_pause in stretches:
        assert 0 < len(samples) <= 96_000 and samples[0] == sound[start]
        assert not (start and is_word[start - 1] and is_word[start])
        assert is_pause != is_word[start : start + len(samples)].any()


def test_sound_without_a_pause_is_cut_all_the_same():
    stretches = list(silence.PauseCutter(16_000).cut(helpers.noise(100_000)))
    assert sum(len(s.samples) for s in stretches if not s.is_pause) == 100_000
    assert all(8000 <= len(s.samples) <= 16_000 for s in stretches[:-1])
