"""Read a table of clips, choosing its columns by the one rule of notebooks 01 and 03."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import regex

from common.errors import InputError
from common.files import columns, tables, text_files
from common.speech import audio
from common.speech.tables import kaldi, segment_times, stored_clips, subtitle_files

FILE_COLUMNS = (
    *("path", "file_name", "file", "file_path", "audio_path", "audio_filepath", "audio_file"),
    *("audio.path", "audio", "wav_filename", "wav_path", "wav"),
)
SENTENCE_COLUMNS = ("sentence", "transcript", "transcription", "text")
SPEAKER_COLUMNS = ("client_id", "speaker", "speaker_id")
_PROBED_ROWS, _TABLES_SHOWN = 200, 5


class Choice(NamedTuple):
    """How tables are read. What is empty is chosen by rule.

    Attributes:
        others: Optional columns.
        sentence_column: Unless the table `needs_sentences`, it is only tried first.
    """

    others: columns.Columns
    needs_sentences: bool
    audio_column: str = ""
    sentence_column: str = ""
    id_column: str = "id"
    code_page: str = ""
    has_header: bool | None = None


class ClipTable(NamedTuple):
    """Rows, whose cells are `name` and what else the table has, their times, and their folders."""

    path: Path
    rows: list[tables.Row]
    spans: list[segment_times.Span | None]
    folders: tuple[Path, ...]


def read(
    paths: Iterable[Path], folders: Sequence[Path], parameter: str, choice: Choice
) -> Iterator[ClipTable]:
    """Yield each table, and print which of its columns hold the clips and the sentences."""
    subtitled: dict[Path | None, Path] = {}
    for number, path in enumerate(paths):
        file = text_files.TextFile(path, parameter, choice.code_page)
        places = tuple(folders) or _folders_beside(path)
        if file.suffix in subtitle_files.SUFFIXES:
            table, reading = _subtitles(file, (path.parent, *places), subtitled)
        elif kaldi.is_transcript(file, places):
            table, reading = _transcript(file, places, choice)
        else:
            table, reading = _table(file, places, choice)
        if any(table.spans):
            source = f"{path} ({parameter})"
            spans = segment_times.checked(table.spans, table.rows, table.folders, source)
            table, count = table._replace(spans=spans), sum(map(bool, spans))
            reading += f" {count:,} rows are segments." if count else " The clips are cut already."
        if number <= _TABLES_SHOWN:
            print(f"{path.name}{reading}" if number < _TABLES_SHOWN else "More tables follow.")
        yield table


def check_one_sentence(clips: pd.DataFrame) -> None:
    """Refuse a `file` that has different sentences, and no `span` to tell where each is said."""
    whole = clips[clips["span"].isna() & clips["file"].notna()]
    whole = whole[whole["file"].duplicated(keep=False)]
    said = whole.assign(said=whole["sentence"].map(_letters)).query("said != ''")
    distinct = said.drop_duplicates(["file", "said"])
    for file in distinct.loc[distinct["file"].duplicated(), "file"].head(1):
        first, second, *_ = distinct[distinct["file"] == file].itertuples()
        raise InputError(
            f"{file} has different sentences and no times: {first.sentence[:60]!r} on line "
            f"{first.line} of {first.table}, and {second.sentence[:60]!r} on line {second.line} of "
            f"{second.table}. If they are parts of one recording, give the table a header with "
            "start and end, or offset and duration, in seconds. Otherwise delete the wrong row, "
            "or set AUDIO_COLUMN to the column that names each row's own clip."
        )


def _folders_beside(path: Path) -> tuple[Path, ...]:
    """Return where Common Voice, LJSpeech, FLEURS and Kaldi's recipes keep a table's clips."""
    home = path.parent
    usual = [home / "wavs", home / "audio" / path.name.partition(".")[0]]
    recipe = [*home.absolute().parents[:2], Path()] if (home / "wav.scp").is_file() else []
    return (home / "clips", *filter(Path.is_dir, usual), home, *recipe)


def _subtitles(
    file: text_files.TextFile, folders: tuple[Path, ...], subtitled: dict[Path | None, Path]
) -> tuple[ClipTable, str]:
    """Read a recording's cues, unless it is `subtitled` already, perhaps in another language."""
    rows, spans = subtitle_files.read(file, folders)
    name = rows[0].cells["name"]
    if (other := subtitled.setdefault(audio.find(name, folders), file.path)) != file.path:
        raise InputError(
            f"Both {other} and {file.path} are subtitles of {name}. Keep the one in the spoken "
            f"language in {file.parameter}, as with a pattern such as *.en.srt."
        )
    return ClipTable(file.path, rows, spans, folders), f": subtitles of {name}."


