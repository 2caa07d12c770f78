"""Read tables of clips, and decide which split each clip belongs to."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import scipy.cluster.hierarchy

from common import parameters, paths, progress
from common.errors import InputError
from common.files import tables
from common.speech import audio
from common.speech.pipeline import clip_tables, copies, exclusions

__all__ = ["read"]

SPLITS = ("train", "unverified", "valid")
_OPTIONAL = {
    "up_votes": ("up_votes",),
    "down_votes": ("down_votes",),
    "split": ("split",),
    "speaker": ("client_id", "speaker", "speaker_id"),
    "locale": ("locale",),
}
_COLUMNS = ["path", "id", "sentence", "speaker", "locale", "folders", "split", "reason"]
PSEUDO = "pseudo"  # The split of a model's own transcripts. They are trained on, and only that.
DUPLICATE = "duplicate of a clip in {}"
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

    Returns:
        The columns `path`, `id`, `sentence`, `speaker`, `locale`, `folders`, `split` and
        `reason`. A row with a reason will be rejected.
    """
    parameters.fraction(VALID_FRACTION=valid_fraction)
    folders = paths.all_matches(audio_dir, "AUDIO_DIR")
    choice = clip_tables.Choice(audio_column, sentence_column, code_page=code_page)
    parts = [
        _read_table(path, folders, parameter, choice)
        for parameter, sources in (("TRAIN_TABLE", train_table), ("VALID_TABLE", valid_table))
        for source in paths.as_list(sources)
        for path in paths.without_outputs(paths.matches(source, parameter), parameter)
    ]
    if not parts:
        raise InputError("There is no table to read. Set TRAIN_TABLE.")
    clips = pd.concat(parts, ignore_index=True)
    listed = exclusions.find(clips, exclude, max_cer, code_page)
    clips.loc[listed.named, "reason"] = "excluded"
    _reject_repeats(clips)
    is_pseudo = clips["split"] == PSEUDO
    if valid_fraction and not (clips["split"] == "valid").any() and not is_pseudo.all():
        _hold_out(clips, valid_fraction, seed)
    # This comes after the hold-out, so that a list of errors does not change who is held out.
    worst = exclusions.without_validation(listed.by_error, clips["split"] == "valid")
    clips.loc[worst, "reason"] = "excluded"
    if is_pseudo.any():
        print(f"{is_pseudo.sum():,} rows are pseudo-labels, which are only for training.")
    clips.loc[is_pseudo, "split"] = "train"
    return clips


def _read_table(
    path: Path, folders: Sequence[Path], parameter: str, choice: clip_tables.Choice
) -> pd.DataFrame:
    table = clip_tables.read(path, folders, parameter, choice, _OPTIONAL, needs_sentences=True)
    rows = []
    for row in table.rows:
        name, speaker, locale = (
            row.cells.get(n, "").strip() for n in ("name", "speaker", "locale")
        )
        if parameter == "VALID_TABLE" and row.cells.get("split", "").strip().lower() == PSEUDO:
            raise InputError(
                f"{path}, line {row.line}, is a pseudo-label, and a model's own transcripts cannot "
                "measure it. Give that table as TRAIN_TABLE, and not VALID_TABLE."
            )
        split, reason = ("valid", "") if parameter == "VALID_TABLE" else _split_of(row, path)
        reason = reason if name else f"missing file name on line {row.line}"
        own = name, audio.clip_id(name), row.cells["sentence"], speaker, locale
        rows.append((*own, table.folders, split, reason))
    return pd.DataFrame(rows, columns=_COLUMNS)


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
    usable = clips[clips["reason"] == ""]
    suspects = usable[usable["id"].duplicated(keep=False)]
    is_valid = usable["split"] == "valid"
    is_itself = usable.loc[~is_valid, "id"].isin(usable.loc[is_valid, "id"]).all()
    seen: dict[tuple[Path, bool], str] = {}
    ranks = {"valid": 0, "train": 1, "unverified": 1, PSEUDO: 2}
    for row in suspects.sort_values(
        "split", key=lambda s: s.map(ranks), kind="stable"
    ).itertuples():
        if (file := audio.find(row.path, row.folders)) is None:
            continue
        if (key := (file.absolute(), is_itself and row.split == "valid")) in seen:
            clips.loc[row.Index, "reason"] = DUPLICATE.format(seen[key])
        seen.setdefault(key, row.split)


def _hold_out(clips: pd.DataFrame, fraction: float, seed: int) -> None:
    """Move whole speakers, or failing that whole sentences, from `train` to `valid`.

    Those that share a copy of one file move together.
    """
    train = clips[(clips["split"] == "train") & (clips["reason"] == "")]
    by_speaker = train.loc[train["speaker"] != "", "speaker"].nunique() > 1
    groups = _with_copies(train, train["speaker" if by_speaker else "sentence"])
    sizes = groups[groups != ""].value_counts().to_dict()
    shuffled = sorted(sizes, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    room, chosen = int(fraction * len(train)), set()
    wanted = by_speaker or (room > 0 and len(sizes) > 1)
    for name in shuffled:
        if sizes[name] <= room:
            chosen.add(name)
            room -= sizes[name]
    if wanted and not chosen:
        chosen.add(min(shuffled, key=sizes.__getitem__))
    held_out = train.index[groups.isin(chosen)]
    clips.loc[held_out, "split"] = "valid"
    if by_speaker:  # Notebook 02 can add the unverified clips to training.
        is_spare = (clips["split"] == "unverified") & (clips["reason"] == "")
        is_heard = clips["speaker"].isin(set(train.loc[held_out, "speaker"]) - {""})
        clips.loc[is_spare & is_heard, "reason"] = "unverified, and its speaker is held out"
    if not chosen:
        print("There is no validation data, and too little to hold any out. Set VALID_TABLE.")
    else:
        unit = "speakers" if by_speaker else "sentences (the table does not tell speakers apart)"
        count = train.loc[held_out, "speaker" if by_speaker else "sentence"].nunique()
        print(f"No validation data: held out {len(held_out)} clips, of {count} {unit}.")


def _with_copies(clips: pd.DataFrame, groups: pd.Series) -> pd.Series:
    """Give one name to the `groups` that share a copy of a file, unless that leaves only one.

    The writer rejects any copy of a validation clip that this leaves in training.
    """
    names = groups.to_numpy(object, copy=True)
    linked = scipy.cluster.hierarchy.DisjointSet(set(names) - {""})
    for places in copies.same_files(zip(clips["path"], clips["folders"], strict=True)):
        names[places] = first = max(names[places])  # A clip with no speaker goes with its copy.
        for other in set(groups.iloc[places]) - {""}:
            linked.merge(first, other)
    if linked.n_subsets < 2:
        return groups
    least = {name: min(subset) for subset in linked.subsets() if len(subset) > 1 for name in subset}
    return pd.Series([least.get(name, name) for name in names], groups.index, object)
