"""What would change transformers' predictions is used, or named before any weights are fetched."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import errors

from common import hub, model_folders, offline
from common.errors import InputError
from common.hub import advice, downloads, tensor_files
from common.models import layers, loader
from common.motion import pretrained as motion
from common.speech import pretrained as speech
from common.speech.model import Wav2Vec2ForCTC
from common.text import encoding, roberta_pretrained, t5_pretrained
from common.text.model import CLASSIFIERS, T5, RobertaClassifier
from common.text.tasks import Example
from tests import support
from tests.text import helpers

OPEN = {"bert": roberta_pretrained, "t5": t5_pretrained, "wav2vec2": speech, "resnet": motion}
DEBERTA_V3 = {
    **{"hidden_size": 768, "num_attention_heads": 12, "relative_attention": True},
    **{"position_buckets": 256, "norm_rel_ebd": "layer_norm", "share_att_key": True},
    **{"pos_att_type": "p2c|c2p", "position_biased_input": False, "type_vocab_size": 0},
}
KINDS = [*CLASSIFIERS, T5, Wav2Vec2ForCTC]
ROWS = helpers.random_ids(5, 9)


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """Serve `repository` under any name. `snapshot` shows what was downloaded."""
    repository, snapshot = tmp_path / "repository", tmp_path / "snapshots/main"
    repository.mkdir()

    def download(name, local_dir=snapshot, **patterns):
        files = [p.relative_to(repository).as_posix() for p in repository.rglob("*") if p.is_file()]
        for file in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            (target := Path(local_dir, file)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(repository / file, target)
        return str(local_dir)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(downloads, "download", downloads.download.__wrapped__)
    return SimpleNamespace(repository=repository, snapshot=snapshot)


def follow_advice(open_checkpoint, model, match):
    """Run the lines that the refusal prints, and open the folder that it names."""
    with pytest.raises(InputError, match=match) as refusal:
        open_checkpoint(str(model))
    first, *lines = str(refusal.value).split("\n    ")
    exec("\n".join(line for line in lines if not line.startswith("%pip")), {})
    return open_checkpoint(re.search(r"set MODEL='(.*)':", first)[1])


def logits(checkpoint, batch):
    return np.asarray(roberta_pretrained.build_model(checkpoint, checkpoint.targets)(batch))


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("bert", {"model_type": "gemma2"}, "gemma2"),
        ("bert", {"model_type": "qwen2", "use_sliding_window": True}, "sliding_window=4096"),
        ("bert", {"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ("bert", {"model_type": "llama", "partial_rotary_factor": 0.5}, "partial_rotary"),
        ("bert", {"model_type": "llama", "attn_logit_softcapping": 50.0}, "softcapping"),
        ("bert", {"model_type": "llama", "is_causal": False}, "is_causal"),
        (
            "bert",
            {"model_type": "modernbert", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            "linear",
        ),
        ("bert", {"model_type": "t5"}, "describes a t5"),
        ("bert", {"model_type": None}, "no model_type"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("bert", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("bert", {"hidden_size": "wide"}, "hidden_size"),
        ("bert", {"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ("bert", {"transformers_weights": "best.safetensors"}, "transformers_weights"),
        ("bert", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ("bert", {"model_type": "deberta-v2"}, "relative_attention=False"),
        ("bert", {}, "holds no tokenizer"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "mish"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ("wav2vec2", {"add_adapter": True}, "add_adapter"),
        ("wav2vec2", {"architectures": ["Wav2Vec2ForSequenceClassification"]}, "architectures"),
        ("resnet", {"hidden_act": "silu"}, "hidden_act"),
    ],
)
def test_a_refusal_names_the_setting_and_downloads_no_weights(fake_hub, family, settings, named):
    (fake_hub.repository / "config.json").write_text(json.dumps({"model_type": family, **settings}))
    (fake_hub.repository / "model.safetensors").touch()
    with pytest.raises(InputError, match=named):
        OPEN[family].open_checkpoint("owner/model")
    assert [path.name for path in fake_hub.snapshot.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "gemma2"},
        {"architecture": "vit_base"},
        {"architecture": "resnet18", "model_args": {"act_layer": "silu"}},
    ],
)
def test_a_kit_takes_no_model_that_no_notebook_takes(fake_hub, tmp_path, settings):
    (fake_hub.repository / "config.json").write_text(json.dumps(settings))
    (fake_hub.repository / "model.safetensors").touch()
    with pytest.raises(InputError, match=r"gemma2|vit_base|model_args"):
        offline.write_kit(["owner/model"], tmp_path)
    assert not tensor_files.find(fake_hub.snapshot)


@pytest.mark.parametrize(
    ("model_type", "architecture", "settings"),
    [
        ("wav2vec2", "Wav2Vec2ForPreTraining", {"feat_extract_norm": "layer"}),  # XLS-R
        ("wav2vec2", "Wav2Vec2ForCTC", {"adapter_attn_dim": 16, "add_adapter": False}),  # MMS
        ("deberta-v2", None, DEBERTA_V3),
        ("deberta-v2", None, DEBERTA_V3 | {"conv_act": "gelu", "attention_head_size": 64}),
        ("mt5", "MT5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu"}),
        ("t5", "T5ForConditionalGeneration", {"tokenizer_class": "ByT5Tokenizer"}),
        ("t5", "T5WithLMHeadModel", {"output_past": True, "n_positions": 512}),
        ("qwen2", "Qwen2ForCausalLM", {"sliding_window": 32768, "use_sliding_window": False}),
        ("modernbert", "ModernBertForMaskedLM", {"position_embedding_type": "sans_pos"}),  # mmBERT
        ("electra", "ElectraForPreTraining", {"embedding_size": 128, "summary_type": "first"}),
        ("bert", "BertForMaskedLM", {"pruned_heads": {}, "directionality": "bidi"}),
    ],
)
def test_the_settings_of_published_models_are_taken(tmp_path, model_type, architecture, settings):
    named = {"model_type": model_type, "architectures": architecture and [architecture]}
    helpers.edit(tmp_path / "config.json", **named, **settings, gradient_checkpointing=False)
    assert loader.open_model(str(tmp_path), KINDS).config.model_type == model_type


def test_every_listed_activation_is_that_of_transformers():
    values = np.linspace(-3, 3, 13, dtype=np.float32)
    for name in layers.ACTIVATIONS:
        expected = transformers.activations.ACT2FN[name](torch.tensor(values))
        np.testing.assert_allclose(layers.activation(name)(values), expected, atol=1e-5)


def test_a_config_with_no_type_is_named_and_the_advice_works(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = real_data / "reported/config_names_no_type/model"
    checkpoint = follow_advice(roberta_pretrained.open_checkpoint, folder, "has no model_type")
    model = roberta_pretrained.build_model(checkpoint, ["a", "b"])
    stored = tensor_files.read_folder(folder)
    (words,) = (tensor for name, tensor in stored.items() if "word_embeddings" in name)
    np.testing.assert_array_equal(model.words.table.numpy(), words)


@pytest.mark.parametrize("files", [["config.json"], ["config.json", "tokenizer_config.json"]])
def test_a_hub_model_with_code_of_its_own_can_be_taken_as_plain(fake_hub, files):
    helpers.save_roberta(fake_hub.repository)
    for file in files:
        helpers.edit(fake_hub.repository / file, auto_map={"AutoModel": "mine.Model"})
    assert follow_advice(roberta_pretrained.open_checkpoint, "owner/model", "auto_map").targets
    with pytest.raises(InputError, match="exists already"):
        model_folders.edited_copy("owner/model", advice.COPY, {})


def test_an_export_may_keep_the_auto_map_of_its_base_but_not_the_code(tmp_path):
    stored = support.ROOT / "tests/stored/releases/ab351d8/runs/05_roberta_classifier/model"
    folder = shutil.copytree(stored, tmp_path / "model")
    helpers.edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["mine.Split", None]})
    assert roberta_pretrained.open_checkpoint(str(folder)).targets
    (folder / "mine.py").touch()
    with pytest.raises(InputError, match=r"tokenizer_config\.json has an auto_map"):
        roberta_pretrained.open_checkpoint(str(folder))


@pytest.mark.parametrize("config", ['{"epochs": 3}', '{"model_type": "resnet"}'])
def test_a_model_below_a_config_that_has_none_is_named(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    helpers.save_roberta(tmp_path / "best")
    with pytest.raises(InputError, match=f"There is a model in {tmp_path}/best"):
        tensor_files.read_folder(motion.open_checkpoint(str(tmp_path)).folder)


def test_a_hub_model_one_folder_down_is_named_and_the_advice_works(fake_hub):
    helpers.save_roberta(fake_hub.repository / "best")
    checkpoint = follow_advice(roberta_pretrained.open_checkpoint, "owner/model", "folders: best")
    assert tensor_files.find(checkpoint.folder)
    assert not list(fake_hub.snapshot.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("kind", "status", "is_wrapped", "advice"),
    [
        (errors.GatedRepoError, 401, False, "gated"),
        (errors.HfHubHTTPError, 403, True, "gated"),
        (errors.HfHubHTTPError, 429, True, "rate"),
        (errors.HfHubHTTPError, 429, False, "rate"),
        (errors.RepositoryNotFoundError, 401, False, "spelling"),
    ],
)
def test_a_refusal_of_the_hub_names_the_token(monkeypatch, kind, status, is_wrapped, advice):
    def refuse(name, **options):
        error = kind("", response=SimpleNamespace(status_code=status, headers={}, request=None))
        if is_wrapped:
            raise errors.LocalEntryNotFoundError("") from error
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(InputError, match=f"{advice}.*HF_TOKEN") as refusal:
        hub.locate("owner/refused")
    assert ("spelling" in str(refusal.value)) == (advice == "spelling")


def test_an_adapter_beside_its_base_is_named_and_merges_as_transformers_applies_it(
    real_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder, rows = real_data / "reported/peft_adapter/model", [[2, 7, 9, 11, 3], [2, 12, 3]]
    checkpoint = follow_advice(roberta_pretrained.open_checkpoint, folder, "PEFT adapter.*merged")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = reference(**helpers.as_torch(rows)).logits.detach()
    np.testing.assert_allclose(logits(checkpoint, helpers.as_batch(rows, 8)), expected, atol=1e-4)
    assert roberta_pretrained.open_checkpoint(str(folder), pretrained=False).folder is None


@pytest.mark.parametrize("place", ["owner/adapter", "repository", "above its base"])
def test_an_adapter_alone_is_named_and_merges_with_its_own_head(fake_hub, tmp_path, place):
    base = fake_hub.repository / "base" if place == "above its base" else tmp_path / "base"
    helpers.save_roberta(base, head="ForMaskedLM")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    recipe = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, use_rslora=True)
    (reference := peft.get_peft_model(model, recipe).eval()).save_pretrained(fake_hub.repository)
    name = "repository" if place == "above its base" else place
    checkpoint = follow_advice(roberta_pretrained.open_checkpoint, name, "PEFT adapter")
    expected = reference(**helpers.as_torch(ROWS, 1)).logits.detach()
    merged = support.load_strictly(type(model), checkpoint.folder)
    np.testing.assert_allclose(
        merged(**helpers.as_torch(ROWS, 1)).logits.detach(), expected, atol=1e-4
    )
    assert checkpoint.labels == ("0", "1", "2")


def test_an_adapter_that_does_not_fit_its_base_is_not_merged(real_data, tmp_path):
    source = real_data / "reported/peft_adapter/model"
    folder = shutil.copytree(source, tmp_path / "model", copy_function=shutil.copyfile)
    helpers.edit(folder / advice.PEFT_CONFIG, target_modules=["query"])
    for base, message in (("", "Set `base`"), (str(folder), r"value\.lora_A.*lacks")):
        with pytest.raises(InputError, match=message):
            model_folders.merge_adapter(str(folder), tmp_path / "merged", base)
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("family", ["t5", "wav2vec2"])
def test_adapters_of_the_other_notebooks_merge_too(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    if family == "t5":
        model, options = helpers.save_t5(tmp_path / "model"), {"task_type": "SEQ_2_SEQ_LM"}
    else:
        config = transformers.Wav2Vec2Config(**Wav2Vec2ForCTC.tiny)
        model = support.random_model(transformers.Wav2Vec2ForCTC, config)
        model.save_pretrained("model")
        options = {"target_modules": ["q_proj"]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
    adapted.save_pretrained("model")
    expected = adapted.merge_and_unload().state_dict()
    merged = tensor_files.read_folder(
        follow_advice(OPEN[family].open_checkpoint, "model", "PEFT").folder
    )
    queries = [name for name in expected if re.search(r"\.q(_proj)?\.weight", name)]
    assert queries and all(np.allclose(merged[name], expected[name], atol=1e-6) for name in queries)


def test_other_formats_optimizer_state_and_unused_adapters_are_ignored(real_data, tmp_path):
    reference = helpers.save_roberta(tmp_path)
    for name in ("pytorch_model.bin", "tf_model.h5", "flax_model.msgpack", "optimizer.pt"):
        (tmp_path / name).write_bytes(b"not read")
    shutil.copytree(real_data / "reported/peft_adapter/model", tmp_path / "checkpoint-9")
    shutil.copy(tmp_path / "checkpoint-9/adapter_model.safetensors", tmp_path)
    model, _ = helpers.load_roberta(tmp_path)
    for link in model.weight_links():
        np.testing.assert_array_equal(link.value, reference.state_dict()[link.name])


def test_a_roberta_with_two_segments_reads_them(tmp_path):
    config = transformers.RobertaConfig(**RobertaClassifier.tiny | {"type_vocab_size": 2})
    reference = support.random_model(transformers.RobertaForSequenceClassification, config)
    reference.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[UNK]\n[PAD]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    opened = roberta_pretrained.open_checkpoint(str(tmp_path))
    encode = encoding.for_roberta(opened.tokenizer, opened.config, opened.targets, 0, paired=True)
    batch = helpers.as_batch([encode([Example("", "a b", "b b a")])[0].tokens], 8)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        "a b", "b b a", return_tensors="pt"
    )
    np.testing.assert_allclose(
        logits(opened, batch), reference(**theirs).logits.detach(), atol=1e-4
    )


def test_audio_settings_come_from_the_file_that_transformers_prefers(tmp_path):
    transformers.Wav2Vec2Config().save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=True).save_pretrained(tmp_path)
    nested = tmp_path / "processor_config.json"
    nested.write_text('{"feature_extractor": {"do_normalize": false}}')
    theirs = transformers.Wav2Vec2FeatureExtractor.from_pretrained(tmp_path)
    assert speech.open_checkpoint(str(tmp_path)).normalises is theirs.do_normalize is False
    nested.write_text('{"feature_extractor": {"sampling_rate": 8000}}')
    with pytest.raises(InputError, match="sampling_rate=8000"):
        speech.open_checkpoint(str(tmp_path))


def test_checking_a_model_for_a_kit_starts_no_device(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    done = support.python(
        f"from common.cli import catalogue; catalogue.check_model({str(tmp_path)!r})\n"
        "from jax._src import xla_bridge; print(xla_bridge.backends_are_initialized())"
    )
    assert done.stdout.split() == ["False"], done.stderr
