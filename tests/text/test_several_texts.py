"""A list as TEXT_COLUMN."""

import hypothesis
import pandas as pd
import pytest
import transformers
from hypothesis import strategies as st

from common.errors import InputError
from common.text import baselines, corpus, encoding, recall, roberta_pretrained, tasks
from common.text.model.classifier import SECOND_TEXT
from common.text.targets import Targets
from tests.text import helpers, test_recall

COLUMNS = ["prompt", "answer a", "answer b"]


def encoded(model, texts, limit):
    checkpoint = roberta_pretrained.open_checkpoint(str(model), pretrained=False)
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of([]), limit, paired=True
    )
    (row,) = encode([tasks.Example("", "").with_texts(texts)])
    return row, checkpoint.tokenizer.original


@hypothesis.given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(0, 120))
def test_the_room_is_shared_as_by_cutting_the_longest_a_token_at_a_time(lengths, room):
    slow = list(lengths)
    while sum(slow) > room:
        slow[slow.index(max(slow))] -= 1
    kept = encoding.share(lengths, room)
    assert sorted(kept) == sorted(slow)
    assert all(
        new == old or old > new >= max(kept) - 1 for new, old in zip(kept, lengths, strict=True)
    )


@pytest.mark.parametrize("head", ["ForCausalLM", "ForSequenceClassification"])
def test_a_decoder_keeps_the_short_question_at_the_end_and_what_joins_the_texts(tmp_path, head):
    helpers.save_decoder(tmp_path, head=head)
    checkpoint = roberta_pretrained.open_checkpoint(str(tmp_path))
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of([]), 24, paired=True
    )
    (row,) = encode([tasks.Example("", "").with_texts(["a" * 90, "", "b" * 30, "Which?"])])
    text = checkpoint.tokenizer.original.decode(row.tokens)
    assert text == "<|end|>".join(["a" * 8, "", "b" * 7, "Which?"])
    assert row.input_cut and row.uncut[0] == 129 and not row.unknown


def test_an_empty_text_gives_a_decoder_a_token_to_read(tmp_path):
    helpers.save_decoder(tmp_path)
    checkpoint = roberta_pretrained.open_checkpoint(str(tmp_path))
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of([]), 0, paired=False
    )
    assert encode([tasks.Example("", "")])[0].tokens == [checkpoint.config.pad_token_id]


@pytest.mark.parametrize(
    ("model", "separator"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "[SEP]"),
        ("distilbert/distilroberta-base", "</s></s>"),
    ],
)
def test_three_texts_are_a_pair_whose_second_has_the_separator_in_it(model, separator):
    first, *rest = texts = ["Which is red?", "A rose", "The sea"]
    row, _ = encoded(model, texts, 64)
    theirs = transformers.AutoTokenizer.from_pretrained(model)(first, separator.join(rest))
    assert [token % SECOND_TEXT for token in row.tokens] == theirs["input_ids"]
    segments = theirs.get("token_type_ids", [0] * len(row.tokens))
    assert [token // SECOND_TEXT for token in row.tokens] == segments


def test_a_limit_that_would_lose_a_whole_text_is_refused():
    with pytest.raises(InputError, match="MAX_INPUT_TOKENS=8 cannot hold a token of each of 3"):
        encoded("tiny", ["one", "two", "three"], 8)


def test_only_rows_that_agree_in_every_text_are_copies(tmp_path):
    rows = [["q", "a", "b", 0], ["q", "a", "c", 1], ["", "", "d", 1], ["", "", "", 1]]
    table = pd.DataFrame(rows, columns=[*COLUMNS, "label"])
    table.to_csv(tmp_path / "train.csv", index=False)
    table[:1].iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "valid.tsv", sep="\t")
    task = tasks.classification(COLUMNS, "label")
    train, valid = corpus.splits(tmp_path / "train.csv", tmp_path / "valid.tsv", task)
    assert task.paired and [row.texts for row in valid] == [("q", "a", "b")]
    assert [row.shown for row in train] == ["q | a | c", "d"]
    assert baselines._words(train.head()[0]) == ["q", "2:a", "3:c"]

    with pytest.raises(InputError, match="names a column twice"):
        tasks.classification(["prompt", "Prompt"], "label")
    with pytest.raises(InputError, match="Give several as a list"):
        corpus.read(tmp_path / "train.csv", tasks.classification("prompt,answer a", "label"), "X")


def test_a_model_remembers_its_columns_and_needs_as_many(tmp_path):
    models = [test_recall.model(tmp_path / name, TEXT_COLUMN=COLUMNS) for name in "ab"]
    remembered = recall.inputs(models, fallbacks={"TEXT_COLUMN": "text"}, TEXT_COLUMN=None)
    assert remembered == {"TEXT_COLUMN": COLUMNS}
    assert recall.inputs(models, TEXT_COLUMN=["x", "y", "z"]) == {"TEXT_COLUMN": ["x", "y", "z"]}
    with pytest.raises(InputError, match="another number of columns"):
        recall.inputs(models, TEXT_COLUMN="text")
    assert recall.inputs(models, is_training=True, TEXT_COLUMN="text") == {"TEXT_COLUMN": "text"}
