"""Find the clips that `EXCLUDE` names."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from common import outputs, parameters, paths
from common.errors import InputError
from common.files import tables, text_files
from common.speech import audio
from common.speech.tables import clip_tables, segment_times

Parts = tuple[str, ...]  # A path's folders and its file's id, the last first.
_COMPARED = ["id", "path", "folders", "span", "row_id", "speaker", "crc32"]


class _Entry(NamedTuple):
    """A clip's id or path, any `record_name` and `id_ending`, and any error rate."""

    name: str
    record: str = ""
    ending: str = ""
    cer: float | None = None


class Found(NamedTuple):
    """The indexes of the clips that are simply named, and of those above `MAX_CER`."""

    named: list[Any]
    by_error: list[Any]


def find(clips: pd.DataFrame, exclude: Sequence[str], max_cer: float, code_page: str) -> Found:
    """Return which rows of a table of clips, or of an index of records, are listed."""
    if not exclude:
        return Found([], [])
    lists = {name: _listed(name, code_page) for name in exclude if _is_file(name)}
    typed = [name for entry in exclude if entry not in lists for name in entry.split(",")]
    lists[", ".join(typed)[:200]] = (_Entry(_plain(name)) for name in typed)
    matching, rows_of = _matcher(clips), dict[_Entry, list[Any]]()
    for source, listed in lists.items():
        entries = [entry for entry in listed if entry.name]
        wanted = [entry for entry in entries if entry.cer is None or entry.cer > max_cer]
        rows_of |= {entry: _meant(entry, matching(entry)) for entry in wanted}
        # A list of errors whose worst clips are gone already is still a list of these clips.
        rated = (entry for entry in entries if entry.cer is not None and entry.cer <= max_cer)
        if wanted and not any(map(rows_of.get, wanted)) and not any(map(matching, rated)):
            raise InputError(
                f"{source!r} in EXCLUDE matches no clip. The clips have ids such as "
                f"{', '.join(map(repr, clips['id'][:3]))}, and none is {wanted[0].name!r}. "
                "Mend it, or if those clips are left out already, take it out of EXCLUDE."
            )
    if unknown := [entry.name for entry, rows in rows_of.items() if not rows]:
        print(f"{len(unknown)} of the ids in EXCLUDE match no clip, such as {unknown[0]!r}.")
    named = {row for entry, rows in rows_of.items() if entry.cer is None for row in rows}
    by_error = {row for entry, rows in rows_of.items() if entry.cer is not None for row in rows}
    return Found(sorted(named), sorted(by_error))


def without_validation(rows: Sequence[Any], is_valid: pd.Series) -> list[Any]:
    """Return those of the rows above `MAX_CER` that may go."""
    stays = is_valid[list(rows)]
    if spared := int(stays.sum()):
        print(
            f"{spared:,} validation clips are above MAX_CER and stay, since leaving out a model's "
            "worst would flatter its scores."
        )
    return stays.index[~stays].tolist()


def record_name(crc32: int) -> str:
    """Return what tells a record from others of its id. No spreadsheet takes it for a number."""
    return f"crc-{crc32:08x}"


def _matcher(clips: pd.DataFrame) -> Callable[[_Entry], list[Any]]:
    """Return what gives the clips that fit an entry, whatever their folders.

    A segment goes by its own id, by its recording's, and by the one in its table.
    """
    by_id, by_row_id = defaultdict(list), defaultdict(list)
    for clip in clips.filter(_COMPARED).itertuples():
        span = getattr(clip, "span", None)
        recording = audio.clip_id(clip.path) if span else segment_times.ID_ENDING.sub("", clip.id)
        for name in {clip.id, recording}:
            by_id[name].append(clip)
        if span:
            by_row_id[clip.row_id].append(clip)

    def matching(entry: _Entry) -> list[Any]:
        name = audio.clip_id(entry.name)
        alike, segments = by_id.get(name, []), by_row_id.get(entry.name, [])
        if entry.ending and alike:
            return by_id.get(name + entry.ending) or [clip for clip in alike if clip.id == name]
        if alike and any(name not in (c.id, audio.clip_id(c.path)) for c in segments):
            raise InputError(
                f"{name!r} in EXCLUDE is the id of a recording, and of a segment of another. Name "
                f"the recording as {name + '.wav'!r}, or the segment as {segments[0].id!r}."
            )
        return alike or segments

    return matching


