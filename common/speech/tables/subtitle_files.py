"""Read SubRip and WebVTT files as tables: each cue is a segment of the recording beside it."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pysubs2

from common import paths
from common.errors import InputError
from common.files import tables, text_files
from common.speech import audio
from common.speech.tables import segment_times

SUFFIXES = (".srt", ".vtt")
_TIMES = re.compile(r"\d:\d\d.*(?:->|\d:\d\d:\d\d)|->.*\d:\d\d")
_WORD_TIME = re.compile(r"<[\d:.]{9,}>")


class Cue(NamedTuple):
    """Lines of plain text, the seconds at which they come and go."""

    lines: list[str]
    start: float
    end: float


def in_folders(matches: Iterable[Path]) -> list[Path]:
    """Return `matches`, with the subtitles of any folder in its place."""
    files = []
    for match in matches:
        inside = paths.current_matches(match, "**/*") if match.is_dir() else []
        files += [path for path in inside if path.suffix.lower() in SUFFIXES] or [match]
    return files


def read(
    file: text_files.TextFile, folders: Sequence[Path]
) -> tuple[list[tables.Row], list[segment_times.Span | None]]:
    """Return a row for each cue that adds any text, and its times."""
    name = _recording(file, folders)
    lines = [_WORD_TIME.sub("", line.rstrip("\r\n")) for line in file.lines()]
    timed = [number for number, line in enumerate(lines, 1) if _TIMES.search(line)]
    if not timed:
        raise InputError(f"{file.path} has no cues. Check {file.parameter}.")
    # pysubs2 passes over times that it cannot read, and their words would join the cue before.
    kind = file.suffix.lstrip(".")
    if len(cues := _parse(_only_cues(lines) if kind == "vtt" else lines, kind)) != len(timed):
        number = next((n for n in timed if not _parse([lines[n - 1]], kind)), timed[0])
        raise InputError(
            f"{file.path} ({file.parameter}), line {number}, does not give a cue's times: "
            f"{lines[number - 1][:80]!r}. Write them as 00:01:02,500 --> 00:01:04,000, with points "
            "for the commas in a .vtt file."
        )
    numbered = [(line, cue) for line, cue in zip(timed, _unrolled(cues), strict=True) if cue.lines]
    if not numbered:
        raise InputError(f"The cues of {file.path} have no text. Check {file.parameter}.")
    rows = [
        tables.Row(line, {"name": name, "sentence": " ".join(cue.lines)}) for line, cue in numbered
    ]
    return rows, [(cue.start, cue.end) for _, cue in numbered]


def _recording(file: text_files.TextFile, folders: Sequence[Path]) -> str:
    """Return the name of the recording. Subtitles may add a language to it, as in `talk.en.vtt`."""
    stem = file.path.name[: file.path.name.lower().rindex(file.suffix)]
    for name in (stem, re.sub(r"\.[A-Za-z]{2,3}(?:[-_]\w+)*$", "", stem)):
        if recording := audio.find(name, folders):
            return recording.name
    raise InputError(
        f"{file.path} ({file.parameter}) has no recording of its name, such as {stem}.mp3, in "
        f"{' or '.join(map(str, folders))}. Set AUDIO_DIR to the folder that holds it."
    )


def _parse(lines: Iterable[str], kind: str) -> list[Cue]:
    # The next cue's number is dropped from each text, so the last is given one too.
    events = pysubs2.SSAFile.from_string("\n".join([*lines, "", "0"]), kind)
    return [Cue(_plain(each.plaintext), each.start / 1000, each.end / 1000) for each in events]


def _only_cues(lines: Iterable[str]) -> Iterator[str]:
    """Leave out WebVTT's notes and the names of its cues, which pysubs2 takes for text."""
    is_cue = False
    for line in lines:
        if _TIMES.search(line):
            is_cue = True
            yield from ("", "0", line)
        elif is_cue := is_cue and bool(line):
            yield line


def _plain(text: str) -> list[str]:
    return list(filter(None, (" ".join(line.split()) for line in html.unescape(text).splitlines())))


def _unrolled(cues: list[Cue]) -> list[Cue]:
    """Undo rolling captions, which keep a line on the screen while the next one is said.

    They either repeat that line in the next cue, or let most cues overlap the next.
    """
    pairs = list(itertools.pairwise(cues))
    repeats = [cue.lines[:1] == earlier.lines[-1:] for earlier, cue in pairs if len(cue.lines) > 1]
    if 2 * sum(repeats) > len(repeats):
        return cues[:1] + [
            cue._replace(lines=cue.lines[1:]) if cue.lines[:1] == earlier.lines[-1:] else cue
            for earlier, cue in pairs
        ]
    overlaps = [cue.start < later.start < cue.end for cue, later in pairs]
    if 2 * sum(overlaps) > len(cues):
        return [
            cue._replace(end=later.start) if is_overlapped else cue
            for (cue, later), is_overlapped in zip(pairs, overlaps, strict=True)
        ] + cues[-1:]
    return cues
