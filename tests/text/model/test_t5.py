import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

from common import batching, compiled
from common.errors import InputError
from common.models.generation import Generator
from common.text import generation, lossless, t5_pretrained
from common.text.model import T5, t5
from tests import support, tiny_models
from tests.text import helpers

Reference = transformers.T5ForConditionalGeneration
PROMPTS = [
    "translate English to German: The house is small, but the garden is wonderful.",
    "question: Where is the ferry? context: The ferry waits at the old fort.",
    "summarize: The river rose all night. By morning the road was under water and no bus ran.",
]


REAL = ["google-t5/t5-small", "google/flan-t5-small"]
SLOWLY_ON_TENSORFLOW = [pytest.mark.both_backends, pytest.mark.slow]


@pytest.mark.both_backends
@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints_match_transformers_before_and_after_export(name, tmp_path):
    model, checkpoint = helpers.load_t5(name)
    t5_pretrained.export(model, checkpoint.tokenizer, tmp_path)
    rows = transformers.AutoTokenizer.from_pretrained(tmp_path)(PROMPTS).input_ids
    batch, targets = helpers.as_batch(rows, 40, 4), np.array([row[:9] for row in rows])
    logits = compiled.function(model, model)({**batch, "targets": batching.fill(targets, 4, "i")})

    for reference in (
        Reference.from_pretrained(name).eval(),
        support.load_strictly(Reference, tmp_path),
    ):
        with torch.no_grad():
            expected = reference(**helpers.as_torch(rows), labels=torch.tensor(targets)).logits
        np.testing.assert_allclose(logits[:3], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "name", [*REAL, *(pytest.param(name, marks=SLOWLY_ON_TENSORFLOW) for name in REAL)]
)
def test_real_checkpoints_generate_as_transformers_does(name):
    model, reference = helpers.load_t5(name)[0], Reference.from_pretrained(name).eval()
    rows = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids
    for method, beams in (("greedy", 1), ("beam", 4)):
        generate = Generator(model, 24, generation.Decoding(method, beams))
        found = generate(helpers.as_batch(rows, 40, 4))[:3]
        assert found == helpers.generate(reference, rows, 24, num_beams=beams)


@pytest.mark.both_backends
@pytest.mark.parametrize(("form", "projected"), [("original", True), ("v1.1", False)])
def test_loss_and_gradients_match_transformers_despite_padding_and_filler(
    tmp_path, monkeypatch, form, projected
):
    monkeypatch.setattr(t5, "projecting_pays", lambda *sizes: projected)
    reference = helpers.save_t5(tmp_path, form)
    *rows, long, short = helpers.random_ids(30, 5, 17, 2)
    labels = helpers.as_torch([long, short], fill=-100)["input_ids"]
    expected = reference(**helpers.as_torch(rows), labels=labels).loss
    expected.backward()

    model, _ = helpers.load_t5(tmp_path, dropout=0)
    targets = batching.pad([long, short], (3, 54), np.int32)
    weights = ((targets > 0) / 19).astype("float32")
    inputs = {**helpers.as_batch(rows, 40, 3), "targets": targets}
    links = model.weight_links()
    loss, gradients = support.loss_and_gradients(model, links, inputs, targets, weights)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert len(links) == len(model.weights)
    support.assert_gradients_match(gradients, reference)


def test_unprojected_attention_takes_the_same_step_with_dropout_on(monkeypatch):
    moves = []
    for projected in (True, False):
        monkeypatch.setattr(t5, "projecting_pays", lambda *sizes, answer=projected: answer)
        moves.append(tiny_models.two_steps("text_to_text")[3])
    assert np.abs(moves[0]).max() > 1e-3
    np.testing.assert_allclose(*moves, atol=2e-6)


def test_only_short_targets_go_without_keys_and_values():
    small = transformers.T5Config()
    assert [t5.projecting_pays(small, 200, size) for size in (8, 32, 64, None)] == [0, 0, 1, 1]


