"""Settle the language of Whisper's prompt. If nothing states it, the model listens for it."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from common import compiled, progress
from common.data import parallel
from common.errors import InputError
from common.models import keras_internals, loader
from common.speech import audio, batches, languages, reader, silence
from common.speech.model import whisper
from common.speech.whisper import pretrained

_CLIPS = 16  # How many it listens to.
_SURE = 0.9


def choose_language(
    checkpoint: pretrained.PretrainedWhisper,
    language: str,
    clips: pd.DataFrame,
    stated: Mapping[str, Iterable[str]],
    batch_size: int,
) -> str:
    """Return the code of the one language that all clips are prompted with, and say why.

    Args:
        language: As for `languages.choose`, and so is `stated`. The model's own comes after those.
        clips: From `reader.index` or `recordings.read`.
    """
    own, texts = checkpoint.tokenizer, clips["text" if "text" in clips else "sentence"].tolist()
    with contextlib.redirect_stdout(said := io.StringIO()):
        chosen = languages.choose(language, texts, {**stated, "the model": [own.language]})
    if chosen != languages.UNDETERMINED or not own.language_ids:
        print(said.getvalue(), end="")
        return own.for_language(chosen).language
    if not (checkpoint.has_weights or checkpoint.saved):
        print("Language: none is stated. To random weights all prompts are alike, so it is en.")
        return "en"
    chances = _listen(checkpoint, clips, batch_size)
    sure = set(chances.idxmax(axis=1)[chances.max(axis=1) > _SURE])
    likeliest = chances.mean().nlargest(3)
    if chances.empty:  # All is silence, which is skipped in any language.
        return "en"
    if likeliest.iloc[0] < 0.5 or sure - {likeliest.index[0]}:
        heard = ", ".join(f"{code} ({share:.0%})" for code, share in likeliest.items())
        raise InputError(
            f"Whisper has to be told the language, and in {len(chances)} of the clips it hears "
            f"{heard}. For clips in several languages, make a run for each. Set\n"
            f"LANGUAGE = {likeliest.index[0]!r}"
        )
    return languages.choose("auto", texts, {"what Whisper hears": likeliest.index[:1]})


@progress.waiting("Listening for the language")
def _listen(
    checkpoint: pretrained.PretrainedWhisper, clips: pd.DataFrame, batch_size: int
) -> pd.DataFrame:
    """Return each language's probability, in each of some clips."""
    ids, size = checkpoint.tokenizer.language_ids, whisper.window_samples(checkpoint.config)
    with contextlib.redirect_stdout(io.StringIO()):
        model = pretrained.build_model(checkpoint, checkpoint.tokenizer.for_language(min(ids)))
    if not loader.has_values(model):
        raise InputError("Whisper has to be told the language. Set LANGUAGE, as to 'en'.")
    forward, rows = compiled.function(model, model.after_start), []
    for batch in parallel.chunked(_speech(clips, size), batch_size):
        chances = forward(batches.as_inputs(batch, (batch_size, size), normalise=False))
        rows += [row / row.sum() for row in chances[: len(batch), list(ids.values())]]
    keras_internals.move_to_host(model)  # The devices may not hold it beside the one to come.
    return pd.DataFrame(rows, columns=list(ids), dtype=float)


def _speech(clips: pd.DataFrame, size: int) -> Iterator[np.ndarray]:
    """Yield the first window with sound of clips from all over the table, if they can be read."""
    for _, clip in clips.iloc[:: len(clips) // _CLIPS + 1].iterrows():
        with contextlib.suppress(audio.UnusableClipError):
            if "file" not in clip:
                blocks: Iterable[np.ndarray] = [reader.waveform(clip)]
            elif isinstance(file := clip["file"], audio.Segment):
                blocks = [audio.opening(file, size / audio.SAMPLE_RATE)]
            else:
                blocks = audio.blocks(file) if file else []
            stretches = silence.PauseCutter(size).cut(blocks)
            if first := next((each for each in stretches if not each.is_pause), None):
                yield first.samples
