"""Any checkpoint works as `MODEL`, with its run's `model/` beside it or alone."""

import functools
import json
import shutil
import zlib

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from common import hub, model_folders
from common.errors import InputError
from common.hub import tensor_files
from common.motion import data as motion_data
from common.motion import pretrained as motion
from common.motion.raster import Geometry
from common.speech import pretrained as speech
from common.text import ensembles, lossless, recall
from common.text import roberta_pretrained as roberta
from common.text import t5_pretrained as t5
from tests import support
from tests.speech import helpers as speech_helpers
from tests.text import helpers as text_helpers

RELEASED = support.ROOT / "tests/stored/releases/ab351d8/runs"
SAVED = "checkpoints/step-000000002.safetensors"
LABELS = ["no", "yes", "maybe"]


def load(notebook, model):
    """Return the model that a notebook predicts with."""
    if notebook == "02":
        checkpoint = speech.open_checkpoint(str(model))
        return speech.build_model(checkpoint, speech.own_vocabulary(checkpoint))
    if notebook == "07":
        checkpoint = motion.open_checkpoint(str(model))
        is_known = isinstance(checkpoint.geometry, Geometry)
        return motion.build_model(
            checkpoint, checkpoint.geometry if is_known else Geometry(32, 2.0)
        )
    return {"04": text_helpers.load_t5, "05": text_helpers.load_roberta}[notebook](model)[0]


def assert_holds(model, tensors):
    np.testing.assert_equal({link.name: link.value for link in model.weight_links()}, dict(tensors))


def train_a_little(model):
    chance = np.random.default_rng(len(model.weights))
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + 0.05 * chance.standard_normal(weight.shape, np.float32))


def write_checkpoint(path, model, first, *, pretrained=True, **identity):
    """Write a checkpoint of format version 1."""
    fixed = getattr(model, "fixed", ())
    tensors = {f"model/{v.path}": v.numpy() for v in model.variables if v.path not in fixed}
    stored = {name: {"shown": str(own), "compared": own} for name, own in identity.items()}
    began = hub.fingerprint(str(first), pretrained=pretrained)
    stored["MODEL"] = {"shown": str(began), "compared": began.checksum}
    state = {"step": 2, "identity": stored, "settings": {}, "progress": {"stale": []}}
    tensors["state"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        described = f"{name} {tensor.dtype} {tensor.shape}".encode()
        checksum = zlib.crc32(described + tensor.tobytes(), checksum)
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(
        tensors, path, {tensor_files.FORMAT_KEY: "1", "crc32": str(checksum)}
    )


def write_run(folder, model, export, first, **identity):
    """Write a checkpoint, its export as `expected/`, and that of a later step as `run/model`."""
    train_a_little(model)
    write_checkpoint(folder / "run" / SAVED, model, first, **identity)
    for name in ("expected", "run/model"):
        (folder / name).mkdir()
        export(folder / name)
        train_a_little(model)
    return folder / "run" / SAVED


def classifier_run(folder, first, lora_rank=2):
    checkpoint = roberta.open_checkpoint(str(first))
    model = roberta.build_model(checkpoint, LABELS, seed=5, lora_rank=lora_rank)
    export = functools.partial(roberta.export, model, checkpoint.tokenizer)
    return write_run(folder, model, export, first, LABEL_COLUMN=LABELS, SEED=5)


@pytest.mark.parametrize(
    "name", ["02_wav2vec2_ctc", "04_t5_text_to_text", "05_roberta_classifier", "07_lyft_resnet"]
)
def test_a_released_checkpoint_gives_the_export_of_its_step(tmp_path, name):
    """Each run's last step was its best. That of notebook 07 exported a moving average."""
    exported = tensor_files.read_folder(RELEASED / name / "model")
    assert_holds(load(name[:2], RELEASED / name / "checkpoints"), exported)
    assert_holds(load(name[:2], shutil.copy(RELEASED / name / SAVED, tmp_path)), exported)


@pytest.mark.parametrize(("first", "lora_rank"), [("folder", 2), ("tiny", 2), ("folder", 0)])
def test_a_classifier_predicts_as_transformers_does_at_that_step(tmp_path, first, lora_rank):
    if first == "folder":
        text_helpers.save_roberta(first := tmp_path / "first", head="ForMaskedLM")
    saved = classifier_run(tmp_path, first, lora_rank)
    kind, rows = transformers.RobertaForSequenceClassification, text_helpers.random_ids(6, 6)
    expected = support.load_strictly(kind, tmp_path / "expected")(**text_helpers.as_torch(rows))
    for model in (saved, shutil.copy(saved, tmp_path)):
        ours, checkpoint = text_helpers.load_roberta(model)
        assert checkpoint.labels == roberta.targets_of(str(model)).names == tuple(LABELS)
        logits = ours(text_helpers.as_batch(rows, 6))
        np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-5)

    train_a_little(ours)
    roberta.load_weights(ours, str(saved))  # As for the next model of a list.
    assert_holds(ours, tensor_files.read_folder(tmp_path / "expected"))


