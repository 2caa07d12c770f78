import numpy as np
import pytest
import soundfile

from common.errors import InputError
from common.speech import noises
from common.speech.augmentation import Augmentation
from common.training import user_code
from tests.speech import helpers


@pytest.mark.parametrize("seed", range(5))
def test_each_augmentation_does_what_it_says_within_its_limits(seed):
    tone = helpers.tone().astype("float32")

    def changed(*limits, **amounts):
        return Augmentation(**amounts)(tone, np.random.default_rng(seed), *limits)

    faster = changed(speed=0.1)
    assert 16_000 / 1.1 <= len(faster) <= 16_000 / 0.9 and len(faster) != 16_000
    assert np.abs(np.fft.rfft(faster)).argmax() == 440  # The same cycles, in another time.
    assert 15_990 <= len(changed(15_990, 16_010, speed=0.5)) <= 16_010
    gains = np.abs(20 * np.log10(changed(gain_db=6)[::400] / tone[::400]))
    assert 0.1 < gains.max() <= 6
    assert 0 < (changed(noise=0.1) - tone).std() <= 0.1 * tone.std()
    np.testing.assert_array_equal(changed(), tone)
    np.testing.assert_array_equal(changed(noise=1, speed=0.1), changed(noise=1, speed=0.1))


@pytest.mark.parametrize("seed", range(5))
def test_a_room_adds_an_echo_that_dies_in_time_and_moves_nothing(seed):
    click = np.zeros(16_000, "float32")
    click[1000] = 1
    heard = Augmentation(reverb=0.5)(click, np.random.default_rng(seed))
    assert heard.dtype == "float32" and len(heard) == 16_000 and heard.argmax() == 1000
    assert heard.std() == pytest.approx(click.std(), rel=1e-3)
    before, echo, late = (np.square(part).sum() for part in np.split(heard, [1000, 9002]))
    assert max(before, late) < 1e-9 and 0 <= -10 * np.log10(echo / heard[1000] ** 2 - 1) <= 15
    with pytest.raises(InputError, match="AUGMENT_REVERB=50 "):
        Augmentation(reverb=50)


def test_half_of_the_clips_get_one_of_the_users_noises(tmp_path, capsys):
    soundfile.write(tmp_path / "short.wav", helpers.tone(8000, 0.25, 1000), 8000)
    soundfile.write(
        tmp_path / "long.flac", np.stack([helpers.tone(44_100, 5, 3000)] * 2, 1), 44_100
    )
    (tmp_path / "broken.mp3").write_text("no audio")
    augment, tone = Augmentation(background=noises.read(tmp_path)), helpers.tone().astype("float32")
    assert "has 2 recordings" in (said := capsys.readouterr().out) and "broken.mp3" in said
    added = [augment(tone, np.random.default_rng(seed)) - tone for seed in range(200)]
    added = [noise for noise in added if noise.any()]
    assert 80 < len(added) < 120
    assert {np.abs(np.fft.rfft(noise)).argmax() for noise in added} == {1000, 3000}
    ratios = [20 * np.log10(tone.std() / noise.std()) for noise in added]
    assert 5 <= min(ratios) < 6 and 19 < max(ratios) <= 20

    def recipe(source):
        return user_code.checksum(Augmentation(background=noises.read(source)))

    assert user_code.checksum(augment) == recipe(tmp_path) != recipe(tmp_path / "short.wav")
    with pytest.raises(InputError, match=r"broken.mp3.*NOISE_DATA"):
        noises.read(tmp_path / "broken.mp3")
