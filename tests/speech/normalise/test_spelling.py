"""However a sentence is typed, it gets one set of labels."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.speech import transcripts, vocabulary
from common.speech.vocabulary import Vocabulary


def as_learned(sentences, language):
    texts = transcripts.normalise(sentences, language, workers=1).sentences
    tokens = vocabulary.build(texts, language)
    return [tokens.decode(tokens.encode(text)) for text in texts]


@pytest.mark.parametrize(
    ("name", "language"),
    [
        ("turkish_i", "tr"),
        ("ukrainian_apostrophe", "uk"),
        ("bengali_pipe", "bn"),
        ("noise_tags", "en"),
    ],
)
def test_reported_sentences(real_data, name, language):
    table = pd.read_csv(real_data / "reported" / name / "sentences.csv")
    learned = as_learned(table["sentence"].tolist(), language)
    assert learned == as_learned(table["same_as"].tolist(), language)
    assert [len(text.split()) for text in learned] == table["words"].tolist()


@pytest.mark.parametrize(
    ("language", "typed", "expected"),
    [
        ("tr-TR", ["IŞIK İzmir’de", "ışık I\u0307zmir'de"], "ışık izmir'de"),
        ("az", ["İlıq QIZ"], "ilıq qız"),
        ("en", ["It is İzmir"], "it is izmir"),
        ("el", ["ΟΔΟΣ· ναι", "οδος\u0387ναι"], "οδος ναι"),
        ("uk", [f"п{mark}ять" for mark in "'’ʼ`´‘′"], "п'ять"),
        ("uz", [f"o{mark}zbek" for mark in "'ʻ‘’`"], "o'zbek"),
        ("en", ["‘Don’t,’ she said", "“Don't,” she said"], "don't she said"),
        ("ca", ["Col·legi", "coŀlegi", "col.legi", "col•legi", "COL‧LEGI"], "col·legi"),
        ("he", ["צה״ל ג׳ון", "צה\"ל ג'ון"], "צה״ל ג'ון"),
        ("hy", ["Ինչո՞ւ"], "ինչու"),
        ("fi", ["EU:n"], "eun"),
        ("ro", ["Ştiinţă", "știință"], "știință"),
        ("fa", ["يك مي\u200cرود", "یک می\u200cرود"], "یک می\u200cرود"),
        ("hi", ["घर चलो|देर हुई|", "घर चलो।देर हुई॥"], "घर चलो देर हुई"),
        ("bn", [f"চলো{mark}দেরি" for mark in "|।৷/…“,~\u200b"], "চলো দেরি"),
        ("bn", ["দু’টি ১/৪", "দু'টি ১ ৪"], "দু'টি ১ ৪"),
        ("en", ["yes→no", "yes;no", "yes[noise]no", "yes <SIL> no", "yes (laughs) no"], "yes no"),
        ("en", ["yes {breath} no", "yes [background noise] no", "yes ++um++ *cough* no"], "yes no"),
        ("en", ["a (small) cat", "a *small* cat", "a sm\u00adall cat"], "a small cat"),
    ],
)
def test_each_way_of_typing_gives_the_same_labels(language, typed, expected):
    assert as_learned(typed, language) == [expected] * len(typed)


def test_a_checkpoints_vocabulary_keeps_its_own_case_and_marks():
    upper = Vocabulary(("<pad>", "|", *"IİKŞ"), 0).for_language("tr")
    assert upper.clean("ışık iki") == "IŞIK İKİ"
    curly = Vocabulary(("<pad>", "|", *"ab’"), 0)
    assert {curly.clean(f"a{mark}b") for mark in "'’ʼ"} == {"a’b"}
    uzbek = Vocabulary(("<pad>", "|", *"aoʻʼ"), 0, language="uz")
    assert uzbek.clean("o'a a'a") == uzbek.clean("oʻa aʼa") == "oʻa aʼa"
    punctuated = Vocabulary(("<pad>", "|", *"কখ।"), 0)
    assert punctuated.clean("ক|খ|") == punctuated.clean("ক।খ।") == "ক। খ।"


def test_noise_tags_are_counted():
    changes = transcripts.normalise(["a [noise] b", "[noise] <unk>"], "en").changes
    assert changes[["word", "count"]].to_numpy().tolist() == [["[noise]", 2], ["<unk>", 1]]


@given(st.text("हिंदी ़தமிழ்سَلامไที่ñ,।-“1", max_size=12), st.sampled_from(["", " আমি"]))
def test_the_bengali_normaliser_alters_no_other_script(text, bengali):
    found, plain = (transcripts.normalise([text + bengali], code, 1) for code in ("bn", "und"))
    assert found.sentences == plain.sentences
