"""What a notebook shows must not grow with the data: Kaggle takes no notebook over 1 MB."""

import base64
import io
import json
import re

import av
import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image

from common import plots, progress
from common.motion import plots as motion_plots
from common.motion.raster import Geometry
from common.speech import plots as speech_plots
from common.text import plots as text_plots
from common.text.targets import Targets
from tests.test_runs import fit

RANDOM = np.random.default_rng(0)


@pytest.fixture
def shown(monkeypatch):
    """Collect what a kernel would store."""
    found = []

    def display(value):
        found.append(DisplayFormatter().format(value)[0])

    monkeypatch.setattr(plots, "get_ipython", lambda: True)
    monkeypatch.setattr(plots.display, "display", display)
    monkeypatch.setattr(speech_plots, "display", display)
    return found


def kilobytes(outputs):
    return len(json.dumps(outputs)) / 1000


def heard(output):
    (encoded,) = re.findall(r'src="data:audio/mpeg;base64,([^"]*)"', output["text/html"])
    with av.open(io.BytesIO(base64.b64decode(encoded)), format="mp3") as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


@pytest.mark.parametrize(("peak", "played"), [(0.1, 0.1), (10, 1)])
def test_a_player_has_the_sound_as_loud_as_it_is_short_of_clipping(shown, peak, played):
    speech_plots.play(peak * np.sin(2 * np.pi * 440 * np.arange(32_000) / 16_000))
    samples = heard(shown[0])[8000:24_000]
    assert np.abs(np.fft.rfft(samples)).argmax() == 440
    assert samples.std() == pytest.approx(played / 2**0.5, rel=0.1)
    speech_plots.play(np.zeros(0, "float32"))
    assert "<audio" in shown[1]["text/html"]


@pytest.mark.parametrize("count", [3, 10])
def test_the_worst_clips_share_a_minute(shown, monkeypatch, capsys, count):
    monkeypatch.setattr(speech_plots.reader, "waveform", lambda _: RANDOM.normal(size=640_000))
    table = pd.DataFrame({"id": range(count), "reference": "জল " * 700, "prediction": ""})
    speech_plots.play_worst(table, table, count)
    assert len(heard(shown[0])) / 16_000 == pytest.approx(60 / count, abs=0.2)
    assert len(shown) == count and kilobytes(shown) < 260
    printed = capsys.readouterr().out
    assert f"The first {60 // count} s, of 40:" in printed and len(printed) < 1100 * count


def test_pictures_of_noise_stay_small_and_legible(shown):
    geometry = Geometry(history_frames=1)
    example = {
        "image": RANDOM.integers(0, 256, geometry.shape, "uint8"),
        "target_positions": np.zeros((50, 2)),
        "target_availabilities": np.ones(50),
    }
    motion_plots.paths([example] * 3, geometry)
    history = pd.DataFrame(RANDOM.random((3000, 3)), columns=["loss", "learning_rate", "wer"])
    plots.curves(history.reset_index(names="step"), ["wer"])
    names = [f"{kind}_{name}" for kind in ("reference", "prediction") for name in "abc"]
    points = pd.DataFrame(RANDOM.random((5000, 6)), columns=names)
    text_plots.mistakes(points, Targets("regression", tuple("abc")))
    assert len(shown) == 3
    for output in shown:
        assert kilobytes(output) < 125
        assert Image.open(io.BytesIO(base64.b64decode(output["image/png"]))).width > 400


def test_a_long_run_prints_some_validations_and_records_them_all(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("common.training.loop._MOST_LOGGED", 2)
    monkeypatch.setattr("common.training.loop._FIRST_LOGGED", 1)
    fit(tmp_path, STEPS=7, EVALUATE_EVERY=1)
    printed = capsys.readouterr().out
    assert re.findall(r"step +(\d+)  validation", printed) == ["0", "1", "4", "7"]
    assert "Later ones are printed every 4 steps" in printed
    assert pd.read_csv(tmp_path / "history.csv")["error"].count() == 8


def test_a_log_stops_naming_the_parts_of_a_long_task(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_AFTER_SECONDS", -1)
    monkeypatch.setattr(progress._Display, "start", lambda _: None)
    display = progress._Display(training := progress.Activity("Training"))
    display._due[training] = np.inf
    for _ in range(1000):
        display._print([training, progress.Activity("Validating")])
    display._due[training] = 0
    display._print([training, progress.Activity("Validating")])
    labels = re.findall(r"(\w+):", capsys.readouterr().out)
    assert labels == ["Validating"] * 50 + ["Training"]
