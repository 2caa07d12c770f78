import gzip
import json
import shutil

import huggingface_hub
import pytest
import transformers

from common import model_folders, outputs
from common.errors import InputError
from common.speech import decoding, language_model, lm_folder, pretrained, vocabulary
from common.speech.ngram import kneser_ney
from tests import support
from tests.speech import helpers


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An output folder of notebook 03, whose `LM` was gzipped."""
    helpers.save_reference(source := tmp_path_factory.mktemp("source"))
    model, tokens = helpers.load(source)
    folder = outputs.prepare(tmp_path_factory.mktemp("run"), ["model"])
    kneser_ney.write(["a b", "ab c"], 2, folder / "lm.arpa")
    (source / "lm.gz").write_bytes(gzip.compress((folder / "lm.arpa").read_bytes()))
    lm_folder.write(folder, model, True, decoding.BeamSearch(source / "lm.gz", tokens), 0.75, 3)
    outputs.release()
    return folder


def test_the_layout_is_the_one_that_pyctcdecode_reads(run):
    """pyctcdecode 0.5.0 wants exactly these files and keys, and floats."""
    inner = run / "model/language_model"
    assert sorted(path.name for path in inner.iterdir()) == [
        "attrs.json",
        "lm.arpa",
        "unigrams.txt",
    ]
    assert (inner / "lm.arpa").read_bytes() == (run / "lm.arpa").read_bytes()
    assert (inner / "unigrams.txt").read_text() == "a\nb\nab\nc\n"
    assert repr(json.loads((inner / "attrs.json").read_text())) == repr(
        {"alpha": 0.75, "beta": 3.0, "unk_score_offset": -10.0, "score_boundary": True}
    )
    alphabet = json.loads((run / "model/alphabet.json").read_text())
    assert alphabet == {"labels": [" ", "a", "b", "c", "⁇", ""], "is_bpe": False}
    settings = json.loads((run / "model/preprocessor_config.json").read_text())
    assert settings["processor_class"] == "Wav2Vec2ProcessorWithLM"
    support.load_strictly(transformers.Wav2Vec2ForCTC, run / "model")
    assert len(transformers.AutoProcessor.from_pretrained(run / "model").tokenizer) == 6


def test_fairseqs_blank_is_the_empty_label():
    tokens = vocabulary.Vocabulary(("<s>", "<pad>", "<unk>", "|", "a"), blank_id=0)
    assert lm_folder._labels(tokens) == ["", "<s>", "⁇", " ", "a"]


@pytest.mark.parametrize(
    "part", [".", "model", "model/language_model", "model/language_model/lm.arpa"]
)
def test_the_weights_come_with_it_unless_they_are_set(run, part):
    path = language_model.find(str(run / part))
    assert lm_folder.weights(path, None, None, (0.5, 1.5)) == (0.75, 3)
    assert lm_folder.weights(path, 0.5, None, (0.5, 1.5)) == (0.5, 3)


def test_a_bare_file_takes_the_weights_of_its_own_export(run, tmp_path):
    bare = language_model.find(str(run / "lm.arpa"))
    assert lm_folder.weights(bare, None, 0, (0.5, 1.5)) == (0.75, 0)
    (other := shutil.copytree(run, tmp_path / "run") / "lm.arpa").write_text("Another model.")
    assert lm_folder.weights(language_model.find(str(other)), None, 0, (0.5, 1.5)) == (0.5, 0)


def test_our_export_brings_it_also_to_kaggle_and_a_published_one_is_mentioned(
    run, tmp_path, capsys
):
    model_folders.copy_files(str(run), copy := tmp_path / "copy")
    assert lm_folder.brought_by(pretrained.open_ensemble(copy)) == str(copy / "language_model")
    (copy / "decoder.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match=r"decoder\.json"):
        lm_folder.brought_by(pretrained.open_ensemble(copy))
    (copy / "decoder.json").unlink()
    assert not lm_folder.brought_by(pretrained.open_ensemble(copy))
    assert "To use it, set LM" in capsys.readouterr().out


def test_a_published_one_is_found_beside_pytorchs_bin_or_by_its_hub_name(
    run, tmp_path, monkeypatch
):
    inner = shutil.copytree(run / "model/language_model", tmp_path / "language_model")
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    (inner / "lm.arpa").unlink()
    (inner / "5gram.bin").write_bytes(b"mmap lm http")

    def download(name, allow_patterns, ignore_patterns):
        assert (name, allow_patterns, ignore_patterns) == ("made/up", ["language_model/*"], None)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert (
        language_model.find(str(tmp_path)) == language_model.find("made/up") == inner / "5gram.bin"
    )
    (inner / "attrs.json").write_text('{"alpha": "high"}')
    with pytest.raises(InputError, match=r"attrs.json \(LM\): alpha must be a number"):
        lm_folder.weights(inner / "5gram.bin", None, None)


def test_only_an_export_that_is_ours_and_is_not_read_gives_way(run, tmp_path):
    assert (
        lm_folder.outputs_in(run, ["elsewhere", ""])
        == lm_folder.outputs_in(tmp_path, [])
        == ["model"]
    )
    assert (
        lm_folder.outputs_in(run, [str(run / "model")])
        == lm_folder.outputs_in(run, [str(run)])
        == []
    )
    (outputs.prepare(tmp_path, ["model"]) / "model").mkdir()  # As notebook 02's.
    assert lm_folder.outputs_in(tmp_path, []) == []