def _meant(entry: _Entry, alike: Sequence[Any]) -> list[Any]:
    if not alike or not hasattr(alike[0], "crc32"):
        return _meant_file(entry, alike)
    by_id = defaultdict(list)
    for clip in alike:
        by_id[clip.id].append(clip)
    return [row for records in by_id.values() for row in _meant_record(entry, records)]


def _meant_record(entry: _Entry, alike: Sequence[Any]) -> list[Any]:
    """Return which of the records that share an id are meant. They do not store their paths."""
    if entry.record:
        return [clip.Index for clip in alike if record_name(clip.crc32) == entry.record]
    if (count := len({clip.crc32 for clip in alike})) > 1:
        alike = [clip for clip in alike if clip.speaker in _parts(entry.name)[1:]]
        if len({clip.crc32 for clip in alike}) != 1:
            raise InputError(
                f"{entry.name!r} in EXCLUDE fits {count} different records, which do not store "
                "their folders. Give the records to notebook 03 as AUDIO_DIR, and set EXCLUDE to "
                "its clip_errors.csv."
            )
    return [clip.Index for clip in alike]


def _meant_file(entry: _Entry, alike: Sequence[Any]) -> list[Any]:
    """Return which of the clips that share an id are meant, by their paths' ends."""
    name, wanted = entry.name, _parts(entry.name)
    ranks: dict[tuple[int, bool], dict[Parts, list[Any]]] = defaultdict(lambda: defaultdict(list))

    @functools.cache
    def whole_path(path: str, folders: Sequence[Path]) -> Parts:
        file = audio.find(path, folders)
        return _parts(str(file.absolute()) if file else path)

    for clip in alike:
        as_typed, whole = _parts(clip.path), whole_path(clip.path, clip.folders)
        wanted = (*as_typed[:1], *wanted[1:])  # A segment's id stands for its file's.
        shared = max(_shared(wanted, as_typed), _shared(wanted, whole))
        if shared >= min(len(wanted), len(as_typed)):
            ranks[shared, as_typed == wanted][whole].append(clip.Index)
    files = ranks[max(ranks)] if ranks else {}
    if len(files) > 1:
        first, second = ("/".join(parts[2::-1]) for parts in list(files)[:2])
        raise InputError(
            f"{name!r} in EXCLUDE fits {len(files)} different clips, such as {first} and {second}. "
            "Give its folder too in EXCLUDE, or list each of them."
        )
    return next(iter(files.values()), [])


def _parts(name: str) -> Parts:
    parts = audio.without_suffix(name).replace("\\", "/").split("/")
    return tuple(part for part in reversed(parts) if part not in ("", "."))


def _shared(first: Parts, second: Parts) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (one, other) in pairs if one != other), min(len(first), len(second)))


def _is_file(entry: str) -> bool:
    return Path(entry).suffix.lower() in (*tables.SUFFIXES, *text_files.ARCHIVES, ".json", ".txt")


def _listed(entry: str, code_page: str) -> Iterator[_Entry]:
    for path in paths.matches(entry, "EXCLUDE"):
        if (file := text_files.TextFile(path, "EXCLUDE", code_page)).suffix == ".txt":
            yield from (_Entry(_plain(name)) for name in file.lines())
            continue
        required = {"name": [*clip_tables.FILE_COLUMNS, "id"]}
        table = tables.UserTable(file, list(required.values()))
        rows = table.rows(table.find(required, {"cer": ["cer"], "record": ["record"]}))
        spans = segment_times.of_rows(table) or itertools.repeat(None)
        for (line, cells), span in zip(rows, spans, strict=False):
            # A rate has no thousands, so a comma in one is a decimal point.
            rate = cells.get("cer", "").strip().replace(",", ".")
            where = f"{path} (EXCLUDE), line {line}: cer"
            record = cells.get("record", "").strip().lower()
            yield _Entry(
                _plain(cells["name"]),
                record if record.startswith("crc-") else "",
                segment_times.id_ending(span),
                parameters.convert(where, rate, float) if rate else None,
            )


def _plain(name: str) -> str:
    """Take off the apostrophe that a list for a spreadsheet has before an id such as -x1."""
    name = name.strip()
    return name[1:] if outputs.as_inert(name[1:]) == name else name
