import bnunicodenormalizer
import regex

from common.speech import transcripts


def test_real_sentences_equal_a_plain_call_for_each_word(real_data):
    text = (real_data / "bn_text/openslr53_sentences.txt").read_text()
    sentences = [line for line in text.splitlines()[:500] if not transcripts._FOREIGN.search(line)]
    # The plain call deletes a mark between two letters, which would make ১/৪ into ১৪.
    sentences = [line for line in sentences if not regex.search(r"\w[/’]\w", line)]
    plain = bnunicodenormalizer.Normalizer()
    expected = [
        " ".join(filter(None, (plain(word)["normalized"] for word in sentence.split())))
        for sentence in sentences
    ]
    assert expected != sentences
    assert transcripts.normalise(sentences, "bn").sentences == expected


def test_each_distinct_word_is_normalised_once(monkeypatch):
    calls = []
    monkeypatch.setattr(
        transcripts, "_normaliser", lambda: lambda word: calls.append(word) or {"normalized": word}
    )
    transcripts.normalise(["আমি যাই", "আমি খাই আমি"], "bn")
    assert calls == ["আমি", "যাই", "খাই"]


def test_words_that_the_normaliser_would_delete_are_kept_and_counted():
    result = transcripts.normalise(["2022 সালে ASD123", "2022সালে 2022 \u09be"], "bn-BD")
    assert result.sentences == ["2022 সালে ASD123", "2022সালে 2022"]
    counts = result.changes.groupby("outcome")["count"].sum().to_dict()
    assert counts == {"not Bengali, kept": 4, "removed": 1}


def test_two_spellings_of_a_letter_become_one():
    first, second = transcripts.normalise(["যা\u09af\u09bc", "যা\u09df"], "bn").sentences
    assert first == second


def test_other_languages_keep_their_case_and_punctuation():
    assert transcripts.normalise([' "Cafe\u0301,"\u00a0 ৰ '], "fr").sentences == ['"Café," ৰ']
