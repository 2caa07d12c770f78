"""Read tables of clips, and decide which split each clip belongs to."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import scipy.cluster.hierarchy

from common import parameters, paths, progress
from common.errors import InputError
from common.files import tables
from common.speech import audio
from common.speech.tables import (
    clip_tables,
    copies,
    exclusions,
    rejected_rows,
    segment_times,
    subtitle_files,
)

__all__ = ["read"]

SPLITS = ("train", "unverified", "valid")
_OPTIONAL = {
    "up_votes": ("up_votes",),
    "down_votes": ("down_votes",),
    "split": ("split",),
    "speaker": clip_tables.SPEAKER_COLUMNS,
    "locale": ("locale",),
    "id": ("id", "segment_id", "utt_id", "utterance_id"),
}
_COLUMNS = ["path", "id", "sentence", "speaker", "locale", "folders", "split", "reason"]
_COLUMNS += ["span", "recording", "row_id", "table", "line"]
PSEUDO = "pseudo"  # The split of a model's own transcripts. They are trained on, and only that.
TABLES = "TRAIN_TABLE and VALID_TABLE"
_VALID_NAMES = ("valid", "validation", "val", "dev")


@progress.waiting("Reading the tables and finding the clips")
def read(
    train_table: paths.Sources,
    valid_table: paths.Sources = (),
    *,
    audio_dir: paths.Sources = (),
    exclude: Sequence[str] = (),
    valid_fraction: float = 0.05,
    seed: int = 0,
    max_cer: float = 0.5,
    audio_column: str = "",
    sentence_column: str = "",
    code_page: str = "",
    has_header: bool | None = None,
    max_rejected: float = rejected_rows.NO_LIMIT,
) -> pd.DataFrame:
    """Return a row for every row of the tables.

    Args:
        audio_dir: Where the clips are. By default, beside each table or in its `clips/`
            or `wavs/`.
        exclude: Clip ids or paths, or files that list them.
        valid_fraction: The share to hold out if there is no validation data.
        max_cer: Of a list with a `cer` column, only the clips above this are excluded, and
            none of validation.
        audio_column: The name or number of the column of clips. By default it is chosen, as is
            `sentence_column`.
        code_page: The encoding of the files that are not Unicode. By default it is detected.
        max_rejected: The share of the rows that may be lost. Give `writer.write` the same.

    Returns:
        The columns `path`, `id`, `sentence`, `speaker`, `locale`, `folders`, `split`, `reason`,
        `table` and `line`. A row with a reason will be rejected. A segment has its start and end
        as `span`, its file as `recording`, and any id that its table gives it as `row_id`.
    """
    parameters.fraction(VALID_FRACTION=valid_fraction)
    folders = paths.all_matches(audio_dir, "AUDIO_DIR")
    choice = clip_tables.Choice(
        _OPTIONAL, True, audio_column, sentence_column, "id", code_page, has_header
    )
    parts = []
    for parameter, sources in (("TRAIN_TABLE", train_table), ("VALID_TABLE", valid_table)):
        matched = (paths.matches(source, parameter) for source in paths.as_list(sources))
        files = [file for each in matched for file in paths.without_outputs(each, parameter)]
        found = clip_tables.read(subtitle_files.in_folders(files), folders, parameter, choice)
        parts += [_as_frame(table, parameter) for table in found]
    if not parts:
        raise InputError("There is no table to read. Set TRAIN_TABLE.")
    clips = pd.concat(parts, ignore_index=True)
    listed = exclusions.find(clips, exclude, max_cer, code_page)
    clips.loc[listed.named, "reason"] = rejected_rows.EXCLUDED
    _reject_repeats(clips)
    is_pseudo = clips["split"] == PSEUDO
    if valid_fraction and not (clips["split"] == "valid").any() and not is_pseudo.all():
        _hold_out(clips, valid_fraction, seed)
    # This comes after the hold-out, so that a list of errors does not change who is held out.
    worst = exclusions.without_validation(listed.by_error, clips["split"] == "valid")
    clips.loc[worst, "reason"] = rejected_rows.EXCLUDED
    if is_pseudo.any():
        print(f"{is_pseudo.sum():,} rows are pseudo-labels, which are only for training.")
    clips.loc[is_pseudo, "split"] = "train"
    rejected_rows.check_training_is_left(clips)
    if max_rejected != rejected_rows.NO_LIMIT:
        meant = rejected_rows.with_missing_files(rejected_rows.for_records(clips))
        rejected_rows.check(meant, TABLES, max_rejected, rejected_rows.MARGIN)
    return clips


def _as_frame(table: clip_tables.ClipTable, parameter: str) -> pd.DataFrame:
    path, rows = table.path, []
    find = functools.cache(lambda name: _file(name, table.folders))
    for row, span in zip(table.rows, table.spans, strict=True):
        name, speaker, locale, row_id = (
            row.cells.get(n, "").strip() for n in ("name", "speaker", "locale", "id")
        )
        if parameter == "VALID_TABLE" and row.cells.get("split", "").strip().lower() == PSEUDO:
            raise InputError(
                f"{path}, line {row.line}, is a pseudo-label, and a model's own transcripts cannot "
                "measure it. Give that table as TRAIN_TABLE, and not VALID_TABLE."
            )
        split, reason = ("valid", "") if parameter == "VALID_TABLE" else _split_of(row, path)
        reason = reason or (segment_times.fault(span) if name else "missing file name")
        clip_id = audio.clip_id(name) + segment_times.id_ending(span)
        clip = name, clip_id, row.cells["sentence"], speaker, locale, table.folders, split, reason
        segment = (span, find(name), row_id) if span else (None, None, "")
        rows.append((*clip, *segment, str(path), row.line))
    return pd.DataFrame(rows, columns=_COLUMNS)


def _file(name: str, folders: Sequence[Path]) -> Path | None:
    file = audio.find(name, folders)
    return file and paths.absolute(file)


def _split_of(row: tables.Row, path: Path) -> tuple[str, str]:
    """Return a row's split, and the reason if it can have none."""
    named = row.cells.get("split", "").strip().lower()
    if named in _VALID_NAMES:
        return "valid", ""
    if named == PSEUDO:
        return PSEUDO, ""
    if named not in ("", "train", "training"):
        return "", f"split is {named!r}, neither train nor valid"
    if "up_votes" not in row.cells and "down_votes" not in row.cells:
        return "train", ""
    verified = _votes(row, "up_votes", path) > _votes(row, "down_votes", path)
    return "train" if verified else "unverified", ""


