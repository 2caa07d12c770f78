"""Read the times by which a table's rows mark segments of longer recordings."""

import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from common.data import parallel
from common.errors import InputError
from common.files import audio_files, structured, tables
from common.speech import audio

Span = tuple[float, float]  # A start and an end, in seconds. One that cannot be read is NaN.

BAD = "bad times: "
ID_ENDING = re.compile(r"_\d{7,}_\d{7,}$")
_COLUMN = re.compile(
    r"(?:segment)?(start|begin|onset|offset|end|stop|duration)(?:time)?"
    r"(?:(?:in)?(?:s|secs?|seconds|(ms|msec|milliseconds)))?"
)
_TIME = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,4}):)?([+-]?(?:\d+\.?|\d*\.\d+)(?:e[+-]?\d+)?) ?s?")
_DATE = re.compile(r"(?:19[7-9]|20\d)\d-\d\d-\d\d")
_LONGEST = 1e15  # No time, in any unit, is greater.
_SAME_LENGTH, _SHORTEST = 0.1, 0.05
_SENTENCE_SECONDS = 0.1, 60  # The typical segment lies between these, if its times are seconds.


def of_rows(table: tables.UserTable) -> Iterator[Span | None] | None:
    """Return each row's times, if the table has any. A duration alone marks nothing."""
    places, scales = {}, {}
    for place, name in reversed(list(enumerate(table.header))):
        if match := _COLUMN.fullmatch(re.sub(r"[\W_]", "", name.lower())):
            places[match[1]], scales[match[1]] = place, 1000 if match[2] else 1
    is_json = table.file.suffix in structured.JSON_SUFFIXES
    if not is_json and places.keys().isdisjoint(["start", "begin", "onset", "offset"]):
        return None
    late = {name: [name] for name in ("start", "end", "offset", "duration")}
    return (of_cells(row.cells, scales) for row in table.values(places, late))


def of_cells(cells: Mapping[str, object], scales: Mapping[str, int]) -> Span | None:
    """Return one row's times, or None if it leaves the whole recording.

    Example:
        >>> of_cells({"offset": "1:02,5", "duration": 1500}, {"duration": 1000})
        (62.5, 64.0)
    """
    texts = {name: str(cell).strip() for name, cell in cells.items() if cell == cell}
    times = {
        name: _seconds(text) / scales.get(name, 1)
        for name, text in texts.items()
        if text not in ("", "None") and not _DATE.match(text)
    }
    if "onset" in times and "offset" in times:  # Phoneticians end a sound at its offset.
        times["stop"] = times.pop("offset")
    start = next((times[n] for n in ("start", "begin", "onset", "offset") if n in times), None)
    end = times.get("end", times.get("stop"))
    if start is None:
        return None if end is None else (math.nan, end)
    if end is None and "duration" not in times:
        return (start, math.nan) if start else None
    return start, round(start + times["duration"], 6) if end is None else end


def checked(
    spans: Sequence[Span | None], rows: Sequence[tables.Row], folders: Sequence[Path], source: str
) -> list[Span | None]:
    """Compare the times with their recordings' lengths, and return those to cut by.

    A file's only row takes all of it if the two are as long. Corpora whose clips are cut already
    keep the times that they were cut at.
    """
    names = [row.cells["name"].strip() for row in rows]
    timed = list({name: None for name, span in zip(names, spans, strict=True) if span})
    stated = parallel.in_threads(lambda name: _stated_seconds(audio.find(name, folders)), timed)
    lengths, uses = dict(zip(timed, stated, strict=True)), Counter(names)

    def to_cut(name: str, span: Span | None) -> Span | None:
        if span is None:
            return (math.nan, math.nan) if name in lengths else None
        length = lengths[name] or span[1]
        is_whole = uses[name] == 1 and abs(span[1] - span[0] - length) <= _SAME_LENGTH
        return None if is_whole and span[0] < span[1] else span

    kept = list(map(to_cut, names, spans))
    usable = [
        (row, span, lengths[name] or math.nan)
        for row, span, name in zip(rows, kept, names, strict=True)
        if span and 0 <= span[0] < span[1]
    ]
    if usable:
        _check_units(usable, source)
    elif all(kept):
        raise InputError(
            f"No row of {source} has times to cut by. Line {rows[0].line} has {fault(kept[0])}. "
            "Give the columns start and end, or offset and duration, in seconds. If the clips are "
            "not to be cut, give those columns other names."
        )
    return kept


