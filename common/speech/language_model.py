"""Get a language model for notebook 03, from a file or from text, and tune its two weights."""

import filecmp
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import regex

from common import hub, parameters, paths, progress
from common.data import record_sets
from common.errors import InputError
from common.files import columns, tables, text_files
from common.hub import downloads
from common.speech import decoding, lm_folder, metrics, reader, transcripts
from common.speech.ngram import kneser_ney, ngrams
from common.speech.tables import clip_tables
from common.speech.vocabulary import Vocabulary

__all__ = [
    "build",
    "check_choice",
    "fair_test",
    "find",
    "read_text",
    "tune",
    "tuning_rows",
    "with_all_text",
]

NAME = "lm.arpa"
MAX_WORDS = 10_000_000  # The builder keeps its counts in memory.
MAX_TUNING_CLIPS, MIN_TUNING_CLIPS = 500, 4
WEIGHTS, BONUSES = (0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0), (-2.0, 0.0, 1.5, 3.0, 5.0, 8.0)
_MAX_WIDENINGS = 6
_PUNCTUATION = regex.compile(r"\p{P}")


class FairTest(NamedTuple):
    """The references `to_tune` on and `to_score` against. The others are empty texts.

    Attributes:
        is_seen: Whether the language model knows each clip's sentence by heart.
    """

    to_tune: pd.Series
    to_score: pd.Series
    is_seen: pd.Series


def check_choice(lm: str, lm_text: paths.Sources, order: int) -> None:
    """Refuse two language models at once, or an order that cannot be read back."""
    if lm and paths.as_list(lm_text):
        raise InputError("LM and LM_TEXT each give a language model. Set only one of them.")
    if not 1 <= order <= ngrams.MAX_ORDER:
        raise InputError(f"LM_ORDER={order} must be from 1 to {ngrams.MAX_ORDER}.")


def find(source: str) -> Path:
    """Return the one model that `LM` names: a file, a folder that holds it, or a hub name."""
    suffixes = (".arpa", ".arpa.gz", ".bin", ".binary")
    place = paths.local(source, "LM")
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(suffixes)
    if is_hub_name and not place.parent.exists():
        place = downloads.download_part(source, hub.LANGUAGE_MODEL, "LM")
    # An OUTPUT_DIR of notebook 03 holds its model twice, and the exported one has the weights.
    tuned = paths.nearest(place, f"{hub.LANGUAGE_MODEL}/{lm_folder.WEIGHTS}")
    found = paths.find([path.parent for path in tuned] or place, suffixes, "LM")
    found = [p for p in found if len(found) == 1 or "arpa" in p.name or ngrams.is_binary(p)]
    if len(found) != 1:
        raise InputError(f"LM={source!r} holds {len(found)} language models. Set it to one file.")
    exported = found[0].with_name(lm_folder.NAME) / hub.LANGUAGE_MODEL / NAME
    return exported if exported.is_file() and filecmp.cmp(exported, found[0]) else found[0]


@progress.waiting("Reading LM_TEXT")
def read_text(
    sources: paths.Sources,
    tokens: Vocabulary,
    language: str,
    *,
    column: str = "",
    code_page: str = "",
    has_header: bool | None = None,
) -> list[str]:
    """Return the sentences of text files, tables or records, normalised as transcripts are.

    Args:
        column: A table's column of sentences, if it has none of the usual names.
        code_page: The encoding of the files that are not Unicode. By default it is detected.
        has_header: For tables whose `column` is a number.
    """
    sentences, count = [], 0
    for sentence in _lines(sources, column, code_page, has_header):
        sentences.append(sentence)
        if (count := count + len(sentence.split())) > MAX_WORDS:
            raise InputError(
                f"LM_TEXT has over {MAX_WORDS:,} words, too many to count in memory. Build the "
                "model with KenLM's lmplz, and set LM to it."
            )
    cleaned = list(filter(None, transcripts.as_scored(sentences, tokens, language)))
    if not cleaned:
        raise InputError(f"LM_TEXT={paths.as_list(sources)} holds no words. Check LM_TEXT.")
    return cleaned


@progress.waiting("Counting n-grams")
def build(sentences: Sequence[str], order: int, references: Sequence[str], folder: Path) -> Path:
    """Write a model of `sentences`, without those that are `references`.

    They stay if they are over half of the distinct sentences, as with digits or commands.
    """
    counted = _without(sentences, references)
    if left_out := len(sentences) - len(counted):
        print(f"{left_out:,} sentences of LM_TEXT are references, so the model does without them.")
    counts = kneser_ney.write(counted, order, folder / NAME)
    print(f"Built {NAME} from {len(counted):,} sentences. Its n-grams by order: {counts}")
    return folder / NAME


def fair_test(
    references: pd.Series, search: decoding.BeamSearch | None, sentences: Sequence[str] = ()
) -> FairTest:
    """Return the references that measure the search, and not the language model's memory.

    A model from a file cannot forget a sentence, so that is never tuned on. Nor is it scored,
    unless over half of the distinct references are such sentences.

    Args:
        sentences: What `build` was given for this search, if it made the model.
    """
    spoken = set(references) - {""}
    if sentences:
        counted = set(map(_compared, _without(sentences, list(spoken)) if spoken else ()))
        seen = {sentence for sentence in spoken if _compared(sentence) in counted}
        return FairTest(references, references, references.isin(seen))
    seen = set(filter(search.has_seen, spoken)) if search else set()
    unseen = references.mask(is_seen := references.isin(seen), "")
    is_most = len(seen) > len(spoken) / 2
    if seen:
        uses = "tuned on" if is_most else "tuned on or scored"
        print(
            f"The language model has the sentences of {is_seen.sum():,} clips. They are not {uses}."
        )
    return FairTest(unseen, references if is_most else unseen, is_seen)


