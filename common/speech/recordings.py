"""List the audio to transcribe, from folders, a table or records: one row for each input."""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from common import paths, progress
from common.data import record_sets, records
from common.errors import InputError
from common.files import audio_files, tables
from common.speech import audio, corpus, reader
from common.speech.tables import clip_tables, exclusions, kaldi, rejected_rows, segment_times

__all__ = ["read"]

_COLUMNS = ["id", "path", "file", "sentence", "locale"]


@progress.waiting("Finding the clips")
def read(
    audio_dir: paths.Sources,
    table: paths.Sources = (),
    *,
    id_column: str = "id",
    sentence_column: str = "sentence",
    audio_column: str = "",
    code_page: str = "",
    vocabularies: Sequence[str] = (),
    has_header: bool | None = None,
    max_rejected: float = rejected_rows.NO_LIMIT,
) -> pd.DataFrame:
    """Return each input's `id`, `path` as named, `file` or None, and `sentence` and `locale` or "".

    Either source may be record sets. Their clips have a `record` too, which tells apart equal ids.
    A clip `is_scored` unless it is a training record, and validation records are given too.
    A table's clips have their `table` and `line`, and a segment has its times as `span`.

    Args:
        audio_column: The name or number of the table's column of clips. By default it is chosen.
        code_page: The table's encoding if it is not Unicode. By default it is detected.
        vocabularies: For older records, as in `reader.index`.
        max_rejected: The share of a table's rows that may lack a file, or have bad times.
    """
    if not paths.as_list(table):
        return _from_sources(audio_dir, "AUDIO_DIR", vocabularies)
    if all(map(record_sets.is_one, paths.all_matches(table, "TABLE"))):
        return _from_sources(table, "TABLE", vocabularies)
    folders = paths.all_matches(audio_dir, "AUDIO_DIR")
    others = {"ID_COLUMN": [id_column], "locale": ["locale"]}
    choice = clip_tables.Choice(
        others, False, audio_column, sentence_column, id_column, code_page, has_header
    )
    files = paths.find_tables(table, (*tables.SUFFIXES, kaldi.LIBRISPEECH), "TABLE")
    found = clip_tables.read(files, folders, "TABLE", choice)
    rows = [row for each in found for row in _from_table(each)]
    clips = pd.DataFrame(rows, columns=[*_COLUMNS, "span", "table", "line"], dtype=object)
    clip_tables.check_one_sentence(clips)
    reasons = (
        clips["span"].map(segment_times.fault).mask(clips["file"].isna(), rejected_rows.MISSING)
    )
    rejected_rows.check(clips.assign(reason=reasons), "TABLE", max_rejected, rejected_rows.MARGIN)
    if len(clips) > 1 and clips["sentence"].nunique() == 1 and clips["sentence"][0]:
        print("Every row of TABLE has the same sentence, so it is taken for a placeholder.")
        clips["sentence"] = ""
    if repeated := clips["id"].duplicated().sum():
        print(f"{repeated} rows of TABLE repeat an earlier id. Each still gets a row of its own.")
    return clips.assign(is_scored=True)


def _from_table(table: clip_tables.ClipTable) -> Iterator[tuple[object, ...]]:
    """Yield each row. Segments keep the table's ids, unless those are their recordings'."""
    find = functools.cache(lambda name: audio.find(name, table.folders))
    names = [row.cells["name"].strip() for row in table.rows]
    ids = [row.cells.get("ID_COLUMN", row.cells.get("id", "")).strip() for row in table.rows]
    endings = list(map(segment_times.id_ending, table.spans))
    named = {(given, name) for given, name in zip(ids, names, strict=True) if given}
    are_own = len(named) == len({row for row in zip(ids, names, endings, strict=True) if row[0]})
    stems = Counter({find(name) or name: audio.clip_id(name) for name in names}.values())
    rows = zip(table.rows, table.spans, names, ids, endings, strict=True)
    for row, span, name, given, ending in rows:
        stem = name if stems[audio.clip_id(name)] > 1 else audio.clip_id(name)
        clip_id = given if given and are_own else (given or stem) + ending
        file = audio.Segment(path, *span) if (path := find(name)) and span else path
        stated = row.cells.get("sentence", ""), row.cells.get("locale", "")
        yield clip_id, name, file, *stated, span, str(table.path), row.line


def _from_sources(
    sources: paths.Sources, parameter: str, vocabularies: Sequence[str]
) -> pd.DataFrame:
    """Take the audio files of each source, or if it has none, its records."""
    files: dict[Path, Path] = {}
    stored = []
    for source in paths.as_list(sources):
        found = paths.find(
            source, [*audio.SUFFIXES, records.SUFFIX], parameter, also=_is_unnamed_audio
        )
        if own := [path for path in found if path.suffix != records.SUFFIX]:
            for path in own:
                files.setdefault(path.resolve(), path)
            continue
        splits = [name for name in corpus.SPLITS if any(p.parent.name == name for p in found)]
        stored += [
            reader.index(source, split, vocabularies=vocabularies, parameter=parameter)
            for split in splits or ["train"]
        ]
    if files and stored:
        raise InputError(f"{parameter} names both audio files and records. Keep one kind.")
    return _from_records(pd.concat(stored)) if stored else _from_files(list(files.values()))


def _from_records(index: pd.DataFrame) -> pd.DataFrame:
    index = index.drop_duplicates(records.PLACE)
    rows = [
        (
            *(clip.id, clip.id),
            audio.StoredClip((clip.shard, clip.offset, clip.size, clip.crc32), clip.num_samples),
            *(clip.raw_text or clip.text, clip.language, exclusions.record_name(clip.crc32)),
        )
        for clip in index.itertuples()
    ]
    splits = index["shard"].map({shard: Path(shard).parent.name for shard in set(index["shard"])})
    is_training = splits.isin(set(corpus.SPLITS) - {"valid"}).to_numpy()
    if is_training.all():
        print("These are training records. A model that trained on them is scored on what it saw.")
    elif is_training.any():
        print(f"The {is_training.sum():,} training records are transcribed, and are not scored.")
    clips = pd.DataFrame(rows, columns=[*_COLUMNS, "record"], dtype=object)
    return clips.assign(is_scored=~is_training | is_training.all())


def _from_files(files: Sequence[Path]) -> pd.DataFrame:
    uses = Counter(file.stem for file in files)
    if alike := [file for file in files if uses[file.stem] > 1]:
        print(f"{len(alike)} files share a name, such as {alike[0]}. Their paths are their ids.")
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    ids = [
        f.stem if uses[f.stem] == 1 else f.absolute().relative_to(root).as_posix() for f in files
    ]
    rows = [(own, str(file), file, "", "") for own, file in zip(ids, files, strict=True)]
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=object).assign(is_scored=True)


def _is_unnamed_audio(path: Path) -> bool:
    """Return whether a file has no extension and holds audio, as a browser's `blob` may."""
    if path.suffix:
        return False
    try:
        audio_files.stated_seconds(path)
    except audio_files.UnusableClipError:
        return False
    return True