def fault(span: Span | None) -> str:
    """Return why no recording could have this segment, or the empty text."""
    if span is None:
        return ""
    if any(map(math.isnan, span)):
        return BAD + "missing, or not a number"
    if span[0] < 0:
        return BAD + "the start is negative"
    if span[1] <= span[0]:
        return BAD + "the end is not after the start"
    # So too where 1,200 to 1,204 were whole seconds.
    return BAD + f"under {_SHORTEST} s long" if span[1] - span[0] < _SHORTEST else ""


def id_ending(span: Span | None) -> str:
    """Return what a segment's id adds to its recording's: the times in milliseconds.

    Example:
        >>> id_ending((0.5, 61.25)), id_ending(None)
        ('_0000500_0061250', '')
    """
    return "".join(f"_{1000 * seconds:07.0f}" for seconds in span or ())


def as_columns(clips: pd.DataFrame) -> pd.DataFrame:
    """Return `start` and `end` as they are read back, or no columns if there are no segments."""
    spans = clips.get("span", ())
    if not any(spans):
        return clips[[]]
    cells = [["?" if math.isnan(t) else t for t in span] if span else ["", ""] for span in spans]
    return pd.DataFrame(cells, clips.index, ["start", "end"], object)


def _seconds(text: str) -> float:
    """Read a number or a clock's time. The last comma or point is the decimal one.

    Example:
        >>> _seconds("1,200.5"), _seconds("\\uff10\\uff0e\\uff15")  # The second is in full width.
        (1200.5, 0.5)
    """
    text = unicodedata.normalize("NFKC", text).lower()
    text = re.sub(r"[.,](?=\d{3}[.,])", "", text).replace(",", ".")
    if not (match := _TIME.fullmatch(text)):
        return math.nan
    hours, minutes, seconds = map(float, match.groups("0"))
    total = round(3600 * hours + 60 * minutes + seconds, 6)
    return total if abs(total) < _LONGEST else math.nan


def _stated_seconds(path: Path | None) -> float | None:
    """Return NaN for a file that states no length, and None for one that cannot be read."""
    try:
        return (audio_files.stated_seconds(path) or math.nan) if path else None
    except audio.UnusableClipError:
        return None


def _check_units(segments: Sequence[tuple[tables.Row, Span, float]], source: str) -> None:
    """Refuse times that cannot be seconds, given each row, its times and its file's length."""
    lengths = [round(end - start, 6) for _, (start, end), _ in segments]
    typical, (shortest, longest) = statistics.median(lengths), _SENTENCE_SECONDS
    fitting = sum(end <= 2 * length for _, (_, end), length in segments)
    beyond = sum(end > 2 * length for _, (_, end), length in segments)
    sentences = [row.cells.get("sentence", "") for row, _, _ in segments]
    is_too_slow = len(set(sentences)) > 1 and sum(lengths) > 10 * len("".join(sentences))
    if typical < shortest or (typical > longest and (beyond > fitting or is_too_slow)):
        row, (start, end), length = segments[lengths.index(statistics.median_low(lengths))]
        lasts = "" if math.isnan(length) else f", whose length is {length:,.1f} s"
        raise InputError(
            f"The times of {source} are not seconds: line {row.line} runs from {start:.10g} to "
            f"{end:.10g} in {row.cells['name']!r}{lasts}. If they are milliseconds, end their "
            "columns' names in _ms, as in start_ms and end_ms. Otherwise convert them to seconds: "
            "samples are divided by the recording's rate."
        )
