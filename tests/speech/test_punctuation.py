import jiwer
import numpy as np
import pytest
import torch
import transformers

from common.errors import InputError
from common.speech import corpus, pretrained, submission, transcripts, vocabulary
from tests import support
from tests.speech import helpers


@pytest.mark.parametrize(("keep", "raw_wer"), [("", 0.153), ("।,?!-.:'\"", 0)])
def test_a_perfect_hindi_model(real_data, keep, raw_wer):
    given = corpus.read(real_data / "common_voice/hi/validated.tsv")["sentence"].tolist()
    texts = transcripts.normalise(given, "hi").sentences
    tokens = pretrained.choose_vocabulary(
        pretrained.open_checkpoint("tiny"), texts, "auto", "hi", keep
    )
    paths = [np.ravel([[label, tokens.blank_id] for label in tokens.labels(t)]) for t in texts]
    said = submission.sentences(paths, tokens, "hi")
    assert jiwer.wer(given, said) == pytest.approx(raw_wer, abs=5e-4)
    assert said == transcripts.as_scored(given, tokens, "hi")


def test_a_checkpoints_head_grows_and_keeps_its_rows(tmp_path):
    before = helpers.save_reference(tmp_path / "old").lm_head
    checkpoint, texts = pretrained.open_checkpoint(str(tmp_path / "old")), ["Ab, c?", "a! b?"]
    tokens = pretrained.choose_vocabulary(checkpoint, texts, keep="?, a")
    (folder := tmp_path / "new").mkdir()
    pretrained.export(pretrained.build_model(checkpoint, tokens, texts), tokens, True, folder)

    after = support.load_strictly(transformers.Wav2Vec2ForCTC, folder).lm_head
    assert torch.equal(after.weight[:6], before.weight) and torch.equal(after.bias[:6], before.bias)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer("ab, c?").input_ids == tokens.encode(texts[0]) == [1, 2, 7, 0, 3, 6]
    again = pretrained.open_checkpoint(str(folder))
    assert pretrained.choose_vocabulary(again, texts).clean(texts[1]) == "a b?"
    with pytest.raises(InputError, match="has not learned to write !"):
        pretrained.choose_vocabulary(again, [], keep="!?")


def test_letters_that_a_model_cannot_write_stop_training_and_transcribing(tmp_path):
    helpers.save_reference(tmp_path)  # It has a, b and c.
    checkpoint = pretrained.open_checkpoint(str(tmp_path))
    with pytest.raises(InputError, match=r"25% of the text's letters, such as d.*VOCABULARY"):
        pretrained.choose_vocabulary(checkpoint, ["ab cd"], "checkpoint")
    assert len(pretrained.choose_vocabulary(checkpoint, ["ab cd"], "checkpoint", keep="d")) == 7
    pretrained.check_spelling(checkpoint, checkpoint.vocabulary, ["ab cd", ""])
    with pytest.raises(InputError, match=r"75% of the text's letters.*Set MODEL"):
        pretrained.check_spelling(checkpoint, checkpoint.vocabulary, ["a কলম"])


def test_marks_are_kept_in_the_form_that_the_text_takes():
    tokens = vocabulary.build(["ab"]).with_characters("’‐‘")
    assert tokens.clean("a‐b’a") == "a-b'a"
    with pytest.raises(InputError, match=r"KEEP_CHARACTERS.*stands for the space.*।"):
        tokens.with_characters("?|")
