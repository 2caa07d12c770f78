import json

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from common import paths
from common.errors import InputError
from common.text import corpus, encoding, lossless, roberta_pretrained, survey, t5_pretrained, tasks
from common.text.targets import Targets
from common.text.tasks import Example

PARTS = [" ", "\n", "\t", "\r", "▁", "</s>", "<0x41>", "<unk>", "<extra_id_0>", "the", "য়", "ﬁ"]
ANY_TEXT = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=8).map("".join)


@pytest.fixture(scope="module")
def t5():
    return t5_pretrained.open_checkpoint("google-t5/t5-small", pretrained=False)


@pytest.fixture(scope="module")
def extended(t5):
    return lossless.extend(t5.tokenizer)


@pytest.fixture(scope="module")
def roberta():
    return roberta_pretrained.open_checkpoint("distilbert/distilroberta-base", pretrained=False)


@settings(max_examples=300)
@given(ANY_TEXT)
@example("if a<b:\n\td={1:2}")
def test_any_text_survives_the_extended_tokenizer(extended, text):
    assert not extended.damaged([text])


def test_prose_keeps_its_ids(t5, extended):
    texts = [row.text for row in corpus.read(paths.samples("text/squad*"), tasks.squad(), "X")]
    assert extended.encode(texts) == t5.tokenizer.encode(texts)
    assert lossless.choose(t5.tokenizer, texts) is t5.tokenizer


def test_all_of_mbpp_survives_in_transformers_too(t5, real_data, tmp_path, capsys):
    lines = (real_data / "mbpp/mbpp.jsonl").read_text().splitlines()
    programs = [json.loads(line)["code"] for line in lines]
    chosen = lossless.choose(t5.tokenizer, programs)
    assert "returns 0 of 974 targets intact" in capsys.readouterr().out
    assert not chosen.damaged(programs)

    model = t5_pretrained.build_model(t5_pretrained.open_checkpoint("tiny"), chosen)
    t5_pretrained.export(model, chosen, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    programs.append(" </s> <0x41> ▁ ")
    ids = theirs(programs).input_ids
    assert ids == [[*row, 1] for row in chosen.encode(programs)]
    assert theirs.batch_decode(ids, skip_special_tokens=True) == programs
    reopened = t5_pretrained.open_checkpoint(str(tmp_path)).tokenizer
    assert lossless.choose(reopened, programs) is reopened


@pytest.mark.parametrize("depth", [4, 8, 12])
def test_indentation_is_one_token(extended, depth):
    plain, indented = extended.encode(["x\n return", "x\n" + " " * depth + "return"])
    assert len(indented) == len(plain) + 1


def test_frequent_new_characters_get_one_token_each(t5):
    assert len(lossless.choose(t5.tokenizer, ["বাংলা"] * 5).encode(["বাংলা"])[0]) == 1 + 5


def test_truncation_spares_the_question_and_counts_lost_answers(t5, real_data):
    data = corpus.read(real_data / "squad/dev-v1.1.json", tasks.squad(), "X")
    encode, examples = encoding.for_t5(t5.tokenizer, t5.config, 96, 0), list(data)
    theirs = t5.tokenizer.original(
        [row.text for row in examples], truncation=True, max_length=96, return_offsets_mapping=True
    )
    assert [row.tokens for row in encode(examples)] == theirs.input_ids
    kept = [row.text[: at[-2][1]] for row, at in zip(examples, theirs.offset_mapping, strict=True)]
    assert kept and all(" context: " in text for text in kept)
    lost = sum(len(text) < row.needed for text, row in zip(kept, examples, strict=True))

    training, validation = (
        survey.of(data, encode, training=flag, max_rejected=1) for flag in (True, False)
    )
    assert 0 < lost == training.events["skipped: answer cut off"] == 1002 - training.rows
    assert (validation.rows, validation.events["used: answer cut off"]) == (1002, lost)


def test_a_cut_target_has_no_end_token(t5):
    encode = encoding.for_t5(t5.tokenizer, t5.config, 8, 3)
    whole, cut = encode([Example("", "a", targets=(text,)) for text in ("the the", "the the the")])
    assert (whole.targets, whole.target_cut) == ([8, 8, 1], False)
    assert (cut.targets, cut.target_cut) == ([8, 8, 8], True)


@given(st.integers(1, 20), st.integers(0, 20), st.integers(8, 30))
def test_roberta_inputs_equal_those_of_transformers(roberta, first, second, limit):
    texts = [" one" * first, *([" two" * second] if second else [])]
    encode = encoding.for_roberta(
        roberta.tokenizer, roberta.config, Targets.of([]), limit, paired=second > 0
    )
    expected = roberta.tokenizer.original(*texts, truncation=True, max_length=limit).input_ids
    assert encode([Example("", *texts)])[0].tokens == expected


def test_roberta_takes_512_tokens_and_not_514(roberta):
    encode = encoding.for_roberta(
        roberta.tokenizer, roberta.config, Targets.of([]), 512, paired=False
    )
    assert len(encode([Example("", " one" * 600)])[0].tokens) == 512
    with pytest.raises(InputError, match=r"MAX_INPUT_TOKENS=514.*512 or less"):
        encoding.for_roberta(roberta.tokenizer, roberta.config, Targets.of([]), 514, paired=False)


def test_xlm_roberta_reads_bengali():
    checkpoint = roberta_pretrained.open_checkpoint("FacebookAI/xlm-roberta-base", pretrained=False)
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of([]), 64, paired=True
    )
    texts = ("আমি ভাত খাই", "তুমি বই লেখো")
    tokens = encode([Example("", *texts)])[0].tokens
    assert tokens == checkpoint.tokenizer.original(*texts).input_ids
    assert checkpoint.tokenizer.decode([tokens]) == [" ".join(texts)]
