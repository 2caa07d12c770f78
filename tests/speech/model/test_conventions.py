"""A checkpoint is trained on the blank, the ending and the kind of tokens that it really has."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from common import hub
from common.speech import audio, corpus, decoding, metrics, pretrained
from common.speech.model import conventions
from common.speech.vocabulary import Vocabulary
from tests.speech import helpers

FAIRSEQ = Vocabulary(("<s>", "<pad>", "</s>", "<unk>", "|", "A"), blank_id=1)


@pytest.mark.parametrize(
    ("path", "blank", "ends"),
    [
        ([0, 5, 0, 4, 0], 0, True),
        ([1, 5, 1, 4, 1], 1, True),
        ([1, 5, 4, 5, 1], 1, False),
        ([0, 0, 0, 4, 0], 0, False),
        ([5, 5, 5, 5, 4], 1, False),  # No CTC model's.
    ],
)
def test_conventions_are_read_off_the_frames(path, blank, ends):
    found = conventions.from_paths([path], FAIRSEQ)
    assert (found.blank_id, found.ends_with_delimiter) == (blank, ends)
    assert found.labels("a") == [5, 4][: 1 + ends] and found.labels("") == []


def test_a_conversion_from_fairseq_starts_at_the_loss_of_a_right_one(tmp_path, real_data):
    source = hub.locate("facebook/wav2vec2-base-960h")
    for path in source.glob("*.json"):
        shutil.copyfile(path, tmp_path / path.name)
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    for name, change in {"vocab": {"<s>": 0, "<pad>": 1}, "config": {"pad_token_id": 1}}.items():
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    clips = corpus.read(real_data / "reported/fairseq_blank/clips.csv")[:4]
    checkpoint = pretrained.open_checkpoint(str(tmp_path))
    tokens = pretrained.choose_vocabulary(checkpoint, clips["sentence"].tolist())
    assert (tokens.blank_id, tokens.ends_with_delimiter) == (0, True)

    reference = transformers.Wav2Vec2ForCTC.from_pretrained(source, ctc_loss_reduction="mean")

    def loss(labels_of):
        losses = []
        for clip in clips.itertuples():
            samples = audio.standardise(audio.load(audio.find(clip.path, clip.folders)) / 2**15)
            labels = torch.tensor([labels_of(clip.sentence)])
            losses.append(reference(torch.tensor(samples[None]).float(), labels=labels).loss.item())
        return np.mean(losses)

    assert loss(tokens.labels) < min(2.04, loss(tokens.encode) / 1.5)


def test_an_export_keeps_its_language_blank_and_ending(tmp_path):
    checkpoint = pretrained.open_checkpoint("tiny")
    tokens = Vocabulary(FAIRSEQ.tokens, 0, language="tr", ends_with_delimiter=True)
    pretrained.export(pretrained.build_model(checkpoint, tokens), tokens, True, tmp_path)
    found = helpers.load(tmp_path, ["a"])[1]
    assert (found.blank_id, found.language, found.ends_with_delimiter) == (0, "tr", True)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.decode([0, 5, 0, 5, 4, 0]) == "AA"


def test_phonemes_decode_as_in_transformers_also_after_an_export(tmp_path, real_data):
    folder, said = real_data / "reported/phoneme_vocabulary/model", "tʃ iː p tʃ ɪ p s t ʃ"
    tokens = pretrained.open_checkpoint(str(folder)).vocabulary
    model = pretrained.build_model(pretrained.open_checkpoint("tiny"), tokens)
    pretrained.export(model, tokens, True, tmp_path)
    assert pretrained.open_checkpoint(str(tmp_path)).vocabulary == tokens
    for source in (folder, tmp_path):
        theirs = transformers.AutoTokenizer.from_pretrained(source)
        assert tokens.encode(said) == theirs(said).input_ids
        path = np.array([each for label in tokens.encode(said) for each in (label, label, 0)])
        assert decoding.text(path, tokens) == tokens.decode(tokens.encode(said)) == said
        assert metrics.score([tokens.clean(said)], [theirs.decode(path)])["wer"] == 0
    assert tokens.coverage([said]) == 1 and tokens.coverage(["a map stamp"]) < 0.5
