"""Whatever a folder's tokenizer files look like, the ids are those of transformers."""

import json
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from common import checkpoints, hub
from common.errors import InputError
from common.text import corpus, encoding, lossless, roberta_pretrained, survey, t5_pretrained, tasks
from common.text.model import classifier
from common.text.targets import Targets
from common.text.tasks import Example
from common.text.tokens import tokenizer
from common.training.description import Description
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
    transformers.RobertaConfig(pad_token_id=0, type_vocab_size=1).save_pretrained(tmp_path)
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


def classifier_rows(checkpoint, columns, limit=0):
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of([]), limit, paired=len(columns) > 1
    )
    rows = encode([Example("", *texts) for texts in zip(*columns, strict=True)])
    return [[token % classifier.SECOND_TEXT for token in row.tokens] for row in rows]


def test_a_cut_from_the_left_gives_transformers_probabilities_and_is_exported(real_data, tmp_path):
    folder = real_data / "reported/cut_from_left/model"
    texts = pd.read_csv(folder.with_name("test.csv"))["text"].tolist()
    model, checkpoint = helpers.load_roberta(folder)
    rows = classifier_rows(checkpoint, [texts])
    ours = torch.tensor(np.asarray(model(helpers.as_batch(rows, 256)))).softmax(-1)
    roberta_pretrained.export(model, checkpoint.tokenizer, tmp_path, {"MAX_INPUT_TOKENS": 0})
    for source in (folder, tmp_path):
        split = transformers.AutoTokenizer.from_pretrained(source)
        reference = transformers.AutoModelForSequenceClassification.from_pretrained(source)
        theirs = reference(**split(texts, truncation=True, padding=True, return_tensors="pt"))
        np.testing.assert_allclose(ours, theirs.logits.softmax(-1).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"model_max_length": 13}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("added_tokens.json", {"<hl>": 17}),
        ("special_tokens_map.json", {"sep_token": "[MASK]"}),
    ],
)
def test_a_tokenizers_setting_changes_our_ids_as_it_does_theirs(
    real_data, tmp_path, file, settings
):
    shutil.copyfile(real_data / "reported/cut_from_left/model/vocab.txt", tmp_path / "vocab.txt")
    transformers.BertConfig(max_position_embeddings=24).save_pretrained(tmp_path)
    helpers.edit(tmp_path / "tokenizer_config.json", model_max_length=24)
    words, chance = ["lamp", "Desk", "tram", "river", "<hl>", "[SEP]"], random.Random(0)
    pairs = [
        [" ".join(chance.choices(words, k=chance.randint(1, 30))) for _ in "ab"] for _ in range(40)
    ]
    pairs.append(["lamp " * 14_000 + "tram river", "tram"])
    columns = [list(column) for column in zip(*pairs, strict=True)]
    plain = classifier_rows(roberta_pretrained.open_checkpoint(str(tmp_path)), columns)
    helpers.edit(tmp_path / file, **settings)
    checkpoint = roberta_pretrained.open_checkpoint(str(tmp_path))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for given in (columns[:1], columns):
        assert classifier_rows(checkpoint, given) == theirs(*given, truncation=True).input_ids
    assert classifier_rows(checkpoint, columns) != plain


def test_the_side_of_the_cut_outlives_extending_and_names_the_cached_tokens(real_data, tmp_path):
    source = real_data / "reported/t5_own_tokens_split/model"
    folder = shutil.copytree(source, tmp_path / "left", copy_function=shutil.copyfile)
    helpers.edit(folder / "tokenizer_config.json", truncation_side="left", padding_side="left")
    right, left = (t5_pretrained.open_checkpoint(str(path)) for path in (source, folder))
    encoders = [encoding.for_t5(side.tokenizer, side.config, 8, 8) for side in (right, left)]
    assert encoders[0].identity != encoders[1].identity

    (extended := lossless.extend(left.tokenizer)).save(tmp_path / "export")
    theirs, text = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "export"),
        "lamp " * 9 + "tram",
    )
    (row,) = encoding.for_t5(extended, left.config, 8, 8)([Example("", text, needed=4)])
    assert row.tokens == theirs(text, truncation=True, max_length=8).input_ids == [4] * 6 + [6, 1]
    assert row.answer_lost and theirs.padding_side == "right"