@pytest.mark.parametrize(("form", "lora_rank"), [("original", 0), ("v1.1", 2)])
def test_a_t5_keeps_its_extended_tokenizer(tmp_path, form, lora_rank):
    text_helpers.save_t5(first := tmp_path / "first", form)
    checkpoint = t5.open_checkpoint(str(first))
    extended = lossless.extend(checkpoint.tokenizer, map(chr, range(0x995, 0x9BA)))
    model = t5.build_model(checkpoint, extended, seed=5, lora_rank=lora_rank)
    assert model.config.vocab_size > checkpoint.config.vocab_size
    saved = write_run(tmp_path, model, functools.partial(t5.export, model, extended), first, SEED=5)

    ours, opened = text_helpers.load_t5(saved)
    rows = extended.encode(["কখ"])
    assert opened.tokenizer.encode(["কখ"]) == rows
    assert_holds(ours, tensor_files.read_folder(tmp_path / "expected"))
    theirs = support.load_strictly(transformers.T5ForConditionalGeneration, tmp_path / "expected")
    expected = theirs(**text_helpers.as_torch(rows), labels=torch.tensor(rows)).logits
    logits = ours(text_helpers.as_batch(rows, len(rows[0])) | {"targets": np.int32(rows)})
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)
    with pytest.raises(InputError, match=r"extended tokenizer.*Set MODEL"):
        t5.open_checkpoint(shutil.copy(saved, tmp_path))


@pytest.mark.parametrize(("adapter", "lora_rank"), [("", 2), ("ben", 0)])
def test_a_frozen_speech_model_gets_its_weights_back(tmp_path, adapter, lora_rank):
    speech_helpers.save_reference(first := tmp_path / "first")
    checkpoint = speech.open_checkpoint(str(first), adapter=adapter)
    tokens = speech.choose_vocabulary(checkpoint, ["আমি" if adapter else "cab"], keep="?")
    model = speech.build_model(checkpoint, tokens, lora_rank=lora_rank)
    export = functools.partial(speech.export, model, tokens, True)
    identity = {"VOCABULARY": "".join(tokens.tokens), "ADAPTER": adapter}
    saved = write_run(tmp_path, model, export, first, **identity)

    for each in (shutil.copy(saved, tmp_path), saved):
        assert speech.open_checkpoint(str(each)).vocabulary == tokens
        ours = load("02", each)
        assert ours.language == adapter
        assert_holds(ours, tensor_files.read_folder(tmp_path / "expected"))
    clip = np.float32(speech_helpers.tone(seconds=0.1)[None])
    theirs = support.load_strictly(transformers.Wav2Vec2ForCTC, tmp_path / "expected")
    logits = ours({"audio": clip, "num_samples": np.int32([clip.size])})
    np.testing.assert_allclose(logits, theirs(torch.tensor(clip)).logits.detach(), atol=1e-3)

    if adapter:  # The export has the frozen weights too, until a later stage trains them.
        model_folders.copy_files(str(saved), tmp_path / "copy")
        shutil.rmtree(first)
        assert_holds(load("02", tmp_path / "copy"), tensor_files.read_folder(tmp_path / "expected"))
        model.fixed = frozenset()
        write_checkpoint(saved.with_stem("step-000000004"), model, "tiny", **identity)
        with pytest.raises(InputError, match="leaves out the weights that were frozen"):
            load("02", saved)


def test_a_head_for_other_labels_is_replaced(capsys):
    run = RELEASED / "05_roberta_classifier"
    from_export, _ = text_helpers.load_roberta(run / "model", LABELS)
    capsys.readouterr()
    from_checkpoint, _ = text_helpers.load_roberta(run / SAVED, LABELS)
    assert "made for other labels" in capsys.readouterr().out
    np.testing.assert_equal(from_checkpoint.get_weights(), from_export.get_weights())


def test_a_first_model_that_has_changed_or_gone_is_named(tmp_path):
    text_helpers.save_roberta(first := tmp_path / "first")
    saved = classifier_run(tmp_path, first)
    shutil.copy(tmp_path / "expected/model.safetensors", first)
    with pytest.raises(InputError, match=f"{saved} leaves out.*{first}, which has changed.*MODEL"):
        load("05", saved)
    shutil.rmtree(first)
    shutil.rmtree(tmp_path / "run/model")
    with pytest.raises(InputError, match=f"{saved} has no config.*{first}, which cannot be found"):
        load("05", saved)


