"""The models at their smallest, each with a batch of 16 rows and with dropout on.

One row weighs nothing and the others differ in length, so that no part of the batch is like
the whole.
"""

import numpy as np
import transformers

from common import batching, compiled, training
from common.motion import data, raster
from common.motion.model import resnet
from common.speech.model import Whisper, wav2vec2
from common.text.model import deberta, llama, modernbert, roberta, t5

ROWS = 16


def sample_weight(real):
    return (real / real.sum()).astype("float32")


def lengths(low, high):
    return np.append(np.random.default_rng(0).integers(low, high, ROWS - 1), 0).astype("int32")


def ids(*shape):
    return np.random.default_rng(1).integers(3, 8, shape).astype("int32")


def speech(for_cpu=True):
    shapes = {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
    config = transformers.Wav2Vec2Config(
        **shapes,
        vocab_size=8,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.3,
        mask_time_length=2,
        initializer_range=0.3,
    )
    model, sizes = wav2vec2.Wav2Vec2ForCTC(config, for_cpu=for_cpu), lengths(150, 200)
    clips = [np.random.default_rng(size).normal(size=size) for size in sizes]
    inputs = {"audio": batching.pad(clips, (ROWS, 200), "float32"), "num_samples": sizes}
    targets = {"labels": ids(ROWS, 4), "num_labels": lengths(1, 5)}
    return model, (inputs, targets, sample_weight(sizes > 0))


def text_to_text(for_cpu=True):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=8, decoder_start_token_id=0)
    model = t5.T5(config, own_head=False, scaled=True, for_cpu=for_cpu)
    inputs = {"tokens": ids(ROWS, 8), "num_tokens": lengths(2, 9), "targets": ids(ROWS, 4)}
    return model, (inputs, inputs["targets"], sample_weight(np.arange(4) < lengths(1, 5)[:, None]))


def classifier(for_cpu=True):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.RobertaConfig(
        **sizes,
        num_hidden_layers=1,
        vocab_size=8,
        max_position_embeddings=12,
        initializer_range=0.3,
    )
    model = roberta.RobertaClassifier(config, for_cpu=for_cpu)
    inputs = {"tokens": ids(ROWS, 8), "num_tokens": lengths(2, 9)}
    return model, (inputs, ids(ROWS, 1) % 2, sample_weight(inputs["num_tokens"][:, None] > 0))


def regressor(for_cpu=True):
    """DeBERTa-v2, whose attention is its own, on two values a row."""
    config = transformers.DebertaV2Config(
        **{"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8},
        **{"relative_attention": True, "position_buckets": 4, "pos_att_type": "p2c|c2p"},
        **{"share_att_key": True, "position_biased_input": False, "norm_rel_ebd": "layer_norm"},
        **{"num_hidden_layers": 1, "conv_kernel_size": 3, "initializer_range": 0.3},
        problem_type="regression",
    )
    model = deberta.DebertaClassifier(config, for_cpu=for_cpu)
    inputs, _, weight = classifier()[1]
    return model, (inputs, ids(ROWS, 2).astype("float32") / 8, weight)


def decoder(for_cpu=True):
    """Qwen3, with grouped heads, on the shares of two classes."""
    sizes = {"hidden_size": 8, "intermediate_size": 16, "head_dim": 4, "vocab_size": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = transformers.Qwen3Config(**sizes, attention_dropout=0.1, initializer_range=0.3)
    inputs, _, weight = classifier()[1]
    shares = ids(ROWS, 1).astype("float32") / 8
    model = llama.LlamaClassifier(config, for_cpu=for_cpu)
    return model, (inputs, np.hstack([shares, 1 - shares]), weight)


def modern(for_cpu=True):
    """ModernBERT, with a global block and a local one."""
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.ModernBertConfig(
        **sizes, num_hidden_layers=2, local_attention=4, classifier_pooling="mean"
    )
    config.update({"initializer_range": 0.3, "pad_token_id": 0})
    modernbert.ModernBertClassifier.set_dropout(config, 0.1)
    return modernbert.ModernBertClassifier(config, for_cpu=for_cpu), classifier()[1]


def whisper(for_cpu=True):
    """With a window of 0.8 s, which is long enough for attention's form on a CPU."""
    sizes = {"d_model": 8, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "vocab_size": 8}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8, "init_std": 0.3}
    sizes |= {"max_source_positions": 40, "max_target_positions": 8, "dropout": 0.1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "eos_token_id": 2}
    config = transformers.WhisperConfig(**sizes, apply_spec_augment=True, mask_time_prob=0.3)
    model, counts = Whisper(config, prompt=[1, 0], for_cpu=for_cpu), lengths(5000, 12_800)
    clips = [np.random.default_rng(count).normal(size=count) for count in counts]
    inputs = {"audio": batching.pad(clips, (ROWS, 12_800), "float32"), "num_samples": counts}
    _, targets, weight = text_to_text()[1]
    return model, (inputs | {"targets": targets}, targets, weight)


def motion(for_cpu=True):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_channels": 5}
    model = resnet.MotionModel(
        transformers.ResNetConfig(**sizes, layer_type="basic"), 2, 0.5, for_cpu=for_cpu
    )
    images, targets, weight = data.dummy_batch(raster.Geometry(16, 1.0, 0), ROWS)
    chance = np.random.default_rng(0)
    images[:] = chance.integers(256, size=images.shape) * chance.random((ROWS, 1, 1, 1))
    targets["positions"][:] = chance.normal(size=(ROWS, 50, 2))
    targets["availabilities"][:, :5] = 1
    return model, (images, targets, weight)


RELEASED = {make.__name__: make for make in (speech, text_to_text, classifier, motion)}
ALL = RELEASED | {make.__name__: make for make in (regressor, decoder, modern, whisper)}


def compiled_model(name, *, for_cpu=True, **options):
    model, batch = ALL[name](for_cpu)
    # A large epsilon, so that the update shows the gradient's size, and so its clipping.
    optimizer = training.AdamW(0.1, epsilon=0.1, weight_decay=0.1, global_clipnorm=0.05)
    model.compile(optimizer, jit_compile=True, **options)
    return model, batch


def two_steps(name, **options):
    """Return the losses, and how far each weight moved."""
    model, batch = compiled_model(name, **options)
    start = model.get_weights()
    model.optimizer.build(model.trainable_variables)
    losses = [float(compiled.TrainingStep.of(model)(batch)["batch_loss"]) for _ in range(2)]
    moved = [(new - old).ravel() for new, old in zip(model.get_weights(), start, strict=True)]
    return model, batch, np.array(losses), np.concatenate(moved)
