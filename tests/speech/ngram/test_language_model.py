import gzip
import itertools
import json
import math
import sys
import types
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import InputError
from common.speech import decoding, language_model, pretrained, submission, vocabulary
from common.speech.model import ctc
from common.speech.ngram import beam_search, kneser_ney, ngrams
from tests import support

STORED = support.ROOT / "tests/stored/kenlm"
TOKENS = vocabulary.Vocabulary(("a", "|", "b", "<pad>"), blank_id=3)
SENTENCES = ["a b", "ab a", "ab ab b", "ba a ab", "aa b", "a"]
corpora = st.lists(
    st.lists(st.sampled_from("abcdক"), min_size=1, max_size=6).map(" ".join),
    min_size=1,
    max_size=40,
)


def log10(model, word, before=()):
    """Return what the search's own lookup gives `word` after the words `before` it."""

    def key(word):
        return ngrams.word_hash(word) if word in model.words else model.table.unknown

    recent = np.array([key(each) for each in before[::-1][: model.order - 1]], np.uint64)
    return float(ngrams.score(model.table, recent, np.uint64(key(word))))


def sentence_log10(model, sentence):
    words = ["<s>", *sentence.split(), "</s>"]
    return sum(log10(model, words[at], words[:at]) for at in range(1, len(words)))


@pytest.fixture(scope="module")
def arpa(tmp_path_factory):
    kneser_ney.write(SENTENCES, 3, path := tmp_path_factory.mktemp("lm") / "lm.arpa")
    return path


@pytest.mark.parametrize("name", ["built", "pruned"])
@pytest.mark.parametrize("form", [bytes, gzip.compress, lambda text: text.replace(b"\n", b"\r\n")])
def test_sentence_scores_equal_kenlms(tmp_path, name, form):
    (tmp_path / "lm").write_bytes(form((STORED / f"{name}.arpa").read_bytes()))
    model = ngrams.read(tmp_path / "lm")
    for sentence, expected in json.loads((STORED / "scores.json").read_text())[name].items():
        assert sentence_log10(model, sentence) == pytest.approx(expected, abs=1e-4), sentence


@settings(max_examples=25)
@given(corpora, st.integers(1, 5))
def test_each_contexts_probabilities_sum_to_one(tmp_path_factory, sentences, order):
    kneser_ney.write(sentences, order, path := tmp_path_factory.mktemp("lm") / "lm.arpa")
    model = ngrams.read(path)
    seen = {("<s>", *line.split())[:stop] for line in sentences for stop in range(1, 8)}
    for context in seen | set(itertools.product(["a", "ক", "unseen"], repeat=2)):
        total = sum(10 ** log10(model, word, context) for word in model.words if word != "<s>")
        assert total == pytest.approx(1, abs=1e-5)


def test_a_bigram_model_by_hand(tmp_path):
    kneser_ney.write(["a b", "a b", "b"], 2, tmp_path / "lm.arpa")
    model = ngrams.read(tmp_path / "lm.arpa")
    # b follows two words, and a and </s> one each. Discounts of 1, 0.5 and 0.5 free half of it.
    alone = (2 - 1) / 4 + 0.5 / 4
    assert 10 ** log10(model, "b") == pytest.approx(alone)
    # One bigram occurs once, two twice and one three times: the discount of 2 is 2 - 3 x 0.2 / 2.
    assert 10 ** log10(model, "b", ["a"]) == pytest.approx((2 - 1.7) / 2 + 1.7 / 2 * alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-40], "cut short|malformed"),
        (lambda text: gzip.compress(text)[:-30], "ended before"),
        (lambda text: text.replace(b"ngram 2=", b"ngram 2=99999999"), "too many"),
        (lambda text: text.replace(b"ngram 2=", b"ngram 2=1"), "but it holds"),
        (lambda text: text.replace(b"-0.", b"-0,"), "malformed"),
        (lambda text: b"Plain sentences.", "LM_TEXT"),
    ],
)
def test_a_bad_arpa_file_is_named(tmp_path, arpa, change, message):
    (tmp_path / "bad.arpa").write_bytes(change(arpa.read_bytes()))
    with pytest.raises(InputError, match=rf"bad\.arpa.*({message})"):
        ngrams.read(tmp_path / "bad.arpa")


def exhaustive(logits, model, weight, bonus):
    """Add up every alignment of every text, and return the text with the best score."""
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    texts = defaultdict(float)
    for path in itertools.product(range(len(TOKENS)), repeat=len(logits)):
        text = "".join(TOKENS.pieces[label] for label in ctc.collapse(path, TOKENS.blank_id))
        texts[" ".join(text.split())] += shares[range(len(path)), path].prod()

    def score(text):
        unknown = [word for word in text.split() if word not in model.words]
        spelling = sum(
            beam_search.UNKNOWN_COST + beam_search.CHARACTER_COST * len(w) for w in unknown
        )
        language = math.log(10) * (sentence_log10(model, text) + spelling)
        return math.log(texts[text]) + weight * language + bonus * len(text.split())

    return max(texts, key=score)


