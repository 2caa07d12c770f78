import pytest

from common.errors import InputError
from common.speech import corpus, languages, transcripts, vocabulary

BENGALI, ASSAMESE, HINDI = "আমার নাম Rahim রাখা হল", "মোৰ নাম ৰাম, যোৱা", "मेरा नाम राम है"


@pytest.mark.parametrize(
    ("language", "text", "stated", "expected", "doubt"),
    [
        ("auto", BENGALI, {}, "bn", ""),
        ("auto", ASSAMESE, {}, "und", ""),
        ("auto", HINDI, {}, "und", ""),
        ("auto", "Only one word is ক", {}, "und", ""),
        ("auto", HINDI, {"a": ["", "und"], "b": ["hi", "hi-IN"]}, "hi", ""),
        ("auto", HINDI, {"a": ["hi", "mr"]}, "und", ""),
        ("auto", HINDI, {"the records": ["bn"]}, "bn", "Only 0% of the text's letters"),
        ("auto", "Işık ılık", {}, "und", "as Turkish does"),
        ("Bengali", BENGALI, {"a": ["as"]}, "bn", ""),
        ("bn", ASSAMESE, {}, "bn", "as Assamese does"),
        ("en", BENGALI, {}, "en", "in the script of en"),
        ("ja", "今日はテスト", {}, "ja", ""),
        ("sr", "dobar dan", {}, "sr", ""),
        ("trk2", "bir", {}, "trk2", "not a known language"),
        ("auto", "bir", {"a": ["trk2"]}, "trk2", ""),
        ("und", "Işık ılık", {}, "und", ""),
        ("crh-Latn", "Işık ılık", {}, "crh", ""),
        ("hi", "mera naam", {}, "hi", "LANGUAGE='hi-Latn'"),
        ("hi-Latn", "mera naam", {}, "hi", ""),
        ("bn-Beng", ASSAMESE, {}, "bn", ""),
    ],
)
def test_the_choice_is_printed_and_a_doubt_stops(capsys, language, text, stated, expected, doubt):
    assert languages.choose(language, [text], stated, check=not doubt) == expected
    assert capsys.readouterr().out.startswith(f"Language: {expected} (")
    if doubt:
        with pytest.raises(InputError, match=doubt):
            languages.choose(language, [text], stated)


def test_real_hindi_keeps_every_character_even_if_it_is_called_bengali(real_data):
    sentences = corpus.read(real_data / "common_voice/hi/validated.tsv")["sentence"].tolist()
    assert sum(map(len, transcripts.normalise(sentences, "bn").sentences)) == 1277


def test_real_assamese_is_not_taken_for_bengali_and_real_bengali_is(real_data):
    assamese = corpus.read(real_data / "common_voice/as/validated.tsv")["sentence"].tolist()
    bengali = (real_data / "bn_text/openslr53_sentences.txt").read_text().splitlines()
    assert [languages.choose("auto", each) for each in (assamese, bengali)] == ["und", "bn"]
    assert transcripts.language_of(vocabulary.build(assamese)) == "und"


@pytest.mark.parametrize(
    ("text", "stored", "expected"),
    [("ক", "und", "und"), ("কর abc", "und", "und"), ("কর", "und", "bn"), ("কর", "mni", "mni")],
)
def test_a_models_language_is_never_guessed_from_one_letter(text, stored, expected):
    assert transcripts.language_of(vocabulary.build([text], stored)) == expected
