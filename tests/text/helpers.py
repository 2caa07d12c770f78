import json

import numpy as np
import tokenizers
import torch
import transformers

from common import batching, compiled
from common.text import corpus, encoding, lossless, roberta_pretrained, t5_pretrained, tasks
from common.text.model import T5, RobertaClassifier
from common.text.targets import Targets
from tests import support

T5_FORMS = {
    "original": {"feed_forward_proj": "relu"},
    "v1.1": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def edit(path, **settings):
    """Change or add settings in a JSON file, which may be new."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | settings))


def pairs(folder, rows):
    path = write_lines(folder / "pairs.jsonl", [{"input": a, "target": b} for a, b in rows])
    return corpus.read(path, tasks.pairs("input", "target"), "TRAIN_DATA")


def as_batch(rows, length, batch_size=None):
    batch_size = batch_size or len(rows)
    return {
        "tokens": batching.pad(rows, (batch_size, length), np.int32),
        "num_tokens": batching.fill([len(row) for row in rows], batch_size, np.int32),
    }


def random_ids(*lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(3, 200, length).tolist() for length in lengths]


def as_torch(rows, fill=0):
    shape = (len(rows), max(map(len, rows)))
    mask = batching.pad([[1] * len(row) for row in rows], shape, np.int64)
    ids = batching.pad(rows, shape, np.int64, fill)
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def save_t5(folder, form="original"):
    """Save a small random model with transformers, and return it."""
    config = transformers.T5Config(
        **T5.tiny | {"d_kv": 8},  # So that heads x d_kv is not d_model.
        **T5_FORMS[form],
        num_decoder_layers=1,
        decoder_start_token_id=0,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=12,
    )
    model = support.random_model(transformers.T5ForConditionalGeneration, config)
    if form == "v1.1":
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.shared.weight))
    model.save_pretrained(folder)
    lossless.for_tiny_t5().save(folder)
    return model


def load_t5(model, **options):
    checkpoint = t5_pretrained.open_checkpoint(str(model))
    return t5_pretrained.build_model(checkpoint, checkpoint.tokenizer, **options), checkpoint


def save_roberta(folder, family="Roberta", head="ForSequenceClassification", **settings):
    config = getattr(transformers, f"{family}Config")(**RobertaClassifier.tiny, **settings)
    model = support.random_model(getattr(transformers, family + head), config)
    model.save_pretrained(folder)
    lossless.for_tiny_roberta().save(folder)
    return model


def save_decoder(folder, family="Qwen2", head="ForCausalLM", ends_text=False, **settings):
    """Save a random decoder of odd sizes, whose byte tokenizer pads with its end token."""
    special = ["<|end|>", "<|tool|>"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    transformers.Qwen2Tokenizer(
        vocab={piece: number for number, piece in enumerate(pieces)},
        merges=[],
        **dict.fromkeys(("eos_token", "pad_token", "unk_token"), special[0]),
        extra_special_tokens=special[1:],
        add_eos_token=ends_text,
    ).save_pretrained(folder)
    edit(folder / "tokenizer_config.json", add_bos_token=False)  # As Qwen2.5 has it.
    sizes = {"vocab_size": 263, "hidden_size": 36, "intermediate_size": 23, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "eos_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    model = support.random_model(getattr(transformers, family + head), config, scale=0.2)
    model.save_pretrained(folder)
    return model


def assert_real_weights_match(name, texts, length, folder):
    """Compare logits and gradients with those of the published model under our new head."""
    model, checkpoint = load_roberta(name, labels := ["a", "b", "c"], dropout=0)
    encode = encoding.for_roberta(
        checkpoint.tokenizer, checkpoint.config, Targets.of(labels), 0, paired=False
    )
    inputs = as_batch([row.tokens for row in encode([tasks.Example("", t) for t in texts])], length)
    model.head.kernel.assign(np.random.default_rng(0).normal(0, 0.05, model.head.kernel.shape))
    logits = compiled.function(model, model)(inputs)

    roberta_pretrained.export(model, checkpoint.tokenizer, folder)
    reference = support.load_strictly(transformers.AutoModelForSequenceClassification, folder)
    published = transformers.AutoModel.from_pretrained(name, dtype="float32").eval()
    setattr(reference, model.prefix, published)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    theirs = {key: torch.tensor(theirs[key]) for key in ("input_ids", "attention_mask")}
    expected = reference(**theirs, labels=torch.tensor([0, 2]))
    np.testing.assert_allclose(logits, expected.logits.detach(), rtol=0, atol=1e-3)
    assert np.ptp(logits, axis=0).max() > 0.05
    expected.loss.backward()
    batch = inputs, np.int32([[0], [2]]), np.float32([[0.5], [0.5]])
    _, gradients = support.loss_and_gradients(model, model.weight_links(), *batch)
    support.assert_gradients_match(gradients, reference)


def load_roberta(model, labels=None, **options):
    checkpoint = roberta_pretrained.open_checkpoint(str(model))
    built = roberta_pretrained.build_model(checkpoint, labels or checkpoint.labels, **options)
    return built, checkpoint


def generate(reference, rows, max_tokens, **options):
    """Return what transformers writes for each row alone, without the start token."""
    options |= {"max_new_tokens": max_tokens, "do_sample": False}
    return [reference.generate(**as_torch([row]), **options)[0, 1:].tolist() for row in rows]