def _transcript(
    file: text_files.TextFile, folders: tuple[Path, ...], choice: Choice
) -> tuple[ClipTable, str]:
    rows, spans = kaldi.read(file, folders, choice.code_page)
    if not rows:
        raise InputError(f"{file.path} is empty. Check {file.parameter}.")
    if not any(audio.find(row.cells["name"], folders) for row in _spread(rows)):
        raise _not_found(file.path, rows[0].cells["name"], folders)
    return ClipTable(file.path, rows, spans, folders), ": each line is an id and its sentence."


def _table(
    file: text_files.TextFile, folders: tuple[Path, ...], choice: Choice
) -> tuple[ClipTable, str]:
    """Read a table, and say how.

    Unless the table holds the audio itself, the clips' column is the first of these that names
    clips which exist: one with a usual name for files; the only one whose cells end as audio
    files do; the ids.
    """
    ids, named = [choice.id_column, "id"], choice.audio_column
    sentences = [choice.sentence_column] if choice.sentence_column else []
    sentences += [] if sentences and choice.needs_sentences else SENTENCE_COLUMNS
    place = int(named) - 1 if columns.is_number(named) else 0

    def is_row(cells: list[str]) -> bool:
        cells = [cell.strip() for cell in cells]
        has_file = any(audio.has_suffix(cell) for cell in cells)
        name = "".join(cells[place : place + 1])
        return len(cells) > 1 and bool(has_file or audio.find(name, folders))

    wanted = [[named] if named else [*FILE_COLUMNS, *ids], sentences]
    table = tables.UserTable(file, wanted, is_row, has_header=choice.has_header)
    first = _first_cells(table)
    if not any(first.values()) and not stored_clips.column(table, ""):
        raise InputError(f"{file.path} has a header but no rows. Check {file.parameter}.")

    places, asked = table.find({}, choice.others), {"SENTENCE_COLUMN": sentences}
    is_given = len(sentences) == 1 or columns.is_number(sentences[0])
    if is_named := table.has_header or is_given:
        said = table.find(asked) if choice.needs_sentences else table.find({}, asked)
        places |= {"sentence": said["SENTENCE_COLUMN"]} if said else {}
    if not (stored := stored_clips.column(table, named)):
        places["name"] = _reachable(table, _candidates(table, first, named, ids), folders)
    if not is_named:
        places |= _unnamed_sentences(table, first, places["name"], choice.needs_sentences)
    if stored:
        names, folder = stored_clips.unpack(table, stored)
        others_of = (
            table.rows(places) if places else (tables.Row(n + 1, {}) for n in range(len(names)))
        )
        pairs = zip(others_of, names, strict=True)
        rows = [tables.Row(line, cells | {"name": name}) for (line, cells), name in pairs]
        folders = (folder,)
    else:
        rows = list(table.rows(places))

    told = (
        f"the sentences from {table.header[places['sentence']]!r}" if "sentence" in places else ""
    )
    reading = (
        f"{'' if table.has_header else ', which has no header'}: the clips are from column "
        f"{stored or table.header[places['name']]!r}, and {told or 'there are no sentences'}."
    )
    spans = list(segment_times.of_rows(table) or [None] * len(rows))
    return ClipTable(file.path, rows, spans, folders), reading


def _first_cells(table: tables.UserTable) -> dict[int, list[str]]:
    """Return the text in the first rows of each column that could name clips or hold sentences."""
    header = table.header
    # A column of audio itself would be slow to read, and so would one that contains it.
    plain = {
        str(place): place
        for place, name in enumerate(header)
        if not name.endswith((".bytes", ".array"))
        and not any(n.startswith(f"{name}.") for n in header)
    }
    rows = list(itertools.islice(table.values(plain), _PROBED_ROWS))
    return {
        place: [
            str(cell).strip()
            for row in rows
            if isinstance(cell := row.cells[key], str | int | float)
        ]
        for key, place in plain.items()
    }


