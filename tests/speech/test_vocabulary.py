import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from common.speech import vocabulary
from common.speech.model import ctc, head, vocabulary_files
from common.speech.vocabulary import Vocabulary
from tests.speech.helpers import save_tokenizer

ENGLISH = Vocabulary(("<pad>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"), 0)


def test_frames_collapse_and_references_do_not():
    (a,) = ENGLISH.encode("a")
    assert ENGLISH.decode(ctc.collapse([a, a, 0, a], 0)) == ENGLISH.decode([a, a]) == "AA"


def test_text_takes_the_vocabularys_case_and_loses_only_punctuation():
    text = "It’s “well-known”, Zoë: 42!"
    assert ENGLISH.clean(text) == "IT'S WELL KNOWN ZOË 42"
    assert ENGLISH.decode(ENGLISH.encode(text)) == "IT'S WELL KNOWN ZO"
    assert ENGLISH.outside([text]) == dict.fromkeys("“-”,Ë:42!", 1)


@pytest.mark.parametrize("token", ["\u09df", "\u09af\u09bc"])
@pytest.mark.parametrize("text", ["\u09df", "\u09af\u09bc"])
def test_either_spelling_of_yya_is_one_label(token, text):
    tokens = Vocabulary(("<pad>", "|", "\u09af", "\u09bc", token), 0)
    assert tokens.encode(text) == [4]
    assert tokens.clean(text) == tokens.decode([2, 3]) == token


def test_vowel_signs_survive_cleaning():
    text = "আমি বাংলা\u09df"
    tokens = vocabulary.build([text])
    assert tokens.clean(text + "।") == tokens.decode(tokens.encode(text)) == text
    assert len(tokens.encode(text)) == len(text)


@given(st.text("aBé' \t-।কোয়\u09df\u09bc\u200c|7", max_size=20))
def test_a_built_vocabulary_spells_its_own_text(text):
    tokens = vocabulary.build([text])
    assert tokens.decode(tokens.encode(text)) == tokens.clean(text)
    assert tokens.blank_id not in tokens.encode(text)


def test_a_published_bengali_vocabulary_covers_real_text(real_data):
    stored = json.loads((real_data / "bn_vocab/vocab_probably_arijitx.json").read_text())
    tokens = Vocabulary(tuple(stored), stored["[PAD]"])
    texts = (real_data / "bn_text/tatoeba_sentences.txt").read_text().splitlines()
    assert tokens.coverage(texts) > 0.999
    assert ENGLISH.coverage(texts) < 0.01
    assert tokens.encode("ক\u09af\u09bc।") == [45, 93, 30]


def test_added_tokens_past_the_head_are_dropped_and_other_mismatches_refused(tmp_path):
    save_tokenizer(tmp_path, ["|", "a", "b", "[UNK]", "[PAD]"])  # transformers adds two more.

    def load(size):
        return vocabulary_files.load(tmp_path, SimpleNamespace(vocab_size=size, pad_token_id=4))

    assert (len(load(5)), len(load(7)), load(5).blank_id) == (5, 7, 4)
    assert load(5).decode([1, 0, 2]) == "a b"
    for size in (2, 4, 9):
        with pytest.raises(InputError, match=rf"has 5 tokens.*has {size} outputs"):
            load(size)


def test_a_new_head_copies_the_nearest_letters_and_shares_their_probability():
    texts = ["ককক খা্"]
    new = vocabulary.build(texts)
    rows = dict(zip(new.tokens, head.sources(new, ENGLISH), strict=True))
    copied = {token: row if row is None else ENGLISH.tokens[row] for token, row in rows.items()}
    specials = {"<pad>": "<pad>", "<unk>": "<unk>", "|": "|"}
    assert copied == specials | {"ক": "K", "খ": "K", "া": "A", "্": None}

    old = np.random.default_rng(0).normal(size=(len(ENGLISH), 4)).astype("float32")
    weight, bias = head.transfer(old, np.zeros(len(ENGLISH)), new, ENGLISH, texts)
    ka, kha = new.encode("কখ")
    assert np.array_equal(weight[[0, ka, kha]], old[[0, rows["ক"], rows["ক"]]])
    np.testing.assert_allclose(np.exp(bias[[0, ka, kha]]), [1, 4 / 6, 2 / 6], rtol=1e-6)
