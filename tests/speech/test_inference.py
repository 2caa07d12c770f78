import numpy as np
import soundfile
import transformers
from hypothesis import given
from hypothesis import strategies as st

from common.speech import audio, inference, recordings, submission, vocabulary, windows
from common.speech.model import wav2vec2
from tests import support
from tests.speech import helpers

CONFIG = transformers.Wav2Vec2Config()


@given(st.integers(400, 400_000), st.integers(1000, 99_999), st.integers(1, 10), st.floats(0, 0.5))
def test_windows_keep_each_frame_once(length, block, seconds, overlap):
    cutter, samples = (
        windows.Cutter.of(seconds, seconds * overlap, CONFIG),
        np.arange(length, dtype="float32"),
    )
    starts = []
    for window in cutter.cut(np.split(samples, range(block, length, block))):
        assert len(window.samples) <= 16_000 * seconds
        frames = wav2vec2.num_frames(CONFIG, len(window.samples))
        starts += window.samples[::320][:frames][window.first : window.stop].tolist()
    assert starts == list(range(0, 320 * wav2vec2.num_frames(CONFIG, length), 320))


def test_every_input_gets_its_logits_or_its_reason(tmp_path):
    import torch

    reference, chance = helpers.save_reference(tmp_path / "model"), np.random.default_rng(0)
    lengths = {"long": 50_000, "short": 399, "frame": 400, "ক খ": 9000, "empty": 0}
    clips = {name: chance.uniform(-0.5, 0.5, length) for name, length in lengths.items()}
    for name, samples in (clips | {"silent": np.zeros(999)}).items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16_000, "FLOAT")
    (tmp_path / "broken.mp3").write_text("Not audio.")
    names = [*clips, "silent", "broken", "absent", "frame"]
    (tmp_path / "t.csv").write_text("\n".join(["id", *names]))
    table = recordings.read([], tmp_path / "t.csv")
    assert table["id"].tolist() == names and len(recordings.read(tmp_path)) == 7

    with support.devices(8):
        model, _ = helpers.load(tmp_path / "model")
        cutter = windows.Cutter.of(1, 0.4, CONFIG)
        files = [*table["file"], audio.Segment(tmp_path / "long.wav", 1, 1.5)]
        found = inference.run(model, files, cutter, 8, num_buckets=1, normalise=False)
    assert [len(logits) for logits in found.clips] == [156, 0, 1, 27, 0, 0, 0, 0, 1, 24]
    reasons = [
        inference.TOO_SHORT,
        "empty audio",
        "silent clip",
        "undecodable audio",
        "missing file",
    ]
    assert found.reasons == dict(zip([1, 4, 5, 6, 7], reasons, strict=True))

    def expected(samples):
        return reference(torch.tensor(samples[None], dtype=torch.float32)).logits[0].detach()

    np.testing.assert_allclose(found.clips[3], expected(clips["ক খ"]), atol=1e-4)
    np.testing.assert_allclose(found.clips[9], expected(clips["long"][16_000:24_000]), atol=1e-3)
    # The second window starts at frame 30, and gives frames 40 to 70.
    np.testing.assert_allclose(
        found.clips[0][40:70], expected(clips["long"][9600:25_600])[10:40], atol=1e-4
    )


def test_a_stream_at_another_rate_keeps_its_length_and_pitch(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.stack([helpers.tone(44_100, 30)] * 2, 1), 44_100)
    blocks = list(audio.blocks(tmp_path / "a.flac"))
    assert len(blocks) > 2
    np.testing.assert_allclose(
        np.concatenate(blocks)[999:-999], helpers.tone(seconds=30)[999:-999], atol=1e-3
    )


def test_bengali_is_normalised_and_closed_and_never_empty():
    tokens = vocabulary.Vocabulary(("<pad>", "|", "ক", "\u09c7", "\u09be", "?"), 0)
    paths = [np.array(path, int) for path in ([2, 3, 4], [2, 5], [0, 1], [])]
    assert submission.sentences(paths, tokens, "bn", closing_danda=True) == [
        "ক\u09cb।",
        "ক?",
        "।",
        "।",
    ]
