"""Choose the clips that Whisper can be trained on. No clip or label is ever cut to fit."""

import numpy as np
import pandas as pd

from common import progress
from common.errors import InputError
from common.files import rejections
from common.speech import audio, batches, reader
from common.speech.model import whisper
from common.speech.whisper.tokenizer import Tokenizer

TOO_LONG, TOO_DENSE = "too long", "more tokens than the decoder holds"
UNSPELLED = "text that the tokenizer cannot spell"


@progress.waiting("Screening the clips")
def screen(
    clips: pd.DataFrame,
    tokenizer: Tokenizer,
    max_seconds: float | None = None,
    will_train: bool = True,
) -> pd.DataFrame:
    """Add each clip's `labels`, their number as `num_tokens`, and a `verdict`.

    Args:
        max_seconds: None takes all that fit the window. If the run `will_train`, it then stops
            where a tenth of the audio does not.
    """
    window = whisper.window_samples(tokenizer.config) / audio.SAMPLE_RATE
    if max_seconds is not None and not 0 < max_seconds <= window:
        raise InputError(f"MAX_SECONDS={max_seconds} must be above 0, and at most {window:g}.")
    lengths, longest = clips["num_samples"], round((max_seconds or window) * audio.SAMPLE_RATE)
    if max_seconds is None and will_train:
        batches.check_ceiling(lengths.to_numpy(int), window, can_be_raised=False)
    texts = [" ".join(text.split()) for text in clips["text"]]
    labels = tokenizer.encode(texts)
    counts = np.array([len(ids) + 1 for ids in labels], int)
    faults = {
        TOO_LONG: lengths.to_numpy() > longest,
        UNSPELLED: np.array(list(map(tokenizer.decode, labels)), object) != np.array(texts, object),
        TOO_DENSE: counts > tokenizer.max_tokens,
        "no text": np.array([not text for text in texts], bool),
    }
    screened = clips.assign(
        labels=pd.Series(labels, clips.index, object),
        num_tokens=counts,
        verdict=np.select(list(faults.values()), list(faults), batches.USABLE),
    )
    screened.attrs["origin"] = reader.origin(clips)  # Any selection of its rows keeps this.
    return screened


def usable(
    screened: pd.DataFrame, will_train: bool, max_rejected: float = rejections.MAX_REJECTED
) -> pd.DataFrame:
    """Return the clips to train on, and count the rest. If the run `will_train`, it needs some.

    Args:
        max_rejected: The share of the clips whose text may be too much for the model.
    """
    counts = screened["verdict"].value_counts().to_dict()
    advice = "TOKENIZER='new' shortens the labels, and 09_forced_alignment cuts long clips."
    if will_train and batches.USABLE not in counts:
        raise InputError(
            f"None of the {len(screened)} training clips is usable: {counts}. Check TRAIN_DATA and "
            f"MAX_SECONDS. {advice}"
        )
    if will_train:
        losses = {verdict: counts[verdict] for verdict in counts.keys() & {TOO_DENSE, UNSPELLED}}
        rejections.check("TRAIN_DATA", losses, len(screened), max_rejected, advice)
    return batches.count_out(screened)
