"""Training whisper-tiny on real Bengali, and transcribing English with it."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import shared
from benchmarks.contenders.shared import Round
from common import batching
from common.speech import audio, corpus, reader, transcripts, writer

MODEL = "openai/whisper-tiny"
BATCH_SIZE, BATCHES, GENERATED_ROWS = 4, 2, 8


def prepare_train(data: Path, scratch: Path) -> None:
    """Make the records."""
    clips = corpus.read(data / "bn_openslr53/train.csv", valid_fraction=0)
    clips["text"] = transcripts.normalise(clips["sentence"].tolist(), "bn").sentences
    (scratch / "records").mkdir()
    writer.write(clips, scratch / "records", language="bn", workers=1)


def train(data: Path, scratch: Path, *, is_joined: bool = True) -> Round:
    """Train as notebook 10 does. A row counts for the average row's seconds of speech."""
    shared.start()
    from common.cli import catalogue
    from common.speech import whisper

    clips, checkpoint = reader.index(scratch / "records"), whisper.open_checkpoint(MODEL)
    choice = "auto" if is_joined else "checkpoint"
    tokenizer = whisper.choose_tokenizer(checkpoint, "bn", clips["text"], choice)
    usable = whisper.usable(whisper.screen(clips, tokenizer), will_train=True)
    join = catalogue.Notebook("10").defaults["JOIN_CLIPS"] if is_joined else 0
    packing = whisper.Packing(usable, tokenizer, join)
    model = whisper.build_model(checkpoint, tokenizer)
    model.feature_encoder.trainable = False
    made = list(
        itertools.islice(batching.arrays(packing.for_training(BATCH_SIZE, seed=0)), BATCHES)
    )
    seconds = packing.typical["seconds"].mean() * BATCH_SIZE * BATCHES
    return shared.our_training(model, made, seconds, scratch)


def train_unjoined(data: Path, scratch: Path) -> Round:
    """Do the peer's work: one clip a row, with the published tokenizer."""
    return train(data, scratch, is_joined=False)


def train_transformers(data: Path, scratch: Path) -> Round:
    """Follow the usual recipe, with spectrograms made beforehand and the convolutions frozen."""
    model, processor = _theirs()
    processor.tokenizer.set_prefix_tokens("bn", "transcribe")
    for frozen in (model.model.encoder.conv1, model.model.encoder.conv2):
        frozen.requires_grad_(False)
    clips, made = reader.index(scratch / "records"), []
    for rows in shared.grouped(clips["text"].str.len().tolist(), BATCH_SIZE, BATCHES):
        labels = [ids[1:] for ids in processor.tokenizer(clips["text"][rows].tolist()).input_ids]
        padded = batching.pad(labels, (BATCH_SIZE, max(map(len, labels))), "int64", -100)
        features = _features(processor, [reader.waveform(clips.iloc[row]) for row in rows])
        made.append({"input_features": features.numpy(), "labels": padded})
    seconds = clips["num_samples"].mean() / audio.SAMPLE_RATE * BATCH_SIZE * BATCHES
    return shared.their_training(model, made, seconds)


def prepare_generate(data: Path, scratch: Path) -> None:
    """Take two batches of LibriSpeech clips, shortest first."""
    clips = corpus.read(data / "en_librispeech/validation.csv", valid_fraction=0)
    files = filter(None, map(audio.find, clips["path"], clips["folders"]))
    sounds = [np.concatenate(list(audio.blocks(file))) for file in files]
    shared.save(scratch, sorted(sounds[: 2 * GENERATED_ROWS], key=len))


def generate(data: Path, scratch: Path) -> Round:
    """Go from samples to text as notebook 03 does, with its checks for silence and loops."""
    shared.start()
    from common.speech import whisper

    checkpoint, sounds = whisper.open_checkpoint(MODEL), shared.load(scratch)
    tokenizer = whisper.choose_tokenizer(checkpoint, "en")
    model = whisper.build_model(checkpoint, tokenizer)
    transcriber = whisper.Transcriber(model, tokenizer, GENERATED_ROWS)
    streams = [[sound] for sound in sounds]
    return lambda: (_seconds(sounds), [each.text for each in transcriber.streams(streams)])


def generate_transformers(data: Path, scratch: Path) -> Round:
    """Go from the same samples to text with a batched `generate`."""
    (model, processor), sounds = _theirs(), shared.load(scratch)

    def texts(at: int) -> list[str]:
        features = _features(processor, sounds[at : at + GENERATED_ROWS])
        written = model.generate(features, language="en", task="transcribe")
        return [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]

    starts = range(0, len(sounds), GENERATED_ROWS)
    return lambda: (_seconds(sounds), [text for at in starts for text in texts(at)])


def _theirs() -> tuple[Any, Any]:
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    return model, transformers.WhisperProcessor.from_pretrained(MODEL)


def _features(processor: Any, sounds: list[np.ndarray]) -> Any:
    return processor(sounds, sampling_rate=audio.SAMPLE_RATE, return_tensors="pt").input_features


def _seconds(sounds: list[np.ndarray]) -> float:
    return sum(map(len, sounds)) / audio.SAMPLE_RATE