def fake_kenlm(model):
    def full_scores(sentence, eos):
        words = ["<s>", *sentence.split(), *["</s>"] * eos]
        return [
            (log10(model, w, words[:at]), 1, w not in model.words)
            for at, w in enumerate(words)
            if at
        ]

    opened = types.SimpleNamespace(order=model.order, full_scores=full_scores)
    return types.SimpleNamespace(Model=lambda path: opened)


@pytest.mark.parametrize("binary", [False, True])
def test_beam_search_equals_exhaustive_search(tmp_path, monkeypatch, arpa, binary):
    model, chance, answers = ngrams.read(arpa), np.random.default_rng(0), set()
    if binary:
        (arpa := tmp_path / "lm.bin").write_bytes(b"mmap lm http")
        monkeypatch.setitem(sys.modules, "kenlm", fake_kenlm(model))
    search = decoding.BeamSearch(arpa, TOKENS, 2000, floor=-math.inf, gap=math.inf)
    for _ in range(60):
        logits = chance.normal(0, 2, (chance.integers(0, 7), 4))
        weights = chance.choice([0, 0.3, 1]), chance.choice([-1, 0, 3])
        answers.add(expected := exhaustive(logits, model, *weights))
        assert decoding.text(search(logits, *weights), TOKENS) == expected
    assert len(answers) > 10


def test_beam_search_reads_no_freed_memory(arpa):
    """glibc scribbles on what is freed when asked, as another thread does by chance."""
    code = f"""
import pathlib, numpy as np
from common.speech import decoding, vocabulary
search = decoding.BeamSearch(pathlib.Path({str(arpa)!r}), vocabulary.{TOKENS!r})
clips = np.random.default_rng(0).normal(0, 2, (20, 30, 4))
print([path.tolist() for path in search.paths(clips, 0.5, 1)])
"""
    done = support.python(code, MALLOC_PERTURB_="90", MALLOC_ARENA_MAX="1")
    assert done.returncode == 0, done.stderr
    search = decoding.BeamSearch(arpa, TOKENS)
    clips = np.random.default_rng(0).normal(0, 2, (20, 30, 4))
    assert json.loads(done.stdout) == [search(logits, 0.5, 1).tolist() for logits in clips]


def test_long_audio_is_searched_in_parts_and_words_keep_their_times(arpa, monkeypatch):
    path = np.tile([3, 0, 0, 3, 2, 1, 3, 0, 3, 1], 30)  # "ab a", again and again.
    monkeypatch.setattr(decoding, "SEGMENT_FRAMES", 47)
    found = decoding.BeamSearch(arpa, TOKENS, 8)(9 * np.eye(4)[path], 0.5, 0)
    expected = [
        word for at in range(0, 300, 10) for word in [("ab", at + 1, at + 5), ("a", at + 7, at + 8)]
    ]
    assert decoding.words(found, TOKENS) == decoding.words(path, TOKENS) == expected


def test_text_is_normalised_as_transcripts_are(tmp_path):
    tokens = vocabulary.build(["কোথায়"])
    (tmp_path / "text.txt").write_text("ক\u09c7\u09beথা\u09af\u09bc?\n\n", "utf-16")
    sentences = language_model.read_text(tmp_path / "text.txt", tokens, "bn")
    assert sentences == ["ক\u09cbথা\u09df"]
    language_model.build(sentences, 5, [], tmp_path)
    with pytest.raises(InputError, match="MODEL can write none of the words"):
        decoding.BeamSearch(tmp_path / "lm.arpa", TOKENS)


def test_a_sentence_is_tuned_on_or_scored_and_never_both():
    references = pd.Series([*map(str, range(10))] * 3 + [""])
    tuned = language_model.tuning_rows(references, 0.5, 0)
    assert len(tuned) == 15 and not set(references[tuned]) & set(references.drop(tuned))


def arpa_lines(path):
    rows = (line.split("\t") for line in path.read_text().splitlines() if "\t" in line)
    return {ngram: [float(own), *map(float, backoff)] for own, ngram, *backoff in rows}


def test_the_builder_gives_the_model_that_the_first_release_counted_in_dictionaries(tmp_path):
    stored = support.ROOT / "tests/stored/releases/ab351d8"
    tokens = pretrained.open_checkpoint(str(stored / "runs/02_wav2vec2_ctc/model")).vocabulary
    text = language_model.read_text(stored / "data/train.tsv", tokens, "bn")
    found = arpa_lines(language_model.build(text, 5, [], tmp_path))
    assert found == arpa_lines(stored / "runs/03_speech_inference/lm.arpa")


