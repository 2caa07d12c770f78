import pandas as pd
import pytest

from common.errors import InputError
from common.speech import whisper
from common.speech.whisper import language
from tests.speech.whisper import helpers

CLIPS = pd.DataFrame({"text": ["a word"]})


def choose(monkeypatch, heard, given="auto", stated=None):
    monkeypatch.setattr(
        language, "_listen", lambda *_: pd.DataFrame(heard, columns=["en", "de", "nl"])
    )
    checkpoint = whisper.open_checkpoint(helpers.TINY)
    return whisper.choose_language(checkpoint, given, CLIPS, stated or {}, 1)


def test_what_is_stated_comes_before_what_is_heard(monkeypatch):
    german = [[0.02, 0.95, 0.03], [0.3, 0.4, 0.3]]
    assert choose(monkeypatch, german) == "de"
    assert choose(monkeypatch, german, stated={"the records": ["fr"]}) == "fr"
    assert choose(monkeypatch, german, "Dutch", {"the records": ["fr"]}) == "nl"


@pytest.mark.parametrize("heard", [[[0.4, 0.3, 0.3]], [[1, 0, 0]] * 9 + [[0, 1, 0]]])
def test_an_unsure_language_or_a_second_one_is_asked_about(monkeypatch, heard):
    with pytest.raises(InputError, match=r"hears en \(.*\nLANGUAGE = 'en'"):
        choose(monkeypatch, heard)


def test_a_whisper_cannot_be_one_of_several_models():
    assert whisper.is_whisper([helpers.TINY]) and not whisper.is_whisper("tiny")
    with pytest.raises(InputError, match="only CTC models can be averaged"):
        whisper.is_whisper([helpers.TINY, "tiny"])
