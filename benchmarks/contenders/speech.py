"""Training wav2vec2-base on real Bengali, and normalising its text."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import shared
from benchmarks.contenders.shared import Round
from common import batching
from common.speech import audio, corpus, transcripts, vocabulary

MODEL, FIXED_SAMPLES = "facebook/wav2vec2-base-960h", 246_000
BATCH_SIZE, BATCHES = 4, 4


def prepare(data: Path, scratch: Path) -> None:
    """Choose the batches."""
    clips = corpus.read(data / "bn_openslr53/train.csv", valid_fraction=0)
    texts = transcripts.normalise(clips["sentence"].tolist(), "bn").sentences
    files = map(audio.find, clips["path"], clips["folders"])
    sounds = [audio.standardise(audio.load(file).astype("float32")) for file in files if file]
    lengths, tokens = list(map(len, sounds)), vocabulary.build(texts)
    batches = [
        ([sounds[row] for row in rows], [tokens.encode(texts[row]) for row in rows])
        for rows in shared.grouped(lengths, BATCH_SIZE, BATCHES)
    ]
    shared.save(scratch, (batches, tokens, lengths))


def ours(data: Path, scratch: Path, fixed: bool = False) -> Round:
    """Pad to the buckets that notebook 02 would choose for the whole corpus."""
    shared.start()
    import pandas as pd

    from common.speech import batches, pretrained

    chosen, tokens, lengths = shared.load(scratch)
    model = pretrained.build_model(pretrained.open_checkpoint(MODEL), tokens, dropout=0.1)
    model.feature_encoder.trainable = False
    buckets = batches.buckets(pd.DataFrame({"num_samples": lengths}), 0, model.config)
    width = max(len(row) for _, labels in chosen for row in labels)

    def length(sounds: list[np.ndarray]) -> int:
        return FIXED_SAMPLES if fixed else min(b for b in buckets if b >= max(map(len, sounds)))

    made = [
        (
            batches.as_inputs(sounds, (BATCH_SIZE, length(sounds)), False),
            {
                "labels": batching.pad(labels, (BATCH_SIZE, width), "int32"),
                "num_labels": np.array(list(map(len, labels)), "int32"),
            },
            np.full(BATCH_SIZE, 1 / BATCH_SIZE, "float32"),
        )
        for sounds, labels in chosen
    ]
    if fixed:  # Every step then costs the same, so one stands for all.
        return shared.our_training(model, made[:1], _seconds(chosen) / len(chosen), scratch)
    return shared.our_training(model, made, _seconds(chosen), scratch)


def fixed_padding(data: Path, scratch: Path) -> Round:
    """Pad every clip to one length, as the popular notebook does."""
    return ours(data, scratch, fixed=True)


def transformers_(data: Path, scratch: Path) -> Round:
    """Do the same arithmetic: the same dropout, a frozen encoder, and no layer skipped."""
    import transformers

    chosen, tokens, _ = shared.load(scratch)
    names = ("hidden", "attention", "activation", "feat_proj", "final")
    model = transformers.Wav2Vec2ForCTC.from_pretrained(
        MODEL,
        **{f"{name}_dropout": 0.1 for name in names},
        layerdrop=0.0,
        apply_spec_augment=False,
        vocab_size=len(tokens),
        ctc_loss_reduction="mean",
        ignore_mismatched_sizes=True,
    )
    model.freeze_feature_encoder()
    made = [
        {
            "input_values": batching.pad(sounds, (BATCH_SIZE, max(map(len, sounds))), "float32"),
            "labels": batching.pad(labels, (BATCH_SIZE, max(map(len, labels))), "int64", -100),
        }
        for sounds, labels in chosen
    ]
    return shared.their_training(model, made, _seconds(chosen))


def normalise(data: Path, scratch: Path) -> Round:
    """Normalise on one core. Nothing is kept from one round to the next."""
    lines = (data / "bn_text/openslr53_sentences.txt").read_text().splitlines()
    return lambda: (len(transcripts.normalise(lines, "bn", workers=1).sentences), None)


def normalise_each_word(data: Path, scratch: Path) -> Round:
    """Call the library for every word."""
    import bnunicodenormalizer

    lines = (data / "bn_text/openslr53_sentences.txt").read_text().splitlines()
    call = bnunicodenormalizer.Normalizer()
    return lambda: (len([[call(word) for word in line.split()] for line in lines]), None)


def _seconds(chosen: Any) -> float:
    return sum(len(sound) for sounds, _ in chosen for sound in sounds) / audio.SAMPLE_RATE
