"""Whatever a folder's tokenizer files look like, the ids are those of transformers."""

import json
import shutil

import pytest
import transformers

from common import hub
from common.errors import InputError
from common.text import corpus, encoding, lossless, roberta_pretrained, survey, t5_pretrained, tasks
from common.text.pipeline import tokenizer
from common.text.targets import Targets
from common.text.tasks import Example
from tests.text import helpers

T5, ROBERTA = "google-t5/t5-small", "distilbert/distilroberta-base"
TEXTS = ["the boat", " naïve  <extra_id_0> আমি </s> ﬁ", "a long text " * 9]


def copy_of(model, names, folder):
    for name in names:
        shutil.copyfile(hub.locate(model, with_weights=False) / name, folder / name)
    return folder


def t5_rows(folder, texts, limit=24):
    checkpoint = t5_pretrained.open_checkpoint(str(folder), pretrained=False)
    encode = encoding.for_t5(checkpoint.tokenizer, checkpoint.config, limit, 999)
    return encode([Example("", text, targets=(text,)) for text in texts])


def assert_t5_ids_match(folder, reference):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(reference), t5_rows(folder, TEXTS)
    assert [row.tokens for row in ours] == theirs(TEXTS, truncation=True, max_length=24).input_ids
    assert [row.targets for row in ours] == theirs(text_target=TEXTS).input_ids


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [("byt5", "tea", [119, 104, 100, 1]), ("mt5", "the boat", [5, 7, 3, 22, 23, 1])],
)
def test_reported_folders_open_and_export(tmp_path, real_data, name, text, ids):
    folder = real_data / "reported" / name / "model"
    checkpoint = t5_pretrained.open_checkpoint(str(folder), pretrained=False)
    own = checkpoint.tokenizer
    assert t5_rows(folder, [text])[0].tokens == ids and own.decode([[*ids, 0]]) == [text]
    assert lossless.choose(own, [text], inputs=[text]) is own
    t5_pretrained.export(t5_pretrained.build_model(checkpoint, own), own, tmp_path)
    assert_t5_ids_match(folder, folder)
    assert_t5_ids_match(tmp_path, folder)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ids


def test_a_folder_with_only_spiece_model(tmp_path):
    assert_t5_ids_match(copy_of(T5, ["config.json", "spiece.model"], tmp_path), T5)


@pytest.mark.parametrize("name", ["special_tokens_map.json", "tokenizer_config.json"])
def test_codet5s_layout_with_added_tokens_as_objects(tmp_path, name):
    def as_object(content):
        return {"content": content, "lstrip": False, "rstrip": False, "single_word": False}

    copy_of(ROBERTA, ["vocab.json", "merges.txt"], tmp_path)
    transformers.T5Config(vocab_size=50_300, pad_token_id=1, eos_token_id=1).save_pretrained(
        tmp_path
    )
    files = {"tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer"}}
    old = {"eos_token": as_object("</s>"), "additional_special_tokens": [as_object("<extra_id_0>")]}
    files[name] = files.get(name, {}) | old
    for file, content in files.items():
        (tmp_path / file).write_text(json.dumps(content))
    added = ["<extra_id_0>"]
    theirs = transformers.AutoTokenizer.from_pretrained(ROBERTA, extra_special_tokens=added)
    theirs.save_pretrained(tmp_path / "reference")
    assert_t5_ids_match(tmp_path, tmp_path / "reference")
    assert t5_pretrained.open_checkpoint(str(tmp_path), pretrained=False).config.eos_token_id == 2


@pytest.mark.parametrize("texts", [["a b"], ["a b a b a b", "b b b"], ["a", ""]])
def test_a_roberta_with_berts_tokenizer(tmp_path, texts):
    transformers.RobertaConfig(pad_token_id=0).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    checkpoint = roberta_pretrained.open_checkpoint(str(tmp_path), pretrained=False)
    paired = len(texts) > 1
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of([]), 10, paired=paired
    )
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs(*([text] for text in texts), truncation=True, max_length=10).input_ids
    assert [row.tokens for row in encode([Example("", *texts)])] == expected


@pytest.mark.parametrize("start", ["", " " * 100_000])
def test_a_huge_text_is_cut_before_it_is_tokenised(monkeypatch, start):
    seen, encode = [], tokenizer.Tokenizer.encode
    monkeypatch.setattr(
        tokenizer.Tokenizer, "encode", lambda own, texts: seen.extend(texts) or encode(own, texts)
    )
    huge, short = t5_rows(T5, [start + "the boat " * 1_500_000, "the boat " * 999])
    assert huge.uncut[0] > short.uncut[0] == 2 * 999 + 1
    assert (
        huge._replace(uncut=short.uncut) == short
        and huge.input_cut
        and max(map(len, seen)) <= 2**20
    )


def test_inputs_that_t5_cannot_read_extend_it_or_stop_the_run(real_data, capsys):
    task = tasks.pairs("input", "target")
    data = corpus.read(real_data / "reported/t5_unknown_inputs/train.csv", task, "TRAIN_DATA")
    checkpoint = t5_pretrained.open_checkpoint(T5, pretrained=False)
    for choice, different in {"auto": 6, "checkpoint": 1}.items():
        targets, inputs = zip(*((row.targets[0], row.text) for row in data), strict=True)
        chosen = lossless.choose(checkpoint.tokenizer, targets, choice, inputs=inputs)
        encode = encoding.for_t5(chosen, checkpoint.config, 99, 99)
        assert len({tuple(row.tokens) for row in encode(list(data))}) == different
        events = survey.of(data, encode, training=True, allow_unknown=True).events
        printed = capsys.readouterr().out
        assert "reads 0 of 6 inputs" in printed and "mt5-small" in printed
        assert events["used: input has unknown tokens"] == 6 * (different == 1)
    with pytest.raises(InputError, match=r"train.csv are unknown.*cannot read that text.*MODEL"):
        survey.of(data, encode, training=False)


def test_english_squad_keeps_the_checkpoints_tokenizer(real_data):
    own = t5_pretrained.open_checkpoint(T5, pretrained=False).tokenizer
    data = corpus.read(real_data / "squad/train-v1.1.json", tasks.squad(), "TRAIN_DATA")
    assert lossless.choose(own, [], inputs=(row.text for row in data)) is own


def test_an_answer_that_is_not_in_its_context_is_counted(tmp_path):
    rows = [
        {"id": text, "question": "?", "context": "a cat", "answers": {"text": [text]}}
        for text in ("cat", "dog")
    ]
    data = corpus.read(helpers.write_lines(tmp_path / "a.jsonl", rows), tasks.squad(), "X")
    tiny = t5_pretrained.open_checkpoint("tiny")
    found = survey.of(data, encoding.for_t5(tiny.tokenizer, tiny.config, 99, 9), training=True)
    assert (found.rows, found.first_ids) == (2, {"used: answer not in its context": ["dog"]})