def _votes(row: tables.Row, column: str, path: Path) -> int:
    name = f"{path} (TRAIN_TABLE), line {row.line}: {column}"
    return parameters.convert(name, row.cells.get(column, "").strip() or 0, int)


def _reject_repeats(clips: pd.DataFrame) -> None:
    """Of the rows that list one clip, keep one: of validation first, and a pseudo-label last.

    If validation lists every training clip, the user wants those scored, so each keeps two rows.
    """
    usable = clips[(clips["reason"] == "") & (clips["sentence"].str.strip() != "")]
    suspects = usable[usable["id"].duplicated(keep=False)]
    files = list(map(_file, suspects["path"], suspects["folders"]))
    suspects = suspects.assign(file=pd.Series(files, suspects.index, object)).dropna(subset="file")
    clip_tables.check_one_sentence(suspects[suspects["split"] != PSEUDO])
    is_valid = usable["split"] == "valid"
    is_itself = usable.loc[~is_valid, "id"].isin(usable.loc[is_valid, "id"]).all()
    seen: dict[tuple[Path, str, bool], str] = {}
    ranks = {"valid": 0, "train": 1, "unverified": 1, PSEUDO: 2}
    for row in suspects.sort_values(
        "split", key=lambda s: s.map(ranks), kind="stable"
    ).itertuples():
        if (key := (row.file, row.id, is_itself and row.split == "valid")) in seen:
            clips.loc[row.Index, "reason"] = rejected_rows.DUPLICATE.format(seen[key])
        seen.setdefault(key, row.split)


