import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from common.errors import InputError
from common.hub import tensor_files
from common.speech import pretrained
from common.speech.model import wav2vec2
from tests import support
from tests.speech import helpers


def state_of(model):
    return {link.name: link.to_torch(link.variable.numpy()) for link in model.weight_links()}


def assert_holds(model, state):
    ours = state_of(model)
    for name, tensor in state.items():
        np.testing.assert_array_equal(ours[name], tensor.float(), err_msg=name)


def test_every_weight_has_one_link(tmp_path):
    reference = helpers.save_reference(tmp_path)
    model, _ = helpers.load(tmp_path)
    links = model.weight_links()
    assert sorted(id(link.variable) for link in links) == sorted(map(id, model.weights))
    assert sorted(link.name for link in links) == sorted(reference.state_dict())


@pytest.mark.parametrize("layout", ["sharded", "bin", "weight_g", "bfloat16"])
def test_every_layout_loads_the_same_weights(tmp_path, layout):
    sharding = {"max_shard_size": "20KB"} if layout == "sharded" else {}
    state = helpers.save_reference(tmp_path, **sharding).state_dict()
    path = tmp_path / "model.safetensors"
    if layout == "bin":
        path.unlink()
        torch.save(state, tmp_path / "pytorch_model.bin")
    elif layout == "weight_g":
        old = {new: old for old, new in wav2vec2._OLD_NAMES.items()}
        safetensors.torch.save_file({old.get(name, name): t for name, t in state.items()}, path)
    elif layout == "bfloat16":
        state = {name: tensor.bfloat16() for name, tensor in state.items()}
        safetensors.torch.save_file(state, path)
    assert path.exists() == (layout in ("weight_g", "bfloat16"))
    assert_holds(helpers.load(tmp_path)[0], state)


@pytest.mark.parametrize("model_class", ["Wav2Vec2Model", "Wav2Vec2ForPreTraining"])
def test_a_headless_checkpoint_gets_a_head_and_says_so(tmp_path, capsys, model_class):
    body = helpers.save_reference(tmp_path, model_class=model_class).base_model
    model, tokens = helpers.load(tmp_path, ["আমি"])
    assert_holds(model, {f"wav2vec2.{name}": tensor for name, tensor in body.state_dict().items()})
    printed = capsys.readouterr().out
    assert "Built a vocabulary of 6 tokens" in printed
    assert "Newly initialised (the checkpoint has no CTC head): lm_head.bias, lm_head" in printed
    assert ("project_q.weight" in printed) == (model_class == "Wav2Vec2ForPreTraining")
    assert model.head.kernel.shape == (32, len(tokens))


def test_one_error_lists_every_bad_tensor(tmp_path):
    state = helpers.save_reference(tmp_path).state_dict()
    del state["lm_head.weight"], state["lm_head.bias"]
    state["extra.weight"] = torch.zeros(1)
    state["wav2vec2.encoder.layer_norm.bias"] = torch.zeros(3)
    state["wav2vec2.encoder.layer_norm.weight"][0] = torch.nan
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(InputError) as error:
        helpers.load(tmp_path)
    assert str(error.value).split("\n  ")[1:] == [
        "missing: lm_head.bias",
        "missing: lm_head.weight",
        "unexpected: extra.weight",
        "not finite: wav2vec2.encoder.layer_norm.weight",
        "misshapen: wav2vec2.encoder.layer_norm.bias is (3,), not (32,)",
    ]


@pytest.mark.parametrize("text", ["cab abc", "আমি বাংলা\u09df"])
def test_an_export_works_in_transformers_and_as_model(tmp_path, text):
    helpers.save_reference(tmp_path)
    model, tokens = helpers.load(tmp_path, [text])
    assert (list(tokens.tokens) == helpers.TOKENS) == text.isascii()
    (folder := tmp_path / "export").mkdir()
    pretrained.export(model, tokens, True, folder)

    assert_holds(model, support.load_strictly(transformers.Wav2Vec2ForCTC, folder).state_dict())
    processor = transformers.AutoProcessor.from_pretrained(folder, local_files_only=True)
    assert processor.tokenizer(text).input_ids == tokens.encode(text)
    assert processor.tokenizer.pad_token_id == tokens.blank_id
    assert len(processor.tokenizer) == len(tokens)
    assert helpers.load(folder, [text])[1] == tokens


def test_pretrained_false_reads_only_the_config(tmp_path):
    helpers.save_reference(tmp_path)
    (tmp_path / "model.safetensors").write_text("damaged")
    checkpoint = pretrained.open_checkpoint(str(tmp_path), pretrained=False)
    model = pretrained.build_model(checkpoint, pretrained.choose_vocabulary(checkpoint, ["xy"]))
    assert model.config.do_stable_layer_norm
    assert 0.01 < model.head.kernel.numpy().std() < 0.03
    with pytest.raises(InputError, match=r"model\.safetensors cannot be read"):
        helpers.load(tmp_path)


def test_a_wrong_model_is_refused_early(tmp_path):
    with pytest.raises(InputError, match=r"MODEL=.* is not a folder"):
        helpers.load(tmp_path / "absent")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "whisper"}))
    with pytest.raises(InputError, match="describes a whisper model"):
        helpers.load(tmp_path)


def test_a_bin_file_without_pytorch_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "pytorch_model.bin").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="Install PyTorch"):
        tensor_files.read_folder(tmp_path)
