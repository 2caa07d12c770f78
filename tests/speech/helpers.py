import json

import numpy as np
import soundfile
import transformers

from common.speech import corpus, pretrained, transcripts, writer
from common.speech.model import Wav2Vec2ForCTC
from tests import support

TOKENS = ["|", "a", "b", "c", "[UNK]", "[PAD]"]  # The blank is last, as in XLS-R fine-tunes.
FORMS = {
    "base": {"feat_extract_norm": "group", "do_stable_layer_norm": False, "conv_bias": False},
    "xls-r": {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
}


def tone(rate=16_000, seconds=1.0, pitch=440):
    return 0.5 * np.cos(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def write_clips(folder, names):
    for name in names:
        soundfile.write(folder / name, tone(seconds=0.1), 16_000)


def write_records(folder, table, valid_table=(), language="en", workers=1, **options):
    clips = corpus.read(table, valid_table, valid_fraction=0)
    clips["text"] = transcripts.normalise(clips["sentence"].tolist(), language).sentences
    folder.mkdir()
    return writer.write(clips, folder, language=language, workers=workers, **options)


def save_reference(folder, form="xls-r", model_class="Wav2Vec2ForCTC", **saving):
    """Save a small random model with transformers, and return it."""
    config = transformers.Wav2Vec2Config(
        **Wav2Vec2ForCTC.tiny,
        **FORMS[form],
        vocab_size=len(TOKENS),
        pad_token_id=TOKENS.index("[PAD]"),
        ctc_loss_reduction="mean",
        layer_norm_eps=1e-4,
    )
    model = support.random_model(getattr(transformers, model_class), config)
    model.save_pretrained(folder, **saving)
    if model_class == "Wav2Vec2ForCTC":
        save_tokenizer(folder, TOKENS)
    return model


def save_tokenizer(folder, tokens):
    path = folder / "vocab.json"
    path.write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(path), unk_token="[UNK]", pad_token="[PAD]")
    tokenizer.save_pretrained(folder)


def load(model, texts=(), **options):
    checkpoint = pretrained.open_checkpoint(str(model))
    tokens = pretrained.choose_vocabulary(checkpoint, texts)
    return pretrained.build_model(checkpoint, tokens, texts, **options), tokens
