"""Read transcripts that have an id and its words on each line, as Kaldi and LibriSpeech do."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.errors import InputError
from common.files import tables, text_files
from common.speech import audio
from common.speech.tables import segment_times

LIBRISPEECH = ".trans.txt"
_SEARCHED_LINES = 30


def is_transcript(file: text_files.TextFile, folders: Sequence[Path]) -> bool:
    """Return whether a file is such a transcript, and so no table."""
    name, has_recordings = file.path.name, file.path.with_name("wav.scp").is_file()
    if has_recordings and name in ("wav.scp", "segments", "utt2spk"):
        raise InputError(
            f"{file.path} is read along with Kaldi's transcripts. Set\n"
            f"{file.parameter} = {[str(file.path.with_name('text'))]!r}"
        )
    if (name == "text" and has_recordings) or name.endswith(LIBRISPEECH):
        return True
    if file.suffix not in ("", ".txt"):
        return False

    def starts_with_id(line: str) -> bool:
        match = re.fullmatch(r"([^\s,;|]+)(?: +[^\t|,;][^\t|]*)?", line)
        if not match or audio.has_suffix(line):
            return False
        return bool(re.search(r"\d", match[1]) or audio.find(match[1], folders))

    lines = list(itertools.islice(filter(None, map(str.strip, file.lines())), _SEARCHED_LINES))
    return bool(lines) and all(map(starts_with_id, lines))


def read(
    file: text_files.TextFile, folders: Sequence[Path], code_page: str
) -> tuple[list[tables.Row], list[segment_times.Span | None]]:
    """Return the rows and their times, with what `wav.scp`, `segments` and `utt2spk` add."""

    def beside(name: str) -> dict[str, str]:
        if not (path := file.path.with_name(name)).is_file():
            return {}
        lines = _lines(text_files.TextFile(path, file.parameter, code_page))
        return {key: rest for _, key, rest in lines}

    recordings, segments, speakers = map(beside, ("wav.scp", "segments", "utt2spk"))
    if command := next(
        (location for location in recordings.values() if location.endswith("|")), ""
    ):
        raise InputError(
            f"The wav.scp beside {file.path} ({file.parameter}) has commands, which are never run, "
            f"such as {command[:200]!r}. Put the path of the audio file in place of each. It may "
            "have any common format and rate."
        )
    first = itertools.islice(recordings.values(), _SEARCHED_LINES)
    if not any(audio.find(location, folders) for location in first):  # They have moved.
        recordings = {key: audio.clip_id(location) for key, location in recordings.items()}
    rows, spans = [], []
    for line, key, sentence in _lines(file):
        recording, *times = segments.get(key, key).split() or [key]
        speaker = key.partition("-")[0] if file.path.name.endswith(LIBRISPEECH) else ""
        cells = {"id": key, "sentence": sentence, "speaker": speakers.get(key, speaker)}
        rows.append(tables.Row(line, cells | {"name": recordings.get(recording, recording)}))
        spans.append(segment_times.of_cells(dict(zip(("start", "end"), times, strict=False)), {}))
    return rows, spans


def _lines(file: text_files.TextFile) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(file.lines(), 1):
        if parts := line.split(maxsplit=1):
            yield number, parts[0], "".join(parts[1:]).strip()
