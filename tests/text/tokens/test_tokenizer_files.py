"""A text's ids are the same under every version of transformers."""

import pandas as pd
import pytest
import sentencepiece
import transformers

from benchmarks import odd_text
from common.text import roberta_pretrained
from tests.text import helpers


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    odd_text.write(folder := tmp_path_factory.mktemp("odd"))
    return folder


def ignore_the_character_map(monkeypatch):
    """Have transformers build DeBERTa's tokenizer as it does before 5.25."""
    build = transformers.DebertaV2Tokenizer.__init__

    def older(self, *arguments, _spm_precompiled_charsmap=None, **options):
        build(self, *arguments, **options)

    monkeypatch.setattr(transformers.DebertaV2Tokenizer, "__init__", older)


def ours(folder, texts):
    return roberta_pretrained.open_checkpoint(str(folder), pretrained=False).tokenizer.encode(texts)


def theirs(folder, texts):
    return transformers.AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False)


@pytest.mark.parametrize("form", ["spm.model", "tokenizer.json", "export"])
def test_deberta_gets_the_ids_of_sentencepiece(odd, tmp_path, monkeypatch, form):
    texts = pd.read_csv(odd / "test.csv")["text"].tolist()
    expected = sentencepiece.SentencePieceProcessor(str(odd / "deberta/spm.model")).encode(texts)
    folder = odd / "deberta"
    if form != "spm.model":
        checkpoint = roberta_pretrained.open_checkpoint(str(folder), pretrained=False)
        checkpoint.tokenizer.save(folder := tmp_path)
        checkpoint.config.save_pretrained(folder)
    if form == "export":
        helpers.edit(folder / "config.json", text={})
    assert ours(folder, texts) == expected
    ignore_the_character_map(monkeypatch)
    assert ours(folder, texts) == expected != theirs(folder, texts).input_ids


def test_an_export_is_split_by_its_own_file_and_not_by_the_rules_of_its_class(odd, tmp_path):
    checkpoint = roberta_pretrained.open_checkpoint(str(odd / "deberta"), pretrained=False)
    checkpoint.tokenizer.save(tmp_path)
    checkpoint.config.save_pretrained(tmp_path)
    helpers.edit(tmp_path / "config.json", text={})
    helpers.edit(tmp_path / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert ours(tmp_path, ["MY ORDER"]) == ours(odd / "deberta", ["my order"])
    assert ours(tmp_path, ["MY ORDER"]) != theirs(tmp_path, ["MY ORDER"]).input_ids
