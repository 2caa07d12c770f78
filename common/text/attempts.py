"""Write what T5 makes of the test rows: predictions, several attempts, and a submission."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from common import outputs, submissions
from common.files import rejections
from common.text import evaluation, metrics

__all__ = ["OUTPUTS", "count_cut", "offer", "write"]

ATTEMPTS, GENERATIONS = "attempts.csv", "generations.json"
_PREDICTIONS = (*evaluation.TEST_OUTPUTS, ATTEMPTS, GENERATIONS)
OUTPUTS = (*_PREDICTIONS, rejections.NAME)
Attempts = Sequence[Sequence[str]]  # For each row, its texts.


def offer(samples: int, target_column: str = "") -> submissions.AvailableColumns:
    """Return what a submission's columns can hold: the text, or any one of the attempts."""
    names = {"text": 0} | ({target_column: 0} if target_column else {})
    names |= {f"attempt_{number + 1}": number for number in range(samples) if samples > 1}
    sources = {
        name: submissions.ColumnSource(
            "the generated text" + f" of attempt {number + 1}" * (samples > 1),
            partial(_nth, number),
        )
        for name, number in names.items()
    }
    return submissions.AvailableColumns(sources, "text")


def write(
    ids: Sequence[str],
    found: Attempts,
    folder: Path,
    submission: submissions.Submission | None,
    *,
    is_code: bool = False,
) -> pd.DataFrame:
    """Write the files, and return a row for each attempt.

    Args:
        submission: None means that these are validation rows, which have their predictions already.
        is_code: Also write `generations.json`, and print how much of it parses.
    """
    rows = zip(ids, found, strict=True)
    every = [(own, number, text) for own, texts in rows for number, text in enumerate(texts, 1)]
    table, written = pd.DataFrame(every, columns=["id", "attempt", "prediction"]), set()
    if submission:
        first = pd.DataFrame({"id": ids, "prediction": _nth(0, found)})
        outputs.write_csv(folder / evaluation.TEST_PREDICTIONS, first)
        submission.write(found, folder)
        written |= set(evaluation.TEST_OUTPUTS)
    if cut := [own for own, _, text in every if isinstance(text, evaluation.CutText)]:
        print(
            f"{len(cut):,} of the {len(every):,} generated texts reached the limit, and end "
            f"unfinished, as for the ids {', '.join(cut[:5])}. Unless they repeat themselves, "
            "raise MAX_TARGET_TOKENS."
        )
    if is_code:
        table["parses"] = table["prediction"].map(metrics.parses)
        with outputs.replacing(folder / GENERATIONS) as partial_file:
            partial_file.write_text(json.dumps(found), encoding="ascii")
        print(f"{table['parses'].mean():.1%} of the {len(table):,} attempts parse as Python.")
        written.add(GENERATIONS)
    if len(table) > len(ids):
        outputs.write_csv(folder / ATTEMPTS, table)
        written.add(ATTEMPTS)
    outputs.move_aside(folder, [name for name in _PREDICTIONS if name not in written])
    return table


def count_cut(found: Attempts, folder: Path, name: str) -> None:
    """Add to `metrics.json`, as `name`, how many of the texts reached the limit."""
    path = folder / "metrics.json"
    scores = json.loads(path.read_bytes()) if path.is_file() else {}
    scores[name] = sum(isinstance(text, evaluation.CutText) for texts in found for text in texts)
    outputs.write_json(path, scores)


def _nth(number: int, found: Attempts) -> list[str]:
    return [texts[number] for texts in found]
