"""A clip is trained on with all that is spoken in it, or not at all."""

import ast
import re

import pandas as pd
import pytest
import transformers

from common.errors import InputError
from common.speech import batches, pretrained, transcripts, vocabulary
from tests.speech.test_vocabulary import ENGLISH


def screened(texts, tokens=ENGLISH):
    clips = pd.DataFrame({"text": texts, "num_samples": 16_000})
    return batches.screen(clips, tokens, transformers.Wav2Vec2Config(), 15)


def advised(error, name):
    return ast.literal_eval(re.search(f"^{name} = (.*)$", str(error.value), re.MULTILINE)[1])


@pytest.mark.parametrize("spoken", ["25", "৫", "٣", "½", "%", "&", "@", "€", "+", "°", "Ë", "Ж"])
def test_a_spoken_character_costs_its_clip_and_stays_in_the_reference(spoken, capsys):
    texts = [f"gate {spoken}.", "“Well-known”, isn't it? ♪ → [noise]"]
    assert batches.usable(screened(texts), True)["text"].tolist() == texts[1:]
    assert "spoken characters outside the vocabulary: 1 clips" in capsys.readouterr().out
    assert ENGLISH.clean(texts[0]) == f"GATE {spoken}"


def test_bengali_keeps_its_per_cent():
    (text,) = transcripts.normalise(["দাম ৫০% বেশি।"], "bn").sentences
    assert vocabulary.build([text]).unspelled([text]) == ["%"]


def test_many_such_clips_stop_the_run_and_either_answer_works():
    texts, tokens = ["gate 0?", "gate 75%"] * 11 + ["no gate"] * 30, ENGLISH.with_characters("?")
    with pytest.raises(InputError, match="22 of the 52") as error:
        batches.usable(screened(texts, tokens), True, 0.1, "?")
    assert len(batches.usable(screened(texts, tokens), True, advised(error, "MAX_REJECTED"))) == 30
    tokens = ENGLISH.with_characters(advised(error, "KEEP_CHARACTERS"))
    labels = batches.usable(screened(texts, tokens), True)["labels"]
    assert list(map(tokens.decode, labels)) == [text.upper() for text in texts]


def test_the_reported_numerals(real_data):
    folder = real_data / "reported/numerals_dropped"
    texts = pd.read_csv(folder / "clips.csv")["sentence"].tolist()[:3]
    tokens = pretrained.open_checkpoint(str(folder / "model")).vocabulary
    with pytest.raises(InputError, match="None of the 3") as error:
        batches.usable(screened(texts, tokens), True)
    tokens = tokens.with_characters(advised(error, "KEEP_CHARACTERS"))
    assert (
        tokens.decode(batches.usable(screened(texts, tokens), True)["labels"][0]) == "GO TO GATE 25"
    )