def test_mt5_matches_transformers_before_and_after_export(tmp_path):
    config = transformers.MT5Config(**T5.tiny, num_decoder_layers=1)
    reference = support.random_model(transformers.MT5ForConditionalGeneration, config)
    reference.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(reference.shared.weight))
    reference.save_pretrained(tmp_path)
    t5_pretrained.open_checkpoint("tiny").tokenizer.save(tmp_path)
    model, checkpoint = helpers.load_t5(tmp_path)
    (folder := tmp_path / "export").mkdir()
    t5_pretrained.export(model, checkpoint.tokenizer, folder)

    row, target = helpers.random_ids(9, 5)
    logits = compiled.function(model, model)(
        {**helpers.as_batch([row], 9), "targets": np.int32([target])}
    )
    for theirs in (reference, support.load_strictly(transformers.AutoModelForSeq2SeqLM, folder)):
        expected = theirs(**helpers.as_torch([row]), labels=torch.tensor([target])).logits
        np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (8, 12), (64, 256)])
def test_position_buckets_match_transformers(buckets, reach, causal):
    offsets = torch.arange(-reach, reach + 1)
    expected = T5Attention._relative_position_bucket(offsets, not causal, buckets, reach)
    assert t5.position_buckets(buckets, reach, causal=causal).tolist() == expected.tolist()
    far = torch.arange(-3 * reach, 3 * reach)
    first, last = t5.bucket_ranges(buckets, reach, causal=causal)
    places, found = np.nonzero((far.numpy()[:, None] >= first) & (far.numpy()[:, None] <= last))
    expected = T5Attention._relative_position_bucket(far, not causal, buckets, reach)
    assert (places.tolist(), found.tolist()) == (list(range(len(far))), expected.tolist())


@pytest.mark.both_backends
def test_bfloat16_gives_a_finite_loss_and_still_generates(tmp_path):
    reference = helpers.save_t5(tmp_path, "v1.1")
    *rows, target = helpers.random_ids(9, 6)
    expected = reference(**helpers.as_torch(rows), labels=torch.tensor([target])).loss.item()
    with support.bfloat16():
        model, _ = helpers.load_t5(tmp_path, dropout=0)
        batch, targets = helpers.as_batch(rows, 16), np.array([target], np.int32)
        assert len(Generator(model, 3, generation.Decoding("beam"))(batch)[0]) == 3
        loss, _ = support.loss_and_gradients(
            model, [], {**batch, "targets": targets}, targets, np.full((1, 6), 1 / 6, "float32")
        )
    assert loss == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("form", helpers.T5_FORMS)
def test_new_tokens_get_new_rows_and_old_tokens_keep_theirs(tmp_path, form):
    reference = helpers.save_t5(tmp_path / "in", form)
    checkpoint = t5_pretrained.open_checkpoint(str(tmp_path / "in"))
    old = len(checkpoint.tokenizer)
    chosen = lossless.extend(checkpoint.tokenizer, map(chr, range(0x980, 0x9FF)))
    t5_pretrained.export(t5_pretrained.build_model(checkpoint, chosen), chosen, tmp_path)
    exported = support.load_strictly(Reference, tmp_path)
    for name in ("shared", "lm_head"):
        table = getattr(exported, name).weight
        assert len(table) == len(table.unique(dim=0)) == 512 >= len(chosen)
        assert torch.equal(table[:old], getattr(reference, name).weight[:old])


def test_a_checkpoint_without_its_own_head_or_its_tokenizer_is_refused(tmp_path):
    helpers.save_t5(tmp_path, "v1.1")
    config, path = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    tensors = safetensors.numpy.load_file(path)
    del tensors["lm_head.weight"]
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(InputError, match=r"missing: lm_head.weight"):
        helpers.load_t5(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="holds no tokenizer"):
        helpers.load_t5(tmp_path)