def _unnamed_sentences(
    table: tables.UserTable, first: dict[int, list[str]], clips: int, is_needed: bool
) -> dict[str, int]:
    """Return the column of sentences in a table that has no header, or ask for it."""
    others = [place for place, cells in first.items() if place != clips and any(cells)]
    texts = [place for place in others if any(map(str.isalpha, "".join(first[place])))]
    # LJSpeech, LibriTTS and FLEURS give each sentence as it was written, and then normalised.
    for written, normalised in itertools.pairwise(texts):
        pairs = list(
            zip(map(_letters, first[written]), map(_letters, first[normalised]), strict=True)
        )
        if 2 * sum(one == other for one, other in pairs) >= len(pairs) < 10 * len(set(pairs)):
            return {"sentence": normalised}
    candidates = texts or (others if is_needed else [])
    if len(candidates) > 1:
        choices = "".join(
            f'\nSENTENCE_COLUMN = "{place + 1}"  # {first[place][0][:60]!r}' for place in candidates
        )
        raise InputError(
            f"{table.file.path} ({table.file.parameter}) has no header to say which column holds "
            f"the sentences. Set one of these:{choices}"
        )
    if is_needed and not candidates:
        raise InputError(f"{table.file.path} has no sentences. Check {table.file.parameter}.")
    return {"sentence": candidates[0]} if candidates else {}


def _letters(sentence: str) -> str:
    return regex.sub(r"[^\p{L}\p{M}\p{N}]", "", unicodedata.normalize("NFC", sentence.casefold()))


def _candidates(
    table: tables.UserTable, first: dict[int, list[str]], named: str, ids: Sequence[str]
) -> list[list[int]]:
    """Return the columns that may name the clips, best first. Those in one list are equals."""
    if named:
        return [list(table.find({"AUDIO_COLUMN": [named]}).values())]

    def called(names: Sequence[str]) -> list[list[int]]:
        matches = (table.find({}, {"AUDIO_COLUMN": [name]}).values() for name in names)
        return [list(match) for match in matches if match and set(match) <= first.keys()]

    like_files = [
        place
        for place, cells in first.items()
        if sum(map(audio.has_suffix, cells)) > len(cells) / 2
    ]

    if not table.has_header:
        return [like_files or [0]]

    def stems(place: int) -> list[str]:
        return list(map(audio.clip_id, first[place]))

    ids_of_files = [match for match in called(ids) if match[0] in like_files]
    # Ids that differ from the files' names would fit other rows' clips by chance.
    other_ids = [
        match for match in called(ids) if all(stems(p) == stems(*match) for p in like_files)
    ]
    ranked = [*called(FILE_COLUMNS), *ids_of_files, like_files, *other_ids]
    if not any(ranked):
        table.find({"AUDIO_COLUMN": [*FILE_COLUMNS[:3], "id"]})
    return list(filter(None, ranked))


def _reachable(table: tables.UserTable, ranked: list[list[int]], folders: Sequence[Path]) -> int:
    """Return the best column for which any of some rows spread over the table has its clip."""
    path, parameter = table.file.path, table.file.parameter
    rows = list(table.rows({str(place): place for equals in ranked for place in equals}))
    probed = _spread(rows)

    def clips(place: int) -> tuple[Path | None, ...]:
        return tuple(audio.find(row.cells[str(place)].strip(), folders) for row in probed)

    for equals in ranked:
        working = {reached: place for place in reversed(equals) if any(reached := clips(place))}
        if len(working) > 1:
            names = " and ".join(repr(table.header[place]) for place in sorted(working.values()))
            raise InputError(
                f"In {path}, the columns {names} name different clips. Set AUDIO_COLUMN to the "
                f"one that the sentences belong to, or check {parameter}."
            )
        if working:
            return working.popitem()[1]
    best = ranked[0][0]
    other = f", or AUDIO_COLUMN if {table.header[best]!r} is not their column"
    raise _not_found(path, rows[0].cells[str(best)].strip(), folders, other)


def _spread(rows: list[tables.Row]) -> list[tables.Row]:
    return rows[:: max(len(rows) // _PROBED_ROWS, 1)]


def _not_found(path: Path, name: str, folders: Sequence[Path], other: str = "") -> InputError:
    return InputError(
        f"The clips of {path}, such as {name!r}, are not in {' or '.join(map(str, folders))}. Set "
        f"AUDIO_DIR to the folder that holds them{other}."
    )