def _hold_out(clips: pd.DataFrame, fraction: float, seed: int) -> None:
    """Move whole speakers, or failing that whole recordings or sentences, to `valid`.

    Those that share a recording, or a copy of one, move together.
    """
    train = clips[(clips["split"] == "train") & (clips["reason"] == "")]
    together, is_segment = _sharing_audio(train), train["span"].notna()
    by_speaker = train.loc[train["speaker"] != "", "speaker"].nunique() > 1
    if by_speaker and is_segment.any():  # An interviewer may be in every recording.
        by_speaker = _linked(train["speaker"], together) is not None
    names = train["speaker"] if by_speaker else train["sentence"].mask(is_segment, train["path"])
    linked = _linked(names, together)
    groups = names if linked is None else linked
    sizes = groups[groups != ""].value_counts().to_dict()
    shuffled = sorted(sizes, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    room, chosen = int(fraction * len(train)), set()
    wanted = by_speaker or ((room > 0 or is_segment.any()) and len(sizes) > 1)
    for name in shuffled:
        if sizes[name] <= room:
            chosen.add(name)
            room -= sizes[name]
    if wanted and not chosen:
        chosen.add(min(shuffled, key=sizes.__getitem__))
    held_out = train.index[groups.isin(chosen)]
    clips.loc[held_out, "split"] = "valid"
    # Notebook 02 can add the unverified clips to training.
    is_spare = (clips["split"] != "valid") & (clips["reason"] == "")
    is_heard = clips["recording"].isin(set(train.loc[held_out, "recording"].dropna()))
    clips.loc[is_spare & is_heard, "reason"] = rejected_rows.HELD_OUT
    if by_speaker:
        is_heard = clips["speaker"].isin(set(train.loc[held_out, "speaker"]) - {""})
        is_spare &= clips["split"] == "unverified"
        clips.loc[is_spare & is_heard, "reason"] = "unverified, and its speaker is held out"
    if not chosen:
        lack = "only one recording" if is_segment.any() else "too little to hold any out"
        print(f"There is no validation data, and {lack}. Set VALID_TABLE.")
        return
    unit = (
        "recordings" if is_segment.any() else "sentences (the table does not tell speakers apart)"
    )
    count, unit = names[held_out].nunique(), "speakers" if by_speaker else unit
    print(f"No validation data: held out {len(held_out)} clips, of {count} {unit}.")


def _sharing_audio(clips: pd.DataFrame) -> list[list[int]]:
    """Return the positions of each set of rows that have one file, or copies of one."""
    rows = defaultdict(list)
    for place, name in enumerate(zip(clips["path"], clips["folders"], strict=True)):
        rows[name].append(place)
    places = list(rows.values())
    copied = [[row for file in files for row in places[file]] for files in copies.same_files(rows)]
    return [*(each for each in places if len(each) > 1), *copied]


def _linked(groups: pd.Series, together: Sequence[list[int]]) -> pd.Series | None:
    """Give one name to the `groups` that have rows `together`. Return None if that leaves one.

    The writer rejects any copy of a validation clip that then stays in training.
    """
    names = groups.to_numpy(object, copy=True)
    linked = scipy.cluster.hierarchy.DisjointSet(set(names) - {""})
    for places in together:
        names[places] = first = max(names[places])  # A clip with no speaker goes with its copy.
        for other in set(groups.iloc[places]) - {""}:
            linked.merge(first, other)
    if linked.n_subsets < 2:
        return None
    least = {name: min(subset) for subset in linked.subsets() if len(subset) > 1 for name in subset}
    return pd.Series([least.get(name, name) for name in names], groups.index, object)
