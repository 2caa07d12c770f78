import numpy as np
import pandas as pd
import transformers

from common.speech import audio, transcripts, whisper
from common.speech.model import Whisper
from common.speech.whisper import tokenizer
from tests import support

TINY = "openai/whisper-tiny"


def save_reference(folder, seconds=1, model_class="WhisperForConditionalGeneration", **settings):
    """Save a small random Whisper with a short window, and return it."""
    sizes = {"max_source_positions": 50 * seconds, "max_target_positions": 24}
    sizes |= {"encoder_attention_heads": 2, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(**Whisper.tiny | sizes | settings)
    model = support.random_model(getattr(transformers, model_class), config)
    model.save_pretrained(folder)
    tokenizer.for_tiny(config).inner.save_pretrained(folder)
    return model


def load(model, language="en", texts=(), choice="auto", **options):
    checkpoint = whisper.open_checkpoint(str(model))
    chosen = whisper.choose_tokenizer(checkpoint, language, texts, choice)
    return whisper.build_model(checkpoint, chosen, **options), checkpoint, chosen


def published(language="bn", texts=(), choice="auto", model=TINY):
    return whisper.choose_tokenizer(whisper.open_checkpoint(model), language, texts, choice)


def sentences(path):
    return transcripts.normalise(pd.read_csv(path)["sentence"].tolist(), "bn").sentences


def sounds(table, count):
    files = [table.with_name("clips") / name for name in pd.read_csv(table)["path"][:count]]
    return [np.concatenate(list(audio.blocks(file))) for file in files]


def noise(*lengths):
    return [np.random.default_rng(size).normal(0, 0.2, size).astype("float32") for size in lengths]


def features(waveforms, config):
    seconds = config.max_source_positions // 50
    extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=seconds)
    return extractor(waveforms, sampling_rate=16_000, return_tensors="pt").input_features