def test_the_reported_t5_keeps_its_own_tokens_in_every_row(real_data):
    folder = real_data / "reported/t5_own_tokens_split"
    table, checkpoint = (
        pd.read_csv(folder / "train.csv"),
        t5_pretrained.open_checkpoint(str(folder)),
    )
    own_ids = checkpoint.tokenizer.original.convert_tokens_to_ids(["<hl>", "<sep>"])
    for choice in ("auto", "extended"):
        chosen = lossless.choose(checkpoint.tokenizer, table["target"], choice, 0, table["input"])
        for column, token, number in zip(table, ("<hl>", "<sep>"), own_ids, strict=True):
            counts = [ids.count(number) for ids in chosen.encode(table[column])]
            assert counts == table[column].str.count(token).tolist() and min(counts) > 0
        assert chosen.decode(chosen.encode(table["target"])) == table["target"].tolist()


@pytest.mark.parametrize(
    ("targets", "written"),
    [([], "Yes, it is."), (["No."], "Yes, it is."), (["No ."], "Yes , it is .")],
)
def test_spaces_are_cleaned_up_as_in_transformers_unless_targets_have_them(
    tmp_path, targets, written
):
    own = t5_pretrained.open_checkpoint(T5, pretrained=False).tokenizer
    (ids,), chosen = own.encode(["Yes , it is ."]), lossless.choose(own, targets)
    chosen.save(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert chosen.decode([ids]) == [written] == [exported.decode(ids)] and len(chosen) == len(own)
    assert own.decode([ids]) == [own.original.decode(ids)] == ["Yes, it is."]


def test_an_added_line_break_keeps_its_id_and_words_keep_theirs():
    original = transformers.AutoTokenizer.from_pretrained(T5)
    the, boat = original("the boat", add_special_tokens=False).input_ids
    original.add_tokens(["\n", "  "])
    extended = lossless.extend(tokenizer.Tokenizer(original))
    assert extended.encode(["the boat\n boat"]) == [[the, boat, 32_100, boat]]


@pytest.mark.parametrize("special", [False, True])
def test_a_checkpoints_added_tokens_stay_whole_when_it_is_extended(real_data, tmp_path, special):
    original = transformers.AutoTokenizer.from_pretrained(
        real_data / "reported/t5_own_tokens_split/model"
    )
    original.add_tokens(["lampdesk", "[A|B]", "<hl>>"], special_tokens=special)
    text = "lamp <hl> desk<sep>lampdesk  [A|B]\n<hl>> <h </s>"
    added = original.convert_tokens_to_ids(["<hl>", "<sep>", "lampdesk", "[A|B]", "<hl>>"])
    assert added[:2] == [46, 47]
    once = lossless.choose(tokenizer.Tokenizer(original), [text])
    for extended in (once, lossless.extend(once)):
        extended.save(tmp_path)
        (ids,), theirs = (
            extended.encode([text]),
            transformers.AutoTokenizer.from_pretrained(tmp_path),
        )
        assert [token for token in ids if token in added] == added
        assert theirs(text).input_ids == [*ids, 1]
        assert extended.decode([ids]) == [text] == [theirs.decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize(
    ("odd", "clean", "is_extended"),
    [
        (["lamp  desk"], 0, False),
        (["lamp  desk", " tram", "tram \n"], 20, False),
        (["lamp  desk"] * 9, 20, True),
        (["lamp\ndesk"], 99, True),
        (["lamp  {"], 99, True),
    ],
)
def test_a_few_stray_spaces_do_not_extend_it(real_data, odd, clean, is_extended):
    own = t5_pretrained.open_checkpoint(str(real_data / "reported/t5_own_tokens_split")).tokenizer
    assert (lossless.choose(own, odd + ["lamp"] * clean) is not own) == is_extended


@pytest.mark.parametrize("stored", ["export", "larger table", "same table"])
def test_a_resumed_run_keeps_its_tokenizer(real_data, tmp_path, monkeypatch, stored):
    own = t5_pretrained.open_checkpoint(str(real_data / "reported/t5_own_tokens_split")).tokenizer
    earlier = lossless.extend(own)  # It was extended for one double space, and split `<hl>`.
    earlier.original.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split("<", "isolated")
    if stored == "export":
        earlier.save(tmp_path / "model")
        transformers.T5Config().save_pretrained(tmp_path / "model")
    shapes = {"embedding/table": (48 if stored == "same table" else 384, 16)}
    run = Description({}, shapes, [], {}, path=tmp_path / "checkpoints/step-000000002.safetensors")
    monkeypatch.setattr(checkpoints, "to_resume", lambda settings: run)
    chosen = lossless.choose(own, ["lamp  desk"], settings={"OUTPUT_DIR": tmp_path})
    assert len(chosen) == len(own if stored == "same table" else earlier)
    assert (46 in chosen.encode(["<hl>"])[0]) == (stored != "export")
