"""List the audio to transcribe, from folders, a table or records: one row for each input."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from common import paths, progress
from common.data import record_sets, records
from common.errors import InputError
from common.files import tables
from common.speech import audio, corpus, reader
from common.speech.pipeline import clip_tables, exclusions
from common.speech.raw import decoder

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
) -> pd.DataFrame:
    """Return each input's `id`, `path` as named, `file` or None, and `sentence` and `locale` or "".

    Either source may be record sets. Their clips have a `record` too, which tells apart equal ids.
    A clip `is_scored` unless it is a training record, and validation records are given too.

    Args:
        audio_column: The name or number of the table's column of clips. By default it is chosen.
        code_page: The table's encoding if it is not Unicode. By default it is detected.
        vocabularies: For older records, as in `reader.index`.
    """
    if not paths.as_list(table):
        return _from_sources(audio_dir, "AUDIO_DIR", vocabularies)
    if all(map(record_sets.is_one, paths.all_matches(table, "TABLE"))):
        return _from_sources(table, "TABLE", vocabularies)
    folders = paths.all_matches(audio_dir, "AUDIO_DIR")
    choice = clip_tables.Choice(audio_column, sentence_column, id_column, code_page)
    others = {"id": [id_column], "locale": ["locale"]}
    rows = []
    for path in paths.find_tables(table, tables.SUFFIXES, "TABLE"):
        found = clip_tables.read(path, folders, "TABLE", choice, others, needs_sentences=False)
        for _, cells in found.rows:
            name = cells["name"].strip()
            own, file = cells.get("id", "").strip(), audio.find(name, found.folders)
            stated = cells.get("sentence", ""), cells.get("locale", "")
            rows.append((own or audio.clip_id(name), name, file, *stated))
    clips = pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
    if len(clips) > 1 and clips["sentence"].nunique() == 1 and clips["sentence"][0]:
        print("Every row of TABLE has the same sentence, so it is taken for a placeholder.")
        clips["sentence"] = ""
    if repeated := clips["id"].duplicated().sum():
        print(f"{repeated} rows of TABLE repeat an earlier id. Each still gets a row of its own.")
    return clips.assign(is_scored=True)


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
        decoder.stated_seconds(path)
    except decoder.UnusableClipError:
        return False
    return True
