"""Find the checkpoint that a run may go on from, in `OUTPUT_DIR` or in `RESUME_FROM`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import hub, install, kernel, outputs, paths, progress
from common.errors import InputError
from common.files import locks
from common.files.fingerprints import Fingerprint
from common.hub import fold_runs
from common.runtime import processes
from common.training import checkpoint_format, disk, divergence, fold_state
from common.training.checkpoint_format import DamagedCheckpointError
from common.training.description import Description

__all__ = ["check_places", "resumed_settings"]

_PATTERN = hub.CHECKPOINT_PATTERN


def check_places(
    output_dir: paths.PathLike,
    resume_from: paths.PathLike,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Refuse a mistaken or busy `OUTPUT_DIR`, or a mistaken `RESUME_FROM`, before any slow work.

    Args:
        settings: The notebook's parameters. With `FOLDS`, `RESUME_FROM` must have had folds too.
    """
    folder = outputs.place(output_dir)

    def check() -> None:
        if (folder / locks.NAME).exists():
            outputs.lock(folder)
        if settings and _has_folds(settings):
            earlier_folds(resume_from)
        else:
            _in_resume_from(resume_from)

    processes.from_leader(check)


def find(
    folder: Path, settings: Mapping[str, Any]
) -> tuple[Description | None, Description | None]:
    """Lock `folder`, and return the latest whole checkpoint in it, and that in `RESUME_FROM`."""

    def search() -> tuple[Description | None, Description | None]:
        outputs.lock(folder)
        earlier = _latest_whole(_in_resume_from(settings["RESUME_FROM"]))
        stored = disk.checkpoints_in(folder)
        if not (sound := divergence.sound(stored)) and stored:
            print("The last run diverged, and had done so by its checkpoints, so none is used.")
        is_needed = not (earlier or settings.get("RESTART"))
        return _latest_whole(sound, is_needed), earlier

    return processes.from_leader(search)


