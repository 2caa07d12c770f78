"""Audio as phones, browsers and `cat` make it."""

import io

import av
import numpy as np
import pytest
import soundfile

from common.files import audio_files
from common.speech import audio, recordings
from tests.speech.helpers import tone


def encoded(samples, container, codec, rate=48_000, *, seekable=True, **options):
    """Return a file's bytes. Written to a pipe, its header has no length."""

    class Pipe(io.BytesIO):
        def seekable(self):
            return seekable

    samples = np.atleast_2d(samples).astype("float32")
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(file := Pipe(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def lengths(path):
    """Return the seconds that notebooks 01 and 03 get."""
    return [count / 16_000 for count in (len(audio.load(path)), sum(map(len, audio.blocks(path))))]


@pytest.mark.parametrize(
    ("name", "seconds", "within"),
    [
        ("mp3_vbr_no_header/clip.mp3", 5.545, 0.2),
        ("mp3_joined/clip.mp3", 5.545, 0.2),
        ("flac_unknown_length/clip.flac", 1.44, 0.01),
        ("m4a_phone/clip.m4a", 2.575, 0.01),
    ],
)
def test_reported_clips_are_read_whole(real_data, name, seconds, within):
    assert lengths(real_data / "reported" / name) == pytest.approx([seconds] * 2, abs=within)


def test_the_reported_stereo_clip_is_speech(real_data):
    clip = audio.load(real_data / "reported/stereo_antiphase/clip.mp3") / 2**15
    assert clip.std() == pytest.approx(0.15, abs=0.01)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("webm", "libopus", {"seekable": False, "live": "1"}),
        ("mp4", "aac", {"seekable": False, "movflags": "frag_keyframe+empty_moov"}),
        ("ipod", "alac", {}),
        ("adts", "aac", {}),
        ("wav", "pcm_s24le", {"seekable": False}),
        ("flac", "flac", {"seekable": False}),
        ("mp3", "libmp3lame", {"write_xing": "0"}),
        ("ogg", "libopus", {}),
        ("aiff", "pcm_s16be", {}),
    ],
)
@pytest.mark.parametrize("name", ["clip.mp3", "clip.wav", "blob"])
def test_a_clip_is_read_by_its_content(tmp_path, container, codec, options, name):
    (path := tmp_path / name).write_bytes(encoded(tone(48_000, 2), container, codec, **options))
    assert lengths(path) == pytest.approx([2, 2], abs=0.07)
    assert audio.stated_samples(path) == pytest.approx(32_000, rel=0.1)
    assert np.abs(np.fft.rfft(audio.load(path), 16_000)).argmax() == 440
    (tmp_path / "LICENSE").write_text("Not audio.")
    assert recordings.read(tmp_path)["file"].tolist() == [path]


@pytest.mark.parametrize(
    ("container", "codec", "second_rate"),
    [
        ("mp3", "libmp3lame", 48_000),
        ("mp3", "libmp3lame", 22_050),
        ("wav", "pcm_s16le", 8000),
        ("ogg", "libopus", 48_000),
        ("flac", "flac", 48_000),
        ("adts", "aac", 48_000),
    ],
)
def test_joined_files_keep_every_part(tmp_path, container, codec, second_rate):
    first = encoded(tone(48_000), container, codec)
    second = encoded(tone(second_rate, 2, pitch=660), container, codec, second_rate)
    (path := tmp_path / "joined").write_bytes(first + second + second)
    assert lengths(path) == pytest.approx([5, 5], abs=0.3)
    assert np.abs(np.fft.rfft(audio.load(path)[-24_000:], 16_000)).argmax() == 660


def test_cover_art_does_not_hide_an_mp3(tmp_path):
    tag = b"ID3\x03\0\0" + bytes([1, 0, 0, 0]) + bytes(2**21)
    (path := tmp_path / "a.mp3").write_bytes(tag + encoded(tone(48_000), "mp3", "libmp3lame"))
    assert lengths(path) == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [((1, -1), 1), ((0.9, -1), 0.95), ((1, 0), 0.5), ((1, 1, -1, -1), 1), ((0, 1, -1), 2 / 3)],
)
def test_channels_never_cancel(tmp_path, gains, expected):
    soundfile.write(path := tmp_path / "a.wav", np.outer(tone(), gains), 16_000)
    for samples in (audio.load(path) / 2**15, np.concatenate(list(audio.blocks(path)))):
        np.testing.assert_allclose(np.abs(samples), np.abs(expected * tone()), atol=1e-3)


def test_two_voices_on_two_channels_are_averaged(tmp_path):
    both = np.stack([tone(), tone(pitch=300)], axis=1)
    soundfile.write(path := tmp_path / "a.wav", both, 16_000)
    np.testing.assert_allclose(audio.load(path) / 2**15, both.mean(axis=1), atol=1e-3)


@pytest.mark.parametrize("damage", ["cut", "scrambled"])
def test_a_damaged_file_is_not_passed_off_as_a_shorter_one(tmp_path, damage):
    chance = np.random.default_rng(0)
    whole = encoded(chance.uniform(-0.5, 0.5, 4 * 48_000), "flac", "flac")
    third = len(whole) // 3
    rest = b"" if damage == "cut" else chance.bytes(third) + whole[2 * third :]
    (path := tmp_path / "a.flac").write_bytes(whole[:third] + rest)
    with pytest.raises(audio.UnusableClipError, match="damaged audio"):
        audio.load(path)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{folder}/other.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_nothing_else(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    soundfile.write(tmp_path / "other.wav", tone(), 16_000)
    (path := tmp_path / "a.m3u8").write_text(playlist.format(folder=tmp_path))
    with pytest.raises(audio.UnusableClipError, match="undecodable"):
        list(audio_files.blocks(path))


@pytest.mark.parametrize(("limit", "value"), [("MAX_SECONDS", 1), ("MAX_VALUES", 100_000)])
def test_the_limits_hold_without_a_stated_length(tmp_path, monkeypatch, limit, value):
    stereo = [tone(48_000, 2)] * 2
    (path := tmp_path / "a.flac").write_bytes(encoded(stereo, "flac", "flac", seekable=False))
    monkeypatch.setattr(audio, limit, value)
    with pytest.raises(audio.UnusableClipError, match="too long"):
        audio.load(path)


def test_a_title_in_another_code_page_is_no_fault_of_the_audio(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.wav", "w", 16_000, 1) as file:
        file.title = "cafe"
        file.write(np.sin(np.arange(1, 8001)) / 2)
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("cp1252")))
    assert len(audio.load(path)) == 8000
