"""Word and character error rates."""

from collections.abc import Sequence

import jiwer
import pandas as pd

from common import scoring

__all__ = ["worst"]


def score(references: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """Return the errors of all clips over the length of all references, not a mean of rates.

    `empty_share` tells a model that emits only blanks from one that is merely wrong.
    """
    return {"examples": len(references)} | scoring.lower(
        wer=jiwer.wer(list(references), list(predictions)),
        cer=jiwer.cer(list(references), list(predictions)),
        empty_share=sum(not text for text in predictions) / len(predictions),
    )


def raw(originals: Sequence[str], submitted: Sequence[str]) -> dict[str, float]:
    """Return the rates that a scorer gives which cleans nothing, as a competition's may."""
    scores = score(originals, submitted)
    return {"raw_wer": scores["wer"], "raw_cer": scores["cer"]}


def distance(reference: str, prediction: str) -> int:
    """Return the Levenshtein distance in characters.

    Example:
        >>> distance("kitten", "sitting")
        3
    """
    found = jiwer.process_characters(reference, prediction)
    return found.substitutions + found.deletions + found.insertions


def worst(predictions: pd.DataFrame, count: int = 5) -> pd.DataFrame:
    """Return the rows with the highest character error rates, with that rate added."""
    rates = list(map(jiwer.cer, predictions["reference"], predictions["prediction"]))
    return predictions.assign(cer=rates).nlargest(count, "cer")