@pytest.mark.parametrize(("weight", "bonus"), [(4.5, 18.0), (0.0, -5.0), (0.75, 1.5)])
def test_the_grid_grows_until_the_best_lies_within_it(weight, bonus):
    def paths(_, own_weight, own_bonus):  # The further from the best, the more extra words.
        extra = round(20 * abs(own_weight - weight) + abs(own_bonus - bonus))
        return [np.array([0, 1] * (1 + extra))]

    grid = language_model.tune(types.SimpleNamespace(paths=paths), [None], ["a"], TOKENS)
    assert grid.iloc[0].tolist() == [weight, bonus, 0, 0]
    assert grid["weight"].max() > weight and grid["bonus"].min() < bonus < grid["bonus"].max()
    assert len(grid) == grid["weight"].nunique() * grid["bonus"].nunique()
    assert (len(grid) == 42) == (weight == 0.75)

    grid = language_model.tune(
        types.SimpleNamespace(paths=paths), [None], ["a"], TOKENS, weight=0.5
    )
    assert set(grid["weight"]) == {0.5} and grid["bonus"][0] == bonus


@pytest.mark.parametrize("kind", ["no marks", "other marks", "binary"])
def test_the_search_mends_a_word_and_keeps_the_punctuation(tmp_path, monkeypatch, kind):
    tokens, text = TOKENS.with_characters('?,-"'), ["ab a ab"]
    text = ['ab, "a, ab,'] if kind == "other marks" else text
    path = language_model.build(text, 2, [], tmp_path)
    if kind == "binary":
        monkeypatch.setitem(sys.modules, "kenlm", fake_kenlm(ngrams.read(path)))
        path.write_bytes(b"mmap lm ")
    search = decoding.BeamSearch(path, tokens)
    for said in ("ab a ab?", '"ab" a-ab', "ab ? a ab"):
        logits = np.eye(8, dtype="float32")[tokens.encode(said)].repeat(2, axis=0) * 6
        logits[1::2] = np.eye(8)[tokens.blank_id] * 6
        logits[2 * said.index("b"), 0] = 6.5  # By ear alone, the first word is "aa".
        assert decoding.text(decoding.greedy(logits), tokens) == said.replace("ab", "aa", 1)
        assert decoding.text(search(logits, 1, 0), tokens) == said


def test_references_are_left_out_until_the_export_and_then_recognised(tmp_path):
    tokens, text = TOKENS.with_characters("?"), ["a b?", "ab a", "ab ab b", "ba a ab", "a b"]
    references = pd.Series(["a b", "b b a", "", "bb"])
    kneser_ney.write(text[1:4], 3, without := tmp_path / "without.arpa")
    path = language_model.build(text, 3, references.tolist(), tmp_path)
    assert path.read_text() == without.read_text()
    test = language_model.fair_test(references, search := decoding.BeamSearch(path, tokens), text)
    assert test.to_tune.equals(references) and not test.is_seen.any()

    whole = language_model.with_all_text(search, text, references.tolist())
    assert "b?" in whole.words and all(map(whole.has_seen, text))
    test = language_model.fair_test(references, whole)  # As a later run has it, from its file.
    assert test.to_tune.tolist() == test.to_score.tolist() == ["", "b b a", "", "bb"]
    test = language_model.fair_test(references[:1], whole)
    assert (test.to_tune.tolist(), test.to_score.tolist()) == ([""], ["a b"])


@pytest.mark.parametrize(("count", "seen"), [(2, 0), (3, 3)])
def test_over_half_of_the_sentences_stay_and_the_score_is_labelled(tmp_path, count, seen):
    text = ["a", "b", "ab", *["ba"] * 9]
    references = pd.Series(text[:count])
    path = language_model.build(text, 2, text[:count], tmp_path)
    search = decoding.BeamSearch(path, TOKENS)
    assert set(search.words) == set(text if seen else text[count:])
    is_seen = language_model.fair_test(references, search, text).is_seen
    options = TOKENS, references.index[:0], {}, tmp_path, references, is_seen
    table = submission.score(references, {"beam": text}, *options)
    assert json.loads((tmp_path / "metrics.json").read_text())["examples_in_lm"] == seen
    assert ("known sentences" in table.index[0]) == bool(seen)


def test_the_reported_text_that_holds_the_references(tmp_path, real_data):
    tokens = vocabulary.build(["abcdefghijklmnopqrstuvwxyz'"])
    said = pd.read_csv(real_data / "en_librispeech/validation.csv")["sentence"]
    references = said.map(tokens.clean).tolist()
    text = language_model.read_text(real_data / "reported/lm_text_leak/train.csv", tokens, "en")
    assert set(references) <= set(text)
    kneser_ney.write([s for s in text if s not in references], 5, fair := tmp_path / "fair.arpa")
    assert language_model.build(text, 5, references, tmp_path).read_text() == fair.read_text()