def with_all_text(
    search: decoding.BeamSearch, sentences: Sequence[str], references: Sequence[str]
) -> decoding.BeamSearch:
    """Return the search to export. If `build` left out `references`, its file is made anew."""
    if len(_without(sentences, references)) == len(sentences):
        return search
    print("The scores are known, so the model to export can have all of LM_TEXT.")
    return decoding.BeamSearch(
        build(sentences, search.order, [], search.path.parent), search.tokens
    )


def tuning_rows(references: pd.Series, fraction: float, seed: int) -> pd.Index:
    """Choose the clips to tune on. A sentence that several clips say stays on one side."""
    parameters.fraction(TUNE_FRACTION=fraction)
    spoken = references[references != ""]
    shuffled = np.random.default_rng(seed).permutation(np.array(sorted(set(spoken)), object))
    sizes = spoken.value_counts()[shuffled].cumsum()
    chosen = sizes.index[sizes <= min(fraction * len(spoken), MAX_TUNING_CLIPS)]
    rows = spoken.index[spoken.isin(chosen)]
    return rows if len(rows) >= MIN_TUNING_CLIPS else rows[:0]


def tune(
    search: decoding.BeamSearch,
    logits: Sequence[np.ndarray],
    references: Sequence[str],
    tokens: Vocabulary,
    *,
    weight: float | None = None,
    bonus: float | None = None,
) -> pd.DataFrame:
    """Return the `wer` and `cer` of each `weight` and `bonus` on a grid, best first.

    While the best lies on an edge of the grid, the grid grows past it.

    Args:
        weight: If it is given, only this one is tried. So with `bonus`.
    """
    rates: dict[tuple[float, ...], tuple[float, float]] = {}
    weights = set(WEIGHTS) if weight is None else {weight}
    bonuses = set(BONUSES) if bonus is None else {bonus}
    for _ in range(_MAX_WIDENINGS + 1):
        new = [
            pair
            for pair in itertools.product(*map(sorted, (weights, bonuses)))
            if pair not in rates
        ]
        for pair in progress.track(new, "Tuning", "pairs"):
            texts = [decoding.text(path, tokens) for path in search.paths(logits, *pair)]
            scores = metrics.score(references, texts)
            rates[pair] = scores["wer"], scores["cer"]
        best_weight, best_bonus = min(rates, key=rates.__getitem__)  # Of equals, the first tried.
        if weight is None:
            lower = best_weight / 2 if best_weight > 0.06 else 0.0
            weights |= _beyond(best_weight, weights, lower, best_weight * 1.5)
        if bonus is None:
            step = max(abs(best_bonus) / 2, 3)
            bonuses |= _beyond(best_bonus, bonuses, best_bonus - step, best_bonus + step)
        if len(rates) == len(weights) * len(bonuses):
            break
    else:
        print("The grid has grown as far as it may, and the best weights lie on its edge.")
    columns = ["weight", "bonus", "wer", "cer"]
    table = pd.DataFrame([(*pair, *own) for pair, own in rates.items()], columns=columns)
    return table.sort_values(["wer", "cer"], kind="stable", ignore_index=True)


def _compared(sentence: str) -> str:
    """Return a normalised sentence without the punctuation and case that a vocabulary may keep."""
    return " ".join(_PUNCTUATION.sub(" ", sentence.casefold()).split())


def _without(sentences: Sequence[str], references: Sequence[str]) -> Sequence[str]:
    if not (scored := set(map(_compared, references)) - {""}):
        return sentences
    distinct = set(compared := list(map(_compared, sentences)))
    if len(distinct & scored) > len(distinct) / 2:
        return sentences
    return [text for text, key in zip(sentences, compared, strict=True) if key not in scored]


def _beyond(best: float, tried: set[float], lower: float, higher: float) -> set[float]:
    return {lower} if best == min(tried) else {higher} if best == max(tried) else set()


def _lines(
    sources: paths.Sources, column: str, code_page: str, has_header: bool | None
) -> Iterator[str]:
    listed = paths.as_list(sources)
    stored = [
        each for each in listed if all(map(record_sets.is_one, paths.matches(each, "LM_TEXT")))
    ]
    yield from reader.index(stored, parameter="LM_TEXT")["text"]
    others = [each for each in listed if each not in stored]
    for path in paths.find_tables(others, (".txt", *tables.SUFFIXES), "LM_TEXT"):
        file = text_files.TextFile(path, "LM_TEXT", code_page)
        if file.suffix not in (*tables.SUFFIXES, ".json"):
            yield from file.lines()
            continue
        names = [*filter(None, [column]), *clip_tables.SENTENCE_COLUMNS]
        table = tables.UserTable(
            file, [names], has_header=has_header if columns.is_number(column) else None
        )
        rows = table.rows(table.find({"SENTENCE_COLUMN": list(dict.fromkeys(names))}))
        yield from (row.cells["SENTENCE_COLUMN"] for row in rows)
