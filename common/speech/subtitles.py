"""Group transcribed words into cues that can be read in time, and write them as SubRip files."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import pysubs2
import regex

from common import kernel, outputs
from common.speech import decoding
from common.speech.decoding import Timed
from common.speech.vocabulary import Vocabulary

__all__ = ["write"]

FOLDER = "subtitles"
MAX_SECONDS, LINE_CHARACTERS = 7, 42
_PAUSE_SECONDS = 0.7  # A longer one always ends a cue.
_LINGER_SECONDS = 0.5  # A cue stays this long after its last word, unless the next one comes.
_NAME_BYTES = 200


def write(
    clips: pd.DataFrame,
    paths: Sequence[decoding.Reading],
    tokens: Vocabulary,
    language: str,
    frame_seconds: float,
    folder: Path,
) -> list[Path]:
    """Write `subtitles/<id>.srt` for each clip, and return the files."""
    kernel.check()
    names = list(_file_names(clips["id"].tolist()))
    timed = decoding.timed_words(paths, tokens, language, frame_seconds)
    with outputs.replacing(folder / FOLDER) as partial:
        partial.mkdir()
        for name, path, words in zip(names, paths, timed, strict=True):
            file = pysubs2.SSAFile()
            for cue in cues(words, len(path) * frame_seconds):
                start, end = round(1000 * cue.start), round(1000 * cue.end)
                file.append(pysubs2.SSAEvent(start, end, cue.text))
            file.save(str(partial / name), keep_ssa_tags=True)
    print(f"{FOLDER}/ has {len(names):,} files.")
    return [folder / FOLDER / name for name in names]


def cues(words: Sequence[Timed], seconds: float) -> list[Timed]:
    """Return the cues of a recording of `seconds`: at most 7 s and two lines of 42 characters.

    Example:
        >>> cues([Timed("good", 0, 0.25), Timed("day", 0.5, 1), Timed("sir", 3, 3.5)], 3.75)
        [Timed(text='good day', start=0.0, end=1.5), Timed(text='sir', start=3.0, end=3.75)]
    """
    groups: list[list[Timed]] = []
    held: list[Timed] = []
    for word in itertools.chain.from_iterable(_short_parts(each) for each in words if each.text):
        if held and (word.start - held[-1].end > _PAUSE_SECONDS or _ends_sentence(held[-1])):
            groups.append(held)
            held = []
        held.append(word)
        while len(held) > 1 and (word.end - held[0].start > MAX_SECONDS or not _lines(held)):
            places = range((len(held) + 1) // 2, len(held))
            cut = max(places, key=lambda place: (held[place].start - held[place - 1].end, place))
            groups.append(held[:cut])
            held = held[cut:]
    groups += [held] if held else []
    following = [*(group[0].start for group in groups[1:]), seconds]
    return [
        Timed(
            "\n".join(_lines(group)),
            group[0].start,
            min(group[-1].end + _LINGER_SECONDS, group[0].start + MAX_SECONDS, next_start),
        )
        for group, next_start in zip(groups, following, strict=False)
    ]


def _ends_sentence(word: Timed) -> bool:
    return bool(regex.search(r"\p{Sentence_Terminal}$", word.text))


def _lines(words: Sequence[Timed]) -> list[str]:
    """Return one line, or the two most even ones. If the words need more, return none."""
    texts = [word.text for word in words]
    if len(line := " ".join(texts)) <= LINE_CHARACTERS:
        return [line]
    pairs = ([" ".join(texts[:cut]), " ".join(texts[cut:])] for cut in range(1, len(texts)))
    evenest = min(pairs, key=lambda lines: max(map(len, lines)))
    return evenest if max(map(len, evenest)) <= LINE_CHARACTERS else []


def _short_parts(word: Timed) -> Iterator[Timed]:
    """Divide a word that no cue could hold, as in a script without spaces, and share its time."""
    pace = (word.end - word.start) / len(word.text)
    most = max(min(LINE_CHARACTERS, int(MAX_SECONDS / pace)), 1)
    # A vowel sign or an accent stays with its letter, if that can be.
    for part in regex.finditer(rf".{{1,{most}}}(?!\p{{M}})|.{{1,{most}}}", word.text):
        yield Timed(part[0], *(word.start + place * pace for place in part.span()))


def _file_names(ids: Sequence[str]) -> Iterator[str]:
    """Yield names that are all different, and stay in their folder on any system."""
    taken = set()
    for clip_id in ids:
        stem = re.sub(r'^\.|[\x00-\x1f<>:"/\\|?*]', "_", clip_id) or "_"
        stem = stem.encode()[:_NAME_BYTES].decode(errors="ignore")
        numbered = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(name for name in numbered if name.casefold() not in taken)
        taken.add(name.casefold())
        yield f"{name}.srt"