def resumed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters of the run that these would resume, if they seem to resume one."""
    run = to_resume(settings)
    return run.settings if run else {}


def resumed_steps(settings: Mapping[str, Any], data: Fingerprint | None, batch_size: int) -> int:
    """Return the length of the run that these would resume on this `data`, or else 0."""
    run = data and to_resume(settings)
    is_kept = run and (settings["RESUME_FROM"] or _has_same_data(run, data, batch_size))
    return run.stages[0].steps if run and is_kept else 0


def resumed_buckets(
    settings: Mapping[str, Any], data: Fingerprint | None, batch_size: int, steps: int
) -> int:
    """Return how many buckets a stored run chose, if this one of `steps` may go on from it, or 0.

    With other buckets it would be another run. So a finished one of the same length counts too:
    it may only be scored again.
    """
    run = None if settings.get("RESTART") and not settings["RESUME_FROM"] else _stored(settings)
    if not run or run.settings.get("NUM_BUCKETS"):
        return 0
    may_go_on = run.stages[0].steps == steps or to_resume(settings)
    is_kept = settings["RESUME_FROM"] or (may_go_on and _has_same_data(run, data, batch_size))
    return len(run.identity.get("NUM_BUCKETS", {}).get("compared", ())) if is_kept else 0


def to_resume(settings: Mapping[str, Any]) -> Description | None:
    """Return the run that these parameters would resume, as far as they alone can show.

    Its data has to be read as it was, and so before `runs.Run` can make the real decision.
    """
    settings = kernel.peek(settings)
    if (run := _stored(settings)) is None or settings["RESUME_FROM"]:
        return run
    is_moved = any(run.settings.get(n, settings[n]) != settings[n] for n in ("MODEL", "TRAIN_DATA"))
    steps = run.stages[0].steps if settings["STEPS"] is None else settings["STEPS"]
    has_steps_left = settings["EPOCHS"] or run.step < steps
    is_another = is_moved or (run.changed_parameters(settings) and not has_steps_left)
    return None if settings.get("RESTART") or is_another else run


def earlier_folds(resume_from: paths.PathLike) -> Path | None:
    """Return the `folds` folder of the cross-validation that `RESUME_FROM` names, if it is set."""
    if not str(resume_from):
        return None
    named = _matches(resume_from)
    if len(named) != 1 or not (found := fold_runs.find(named[0], "RESUME_FROM", _PATTERN)):
        raise InputError(
            f"RESUME_FROM={str(resume_from)!r} is not one run that had FOLDS. Set it to such a "
            "run's OUTPUT_DIR, or clear it."
        )
    return found


def _stored(settings: Mapping[str, Any]) -> Description | None:
    """Return the run in `RESUME_FROM`, or else that in `OUTPUT_DIR`, without checking its file."""
    folder, resume_from = outputs.place(settings["OUTPUT_DIR"]), settings["RESUME_FROM"]

    def peek() -> Description | None:
        if _has_folds(settings):
            folds = earlier_folds(resume_from) or folder / paths.FOLDS
            return fold_state.read(folds) if (folds / fold_runs.NAME).is_file() else None
        stored = _in_resume_from(resume_from) or divergence.sound(disk.checkpoints_in(folder))
        try:
            return checkpoint_format.describe(stored[-1], verify=False) if stored else None
        except DamagedCheckpointError:
            return None

    return processes.from_leader(peek)


def _has_same_data(run: Description, data: Fingerprint | None, batch_size: int) -> bool:
    if data is None:
        return False
    stored = run.identity.get("TRAIN_DATA", {})
    is_same = stored.get("compared") == data.checksum
    if run.release != install.version():  # The same files may now read differently.
        used, origin = (stored.get("origin") or {}).get("rows_used", 0), data.origin
        is_same |= bool(origin and origin.rows_used <= used <= origin.rows_read)
    return is_same and run.identity["BATCH_SIZE"]["compared"] == batch_size


def _matches(resume_from: paths.PathLike) -> list[Path]:
    """Return what `RESUME_FROM` names. A glob does not reach into `previous/` unless it says so."""
    matched = paths.matches(resume_from, "RESUME_FROM")
    if "*" not in str(resume_from) or paths.PREVIOUS in str(resume_from):
        return matched
    return [path for path in matched if paths.PREVIOUS not in path.parts]


def _in_resume_from(resume_from: paths.PathLike) -> list[Path]:
    """Return the sound checkpoints that `RESUME_FROM` names. If it is set, there must be some."""
    if not str(resume_from):
        return []
    found: list[Path] = []
    for match in (named := _matches(resume_from)):
        # An attached notebook's output holds its OUTPUT_DIR a few folders down.
        found += [match] if match.is_file() else paths.nearest(match, _PATTERN)
    if len(folders := sorted({path.parent for path in found})) > 1:
        raise InputError(
            f"RESUME_FROM={str(resume_from)!r} holds several runs, such as {folders[0]} and "
            f"{folders[1]}. Set it to one."
        )
    if not found:
        raise InputError(
            f"RESUME_FROM={str(resume_from)!r} holds no checkpoint. Set it to the OUTPUT_DIR of "
            f"an earlier run, or for a discarded run, to its folder in {paths.PREVIOUS}/. "
            "To start a new run from an exported model, set MODEL."
        )
    if not (sound := found if len(found) == 1 and found[0] in named else divergence.sound(found)):
        raise InputError(
            f"The run in RESUME_FROM={str(resume_from)!r} had diverged by its checkpoints. Clear "
            "RESUME_FROM to start afresh, or set it to one checkpoint's file to use that anyway."
        )
    return sound


def _latest_whole(stored: list[Path], is_needed: bool = True) -> Description | None:
    """Return the run in the last of these checkpoints that is not damaged."""
    for path in reversed(stored):
        try:
            with progress.waiting("Checking the checkpoint"):
                return checkpoint_format.describe(path)
        except DamagedCheckpointError as error:
            print(f"{error}, so it is passed over.")
    if stored and is_needed:
        raise InputError(
            f"Every checkpoint in {stored[0].parent} is damaged. Copy them again, or to start "
            "afresh, set RESTART=True and no RESUME_FROM."
        )
    return None


def _has_folds(settings: Mapping[str, Any]) -> bool:
    return settings.get("FOLDS", 1) > 1 or bool(settings.get("FOLD_COLUMN"))
