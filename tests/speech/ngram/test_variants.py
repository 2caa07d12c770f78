import itertools
import math

import numpy as np
import pytest

from common.speech import decoding, vocabulary
from common.speech.ngram import kneser_ney, ngrams, variants
from tests.speech.ngram.test_language_model import log10

# "the" is the likelier word. Only "The" starts a sentence, and only it has "cat" after it.
UNIGRAMS = {"<s>": 1e-9, "</s>": 0.2, "the": 0.4, "The": 0.1, "cat": 0.01, "cap": 0.1, "car": 0.01}
BIGRAMS = {"<s> The": 0.6, "The cat": 0.9, "the car": 0.5}


@pytest.fixture
def arpa(tmp_path):
    lines = ["\\data\\", f"ngram 1={len(UNIGRAMS)}", f"ngram 2={len(BIGRAMS)}", "\\1-grams:"]
    lines += [f"{math.log10(chance)}\t{word}\t-1" for word, chance in UNIGRAMS.items()]
    lines += ["\\2-grams:", *(f"{math.log10(chance)}\t{pair}" for pair, chance in BIGRAMS.items())]
    (tmp_path / "lm.arpa").write_text("\n".join([*lines, "\\end\\"]))
    return tmp_path / "lm.arpa"


def chance(model, word, before):
    alike = variants.group([word.lower() for word in model.words], model.hashes)
    recent = np.array(list(map(ngrams.word_hash, before[::-1])), np.uint64)
    return 10 ** variants.score(model.table, alike, recent, ngrams.word_hash(word))


def test_both_cases_count_as_by_hand(arpa):
    model = ngrams.read(arpa)
    upper, lower = 0.6, 0.1 * 0.4  # After <s>. Each backoff is 0.1.
    assert chance(model, "the", ["<s>"]) == pytest.approx(upper + lower)
    for word, after_upper, after_lower in [("cat", 0.9, 0.001), ("car", 0.001, 0.5)]:
        expected = (upper * after_upper + lower * after_lower) / (upper + lower)
        assert chance(model, word, ["<s>", "the"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("said", "rival", "expected"),
    [("the cap", "t", "THE CAT"), ("cap the cap", "r", "CAP THE CAR")],
)
def test_the_search_uses_the_ngrams_of_both(arpa, said, rival, expected):
    tokens = vocabulary.Vocabulary(("<pad>", "|", *"ACEHPRT"), 0)
    logits = 20 * np.eye(len(tokens))[tokens.encode(said)]
    logits[-1, tokens.encode(rival)] = 19.9
    assert decoding.text(decoding.BeamSearch(arpa, tokens)(logits, 1, 0), tokens) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_sentence_has_the_sum_over_all_its_spellings(tmp_path, seed):
    generator = np.random.default_rng(seed)
    text = [" ".join(generator.choice([*"aAbBc"], 4)) for _ in range(12)]
    kneser_ney.write(text, 3, path := tmp_path / "lm.arpa")
    model, words = ngrams.read(path), ["<s>", *text[0].lower().split(), "</s>"]
    spellings = [[each for each in model.words if each.lower() == word] for word in words]
    expected = sum(
        10 ** sum(log10(model, spelled[at], spelled[:at]) for at in range(1, len(words)))
        for spelled in itertools.product(*spellings)
    )
    scored = math.prod(chance(model, words[at], words[:at]) for at in range(1, len(words)))
    assert scored == pytest.approx(expected, rel=1e-5)
    search = decoding.BeamSearch(path, vocabulary.build(["abc"]))
    assert all(search.has_seen(line.lower()) for line in text) and not search.has_seen("c " * 9)
