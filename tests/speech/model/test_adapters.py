"""MMS, on random checkpoints of the published form: the real ones cannot be fetched here."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

from common import offline, training
from common.cli import wheels
from common.errors import InputError
from common.hub import downloads, tensor_files
from common.speech import pretrained
from tests import support

LETTERS = {"eng": "abc", "ben": "কখগঘঙ", "tur": "aç"}
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "|"]
AUDIO = np.random.default_rng(0).normal(size=(1, 2000)).astype("float32")
INPUTS = {"audio": AUDIO, "num_samples": np.int32([2000])}


def write_mms(folder, adapter_attn_dim=4):
    """Write a checkpoint with three languages, of which English is the default."""
    import torch

    config = transformers.Wav2Vec2Config(
        **{"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
        **{"intermediate_size": 24, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 4},
        **{"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True},
        **{"num_conv_pos_embedding_groups": 2, "adapter_attn_dim": adapter_attn_dim},
        vocab_size=8,
    )
    (model := support.random_model(transformers.Wav2Vec2ForCTC, config)).save_pretrained(folder)
    if not adapter_attn_dim:
        return folder
    nested = {code: {t: n for n, t in enumerate([*SPECIAL, *own])} for code, own in LETTERS.items()}
    (folder / "vocab.json").write_text(json.dumps(nested))
    (folder / "tokenizer_config.json").write_text('{"target_lang": "eng"}')
    for code, own in nested.items():
        tensors = {name: each.detach() for name, each in model._get_adapters().items()}
        if code != "eng":
            tensors = {name: torch.randn_like(each) / 3 for name, each in tensors.items()}
            tensors |= {"lm_head.weight": torch.randn(len(own), 16)}
            tensors |= {"lm_head.bias": torch.randn(len(own))}
        if code == "tur":
            torch.save(tensors, folder / "adapter.tur.bin")
        else:
            arrays = {name: each.numpy() for name, each in tensors.items()}
            safetensors.numpy.save_file(arrays, folder / f"adapter.{code}.safetensors")
    return folder


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    return write_mms(tmp_path_factory.mktemp("mms"))


def their_logits(folder, language):
    import torch

    model = transformers.Wav2Vec2ForCTC.from_pretrained(folder).eval()
    model.load_adapter(language)
    return model(torch.tensor(AUDIO)).logits.detach().numpy()


@pytest.mark.both_backends
@pytest.mark.parametrize("asked", ["eng", " BEN", "tur"])
def test_each_language_matches_transformers(mms, asked):
    checkpoint, code = pretrained.open_checkpoint(str(mms), adapter=asked), asked.strip().lower()
    tokens = pretrained.own_vocabulary(checkpoint)
    assert tokens.tokens == (*SPECIAL, *LETTERS[code])
    model = pretrained.build_model(checkpoint, tokens)
    np.testing.assert_allclose(model(INPUTS), their_logits(mms, code), atol=1e-4)


@pytest.mark.parametrize("has_adapters", [True, False])
def test_a_new_language_trains_its_own_layers_alone_for_load_adapter(mms, tmp_path, has_adapters):
    base = shutil.copytree(mms, tmp_path / "base") if has_adapters else tmp_path / "base"
    checkpoint = pretrained.open_checkpoint(
        str(base if has_adapters else write_mms(base, None)), adapter="ita"
    )
    tokens = pretrained.choose_vocabulary(checkpoint, texts := ["ab ba"])
    assert "c" not in tokens.tokens  # Though the default language's vocabulary would cover it.
    model = pretrained.build_model(checkpoint, tokens, texts)
    model.compile(training.AdamW(0.1, weight_decay=0.1), jit_compile=True)
    labels = {"labels": np.int32([tokens.encode("ab")]), "num_labels": np.int32([2])}
    model.train_on_batch(INPUTS, labels, np.float32([1]))
    (own := tmp_path / "own").mkdir()
    pretrained.export(model, tokens, True, own)

    then, now = tensor_files.read_folder(base), tensor_files.read_folder(own)
    changed = {name for name in now if not np.array_equal(then.get(name), now[name])}
    assert changed == tensor_files.read_file(own / "adapter.ita.safetensors").keys()
    assert all(".adapter_layer." in name or name.startswith("lm_head.") for name in changed)
    np.testing.assert_allclose(model(INPUTS), their_logits(own, "ita"), atol=1e-4)
    processor = transformers.AutoProcessor.from_pretrained(own, target_lang="ita")
    assert processor.tokenizer("ab").input_ids == tokens.encode("ab")[:2]
    again = pretrained.open_checkpoint(str(own))
    assert again.adapter.name == "ita" and again.vocabulary.tokens == tokens.tokens
    if has_adapters:  # The small file alone teaches the published model the language.
        shutil.copy(own / "adapter.ita.safetensors", base)
        np.testing.assert_allclose(model(INPUTS), their_logits(base, "ita"), atol=1e-4)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("", "has adapters for 3 languages: eng, ben, tur. Set ADAPTER"),
        ("bn", "has no adapter for ADAPTER='bn'"),
        ("../ben", "is not a language code"),
    ],
)
def test_no_language_is_guessed(mms, asked, message):
    with pytest.raises(InputError, match=message):
        pretrained.own_vocabulary(pretrained.open_checkpoint(str(mms), adapter=asked))


def test_a_missing_or_partial_file_and_a_model_of_another_form_are_refused(mms, tmp_path):
    file = shutil.copytree(mms, folder := tmp_path / "mms") / "adapter.ben.safetensors"
    head = {
        name: own
        for name, own in tensor_files.read_file(file).items()
        if name.startswith("lm_head")
    }
    safetensors.numpy.save_file(head, file)
    checkpoint = pretrained.open_checkpoint(str(folder), adapter="ben")
    with pytest.raises(InputError, match=r"adapter.ben.safetensors lacks .*adapter_layer"):
        pretrained.build_model(checkpoint, checkpoint.vocabulary)
    file.unlink()
    with pytest.raises(InputError, match=r"no adapter\.ben\.safetensors"):
        pretrained.open_checkpoint(str(folder), adapter="ben")
    with pytest.raises(InputError, match="needs a model of MMS's or XLS-R's form"):
        pretrained.open_checkpoint("facebook/wav2vec2-base-960h", adapter="ben")


def test_only_the_chosen_language_is_downloaded(mms, tmp_path, monkeypatch):
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)

    def download(name, patterns, parameter):
        for path in (path for pattern in patterns for path in mms.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(downloads, "download", download)
    assert len(pretrained.open_checkpoint("owner/mms", adapter="ben").vocabulary) == 10
    assert [path.name for path in snapshot.glob("adapter.*")] == ["adapter.ben.safetensors"]

    monkeypatch.setattr(wheels, "download_lacking", lambda folder, python: None)
    (kit := tmp_path / "kit").mkdir()
    offline.write_kit(["owner/mms"], kit, ["tur"])
    assert pretrained.open_checkpoint(str(kit / "models/owner--mms"), adapter="tur").adapter.file