@pytest.mark.parametrize("notebook", ["02", "04", "07"])
def test_a_checkpoint_of_another_notebook_is_refused(tmp_path, notebook):
    saved = RELEASED / "05_roberta_classifier" / SAVED
    with pytest.raises(InputError, match="describes a roberta model"):
        load(notebook, saved)
    with pytest.raises(InputError, match="not a checkpoint of the model that this notebook builds"):
        load(notebook, shutil.copy(saved, tmp_path))


@pytest.mark.parametrize("keeps_size", [False, True])
def test_a_damaged_checkpoint_is_named_once(tmp_path, keeps_size):
    run = support.ROOT / "tests/stored/releases/29f687f/runs/05_roberta_classifier"
    path = max((shutil.copytree(run, tmp_path / "run") / "checkpoints").glob("step-*"))
    whole = bytearray(path.read_bytes())
    whole[len(whole) // 2] ^= 1
    path.write_bytes(whole if keeps_size else whole[:-9])
    with pytest.raises(InputError) as refusal:
        checkpoint = roberta.open_checkpoint(str(path))
        roberta.build_model(checkpoint, checkpoint.targets)
    assert str(refusal.value).startswith(f"{path} is damaged")
    assert str(refusal.value).count("Copy it again, or choose another MODEL.") == 1


def test_a_motion_checkpoint_alone_knows_its_channels_and_asks_for_the_rest(tmp_path):
    checkpoint = motion.open_checkpoint(shutil.copy(RELEASED / "07_lyft_resnet" / SAVED, tmp_path))
    assert checkpoint.modes == 3
    given = {"trained_on": checkpoint.geometry, "valid_chop_frames": 100, "raster_size": 32}
    zarr = support.ROOT / "data_samples/motion/scenes/validate.zarr"
    with pytest.raises(InputError, match="Set RASTER_SIZE and PIXEL_SIZE to those of its run"):
        motion_data.open_splits([], zarr, **given)
    _, valid, _ = motion_data.open_splits([], zarr, pixel_size=2.0, **given)
    assert valid.geometry == Geometry(32, 2.0, history_frames=10)
    with pytest.raises(InputError, match="Set HISTORY_FRAMES=10"):
        motion.build_model(checkpoint, Geometry(32, 2.0, history_frames=1))


def test_a_checkpoint_is_one_model_and_travels_without_the_exported_weights(tmp_path):
    saved = str(RELEASED / "05_roberta_classifier" / SAVED)
    alone = shutil.copy(saved, tmp_path)
    assert list(ensembles.members([saved, alone])) == [saved, alone]
    assert hub.locate(saved) == RELEASED / "05_roberta_classifier/model"
    assert recall.stored(saved) == {}

    model_folders.copy_files(saved, copy := tmp_path / "copy")
    assert [path.name for path in copy.rglob("*.safetensors")] == ["step-000000002.safetensors"]
    assert hub.locate(str(copy)) == copy / "model"
    assert hub.fingerprint(str(copy)).checksum == hub.fingerprint(saved).checksum


def test_a_first_release_keeps_its_blank_and_has_no_closing_delimiter(tmp_path):
    """Its labels took the config's pad token for the blank, though there is a `<s>` as well."""
    speech_helpers.save_reference(first := tmp_path / "first")
    speech_helpers.save_tokenizer(first, ["<s>", "|", "a", "b", "[UNK]", "[PAD]"])
    model = load("02", first)
    for blank in (5, 0):
        model.head.bias.assign(100 * np.eye(6, dtype=np.float32)[blank])
        write_checkpoint(tmp_path / SAVED, model, first, VOCABULARY="<s>|ab[UNK][PAD]")
        tokens = speech.choose_vocabulary(speech.open_checkpoint(str(tmp_path / SAVED)), ["ab"])
        assert (tokens.blank_id, tokens.ends_with_delimiter) == (blank, False)


def test_a_model_in_previous_is_used_only_if_it_is_named(tmp_path):
    for number in (9, 10):
        (discarded := tmp_path / f"run/previous/{number}/model").mkdir(parents=True)
        (discarded / "config.json").write_text("{}")
    for folder in (tmp_path, tmp_path / "run"):
        with pytest.raises(InputError, match=f"holds no model.*Set MODEL to .*{discarded}"):
            hub.locate(str(folder))
    assert hub.locate(str(discarded.parent)) == discarded

    (saved := tmp_path / "run" / SAVED).parent.mkdir()
    saved.touch()
    with pytest.raises(InputError, match=f"the checkpoint {saved}"):
        hub.locate(str(tmp_path / "run"))
