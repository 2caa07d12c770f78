import json
import shutil

import hypothesis
import numpy as np
import pandas as pd
import pytest
import transformers
from hypothesis import strategies

from common import hub
from common.errors import InputError
from common.speech import whisper
from common.speech.whisper import compact, tokenizer
from tests.speech.whisper import helpers


@pytest.fixture(scope="module")
def bengali(real_data):
    return helpers.sentences(real_data / "bn_openslr53/train.csv")


@pytest.fixture(scope="module")
def learned(bengali):
    return helpers.published("bn", bengali)


@pytest.fixture
def copy(tmp_path):
    hub.copy_small_files(hub.locate(helpers.TINY, with_weights=False), tmp_path)
    return tmp_path


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_prompt_is_looked_up_by_name_whatever_the_config_forces():
    assert helpers.published(model="openai/whisper-small").prompt == [50258, 50302, 50359, 50363]
    turbo = helpers.published("Bengali", model="openai/whisper-large-v3-turbo")
    assert turbo.prompt == [50258, 50302, 50360, 50364]
    assert turbo.pieces([turbo.times[0], turbo.times[-1]]) == ["<|0.00|>", "<|30.00|>"]
    names = [turbo.pieces(turbo.for_language(code).prompt)[1] for code in ("jv", "nb", "tl", "yue")]
    assert names == ["<|jw|>", "<|no|>", "<|tl|>", "<|yue|>"]
    for code in turbo.language_ids:
        assert turbo.for_language(code).prompt[1] == turbo.language_ids[code]


@pytest.mark.parametrize("language", ["or", "yue"])
def test_a_language_that_the_model_lacks_is_refused(language):
    with pytest.raises(InputError, match=f"no prompt for the language '{language}'.*LANGUAGE"):
        helpers.published(language)


def test_an_english_model_has_no_language_in_its_prompt(copy):
    edit(copy / "generation_config.json", is_multilingual=False)
    english = helpers.published("en", model=str(copy))
    assert english.prompt == [50258, 50363] and "language" not in english.generation_settings()
    with pytest.raises(InputError, match="knows only English"):
        helpers.published("bn", model=str(copy))


def test_an_old_folder_has_the_same_prompt_limit_and_times(copy):
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (copy / name).unlink()
    added = json.loads((path := copy / "added_tokens.json").read_text())
    path.write_text(json.dumps({name: number for name, number in added.items() if number < 50364}))
    edit(copy / "config.json", max_length=20)
    old = helpers.published(model=str(copy))
    assert old.prompt == helpers.published().prompt and old.max_tokens == 444
    assert old.times == range(50364, 51865) and 220 in old.suppressed_first
    assert old.decode([50364, *old.encode(["জল"])[0], 50400, 50257]) == "জল"


def test_a_replaced_tokenizer_is_used_with_its_own_ids(tmp_path):
    helpers.save_reference(tmp_path)
    ids = tokenizer.for_tiny(transformers.WhisperConfig()).inner.get_vocab()
    special = [name for name in ids if name.startswith("<|")]
    backwards = {name: len(ids) - 1 - number for name, number in ids.items()}
    for path in tmp_path.glob("token*"):
        path.unlink()
    replaced = transformers.WhisperTokenizer(backwards, [], additional_special_tokens=special)
    replaced.save_pretrained(tmp_path)
    model, _, chosen = helpers.load(tmp_path, "bn")
    names = ["<|startoftranscript|>", "<|bn|>", "<|transcribe|>", "<|notimestamps|>"]
    assert model.prompt.tolist() == [backwards[name] for name in names]
    assert model.config.eos_token_id == backwards["<|endoftext|>"] and not chosen.times
    assert chosen.decode(chosen.encode(["আজ day"])[0]) == "আজ day"
    with pytest.raises(InputError, match="leave no room"):
        helpers.load(tmp_path, "bn", ["আজ"], "new")


def test_no_token_of_a_label_is_suppressed(real_data, bengali, learned):
    news = pd.read_csv(real_data / "en_bn/ntrex.csv").astype(str).stack().tolist()
    stock = helpers.published()
    labels = {*np.concatenate(stock.encode(news + bengali)).tolist(), stock.end}
    assert labels & set(stock.suppressed) and labels >= set(stock.suppressed_first)
    for chosen in (helpers.published("bn", bengali, "checkpoint"), learned):
        settings = chosen.generation_settings()
        used = {*labels, *chosen.new_tokens, *chosen.times}
        assert not used & {*settings["suppress_tokens"], *settings["begin_suppress_tokens"]}


def test_bengali_falls_under_four_tokens_a_word_here_and_in_the_export(
    real_data, bengali, learned, tmp_path
):
    unseen = helpers.sentences(real_data / "bn_openslr53/validation.csv")
    words, stock = len(" ".join(unseen).split()), helpers.published()
    before, after = (sum(map(len, each.encode(unseen))) / words for each in (stock, learned))
    assert before > 12 and after < 4 and learned.controls == stock.controls

    model, checkpoint, _ = helpers.load(helpers.TINY, "bn", bengali)
    table = model.embedding.table.numpy()
    old = transformers.WhisperModel.from_pretrained(helpers.TINY).decoder.embed_tokens.weight.data
    (number,), (parts,) = learned.encode(["এক"])[0], stock.encode(["এক"])
    np.testing.assert_allclose(table[number], old[parts].mean(0), atol=1e-7)
    assert np.flatnonzero((table != old.numpy()).any(1)).tolist() == list(learned.new_tokens)

    whisper.export(model, checkpoint, learned, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text, ids in zip(unseen, learned.encode(unseen), strict=True):
        assert theirs(f" {text}").input_ids == [*learned.prompt, *ids, learned.end]
    again = helpers.published("bn", bengali, model=str(tmp_path))
    assert again.fingerprint().checksum == learned.fingerprint().checksum and not again.new_tokens
    shutil.rmtree(tmp_path)


@hypothesis.given(strategies.text("আমি কোথায় যা্\u200c১।, abé-Ġ水😀", min_size=1))
def test_any_text_survives_the_compact_tokenizer(learned, text):
    assert learned.decode(learned.encode([text])[0]) == text.strip()


def test_auto_keeps_the_tokenizer_for_english_and_for_little_text(bengali, capsys):
    assert not helpers.published("en", ["A sentence of six plain words."] * 200).new_tokens
    assert not helpers.published("bn", bengali[:50]).new_tokens
    assert "needs 500 words" in capsys.readouterr().out
    assert helpers.published("bn", bengali[:50], "New").new_tokens
    with pytest.raises(InputError, match="all in Latin"):
        helpers.published("en", ["plain"], "new")


def test_ties_are_broken_alike_each_time_so_a_run_can_resume():
    texts = ["আমি আজ জল আনি", "তারা রোজ চিঠি লেখে", "তুমি মাঠে খেলো"] * 4
    # The learner's hash tables are seeded afresh at each call.
    assert len({tuple(compact.learn(texts, 30)) for _ in range(20)}) == 1
