"""Working a word at a time gives what working a text at a time does."""

import dataclasses
from collections import Counter

import pandas as pd
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from common.speech import batches
from common.speech.model import ctc
from common.speech.normalise import words
from common.speech.vocabulary import Vocabulary

CONFIG = transformers.Wav2Vec2Config()
BITS = [*"aAlLeéIıΣσ  \t\u00a0\u200b\u200d\u0301,.'’‘|·-+<>[](){}*৷।কয়য\u09bc1\0", "noise", "ll"]
TEXTS = st.lists(st.lists(st.sampled_from(BITS), max_size=12).map("".join), max_size=6)
VOCABULARIES = st.builds(
    lambda letters, **options: Vocabulary(("<pad>", "|", *letters), 0, **options),
    st.lists(st.sampled_from([*"aleéıσς'·.।কয়\u0301noisAL", "ll", "a l"]), unique=True),
    language=st.sampled_from(["und", "tr", "ca", "bn"]),
    phonemes=st.booleans(),
)


@pytest.fixture(scope="module", autouse=True)
def keeping_every_result():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(words, "_WORTH_KEEPING", 0)
        yield


def plain_ids(tokens, text):
    """`encode`, without its short cuts."""
    if tokens.phonemes:
        return tokens.encode(text)
    for _ in range(2):
        pieces = [piece for piece in tokens._kept(tokens._pieces_of(text)) if piece in tokens._ids]
        text = "".join(pieces)
    return [tokens._ids[piece] for piece in pieces]


@settings(max_examples=400)
@given(VOCABULARIES, TEXTS, st.booleans())
def test_labels_counts_and_frames(tokens, texts, closes):
    closes &= not tokens.phonemes
    tokens = dataclasses.replace(tokens, ends_with_delimiter=closes)
    plain = [plain_ids(tokens, text) for text in texts]
    expected = [[*ids, 1] if ids and closes else ids for ids in plain]
    clips = pd.DataFrame({"text": pd.Series(texts, dtype=object), "num_samples": 16_000})
    screened = batches.screen(clips, tokens, CONFIG, 15)
    assert [row.tolist() for row in screened["labels"]] == expected
    assert screened["spare_frames"].tolist() == [49 - ctc.frames_needed(row) for row in expected]
    counts = Counter(label for ids in plain for label in ids)
    assert tokens.label_counts(texts) == [counts[label] for label in range(len(tokens))]
    pieces = [piece for text in texts for piece in tokens._pieces_of(text)]
    lacking = [piece for piece in pieces if piece not in tokens._ids and not tokens._parts(piece)]
    assert tokens.outside(texts) == Counter(lacking)
