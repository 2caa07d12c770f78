"""Decide what a run does with the one that is stored. Nothing here touches a file or a model.

docs/resuming.md gives the same rules as a table.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from common.errors import InputError
from common.training.description import Description, Stage


class Action(enum.Enum):
    """What a run does."""

    NEW_RUN = enum.auto()
    CONTINUE = enum.auto()
    NEXT_STAGE = enum.auto()
    SCORE_AGAIN = enum.auto()
    NOTHING = enum.auto()


class Decision(NamedTuple):
    """An action, and what it rests on.

    Attributes:
        reasons: For a new run, why the stored one cannot go on. Otherwise, what has changed.
        stage: Which of the run's stages is the one that is asked for, from 0.
        is_corrected: The stored run is an earlier release's, whose files now read differently.
    """

    action: Action
    reasons: Sequence[str] = ()
    stage: int = 0
    is_corrected: bool = False


def decide(
    stored: Description | None,
    asked: Description,
    *,
    patience: int = 0,
    restart: bool = False,
    trained: Sequence[Stage] = (),
) -> Decision:
    """Return the first action that applies.

    Args:
        patience: The validations without improvement that end a run. With 0, none do.
        trained: The stages that the model has been through, if the user has since compiled it
            in a new cell or changed which weights train.
    """
    (stage,) = asked.stages
    if _is_next_stage(trained, stage, stored):
        return Decision(Action.NEXT_STAGE, stage=len(trained))
    if stored is None:
        return Decision(Action.NEW_RUN)
    if restart:
        return Decision(Action.NEW_RUN, ["RESTART is True"])

    parameters = stored.changed_parameters(asked.settings)
    if reasons := differences(stored, asked):
        return Decision(Action.NEW_RUN, _once([*reasons, *parameters]))
    if (index := _place(stored.stages, stage)) is None:
        reason = "the kind of optimizer, or the set of weights that train, differs"
        return Decision(Action.NEW_RUN, [*parameters, reason])

    then, is_last = stored.stages[index], index == len(stored.stages) - 1
    taken = stored.step - then.start if is_last else then.steps
    if stored.step and not stage.steps:
        raise InputError(
            f"STEPS=0, but {stored.path} is at step {stored.step}. Raise STEPS. To only evaluate, "
            "set MODEL to that run's model folder, another OUTPUT_DIR, and no RESUME_FROM."
        )
    if stage.steps < taken or (not is_last and stage.steps != taken):
        reason = f"it was of {max(then.steps, taken):,} steps, and this is of {stage.steps:,}"
        return Decision(Action.NEW_RUN, [reason])

    changes, is_corrected = then.changes(stage, asked.settings), _is_corrected(stored, asked)
    if is_last and not _is_finished(stored, asked, patience):
        return Decision(Action.CONTINUE, _once([*parameters, *changes]), index, is_corrected)
    if changes:
        return Decision(Action.NEW_RUN, _once([*parameters, *changes]))
    if may_score_differently(stored, asked):
        return Decision(Action.SCORE_AGAIN, parameters, index, is_corrected)
    return Decision(Action.NOTHING, stage=index)


def choose(
    own: Description | None,
    about_own: Decision,
    earlier: Description | None,
    asked: Description,
    patience: int,
) -> tuple[Description | None, Decision]:
    """Return the run to go on from, and the decision about it. Of two that can, the later wins.

    Args:
        own: The run in `OUTPUT_DIR`.
        earlier: That in `RESUME_FROM`.
    """
    if earlier is None or about_own.action is Action.NEXT_STAGE:
        return own, about_own
    is_usable = about_own.action is not Action.NEW_RUN
    if own and is_usable and own.step >= earlier.step and not differences(earlier, asked):
        return own, about_own
    return earlier, decide_on_earlier(earlier, asked, patience)


def decide_on_earlier(earlier: Description, asked: Description, patience: int = 0) -> Decision:
    """Do as `decide` does for the run in `RESUME_FROM`, which never gives way to a new one."""
    decision = decide(earlier, asked, patience=patience)
    if decision.action is Action.NEW_RUN:
        raise InputError(
            f"{earlier.path} is of a different run: {'; '.join(decision.reasons)}. Change that "
            "back, or clear RESUME_FROM. To start a new run from its weights, set MODEL to it."
        )
    return decision


def differences(stored: Description, asked: Description) -> list[str]:
    """Say why a checkpoint is of another run: it has another model, or other data."""
    then, now = stored.identity, asked.identity
    said = {
        name: f"{name} was {then[name]['shown']} and is now {now[name]['shown']}"
        for name in _unequal(stored, asked)
    }
    resized = _resized(stored, asked)[:1]
    if not _is_corrected(stored, asked):
        return list(said.values()) or resized
    # Numbers, such as checksums and lengths, may change with the reading. Names are the head's.
    if misfits := [said[name] for name in said if _is_text(now[name]["compared"])] or resized:
        raise InputError(
            f"The run in {stored.path} is of release {stored.release}. Its files now read "
            f"differently, and its head no longer fits them: {misfits[0]}. To train on from its "
            f"weights, set MODEL={str(stored.path)!r}, another OUTPUT_DIR, and no RESUME_FROM. To "
            "start afresh, set RESTART=True and no RESUME_FROM."
        )
    return []


def may_score_differently(stored: Description, asked: Description) -> bool:
    """Return whether the stored scores may not be those that the same weights would now get."""
    is_same_code = (stored.release, stored.scoring) == (asked.release, asked.scoring)
    return not is_same_code or bool(stored.changed_parameters(asked.settings))


def updated_stages(decision: Decision, stored: Description, stage: Stage) -> list[Stage]:
    """Return the stored run's stages, with the one that is asked for as it is now described."""
    stages, then = list(stored.stages), stored.stages[decision.stage]
    stage = dataclasses.replace(stage, start=then.start)
    if decision.action is Action.CONTINUE:
        stages[decision.stage] = stage
    elif then.steps in (0, stage.steps):  # Otherwise it ended early, on another schedule.
        stages[decision.stage] = dataclasses.replace(
            stage, ended_by_callback=then.ended_by_callback
        )
    return stages


def announcement(decision: Decision, stored: Description, asked: Description) -> str:
    """Say what becomes of a stored run that does not give way."""
    lines = [f"Resuming after step {stored.step}, from {stored.path}."]
    if decision.is_corrected:
        lines.append(correction(stored))
    elif stored.release != asked.release:
        lines.append(
            f"It is of release {stored.release}. Any correction since then to how data is read "
            "applies from here on: see CHANGELOG.md."
        )
    if decision.action is Action.CONTINUE:
        if decision.reasons:
            lines.append(f"Changed since the checkpoint: {'; '.join(decision.reasons)}.")
    elif decision.stage < len(stored.stages) - 1:
        lines.append("This stage has no steps left to train.")
    else:
        lines.append(
            f"This run ended at step {stored.step}. To train on, raise STEPS, EPOCHS or PATIENCE. "
            "To train it again from the start, set RESTART=True."
        )
    return "\n".join(lines)


def correction(stored: Description) -> str:
    """Say that a run goes on with data that reads differently."""
    return (
        f"This run is of release {stored.release}, which read the same files differently. It goes "
        "on from its weights, optimizer state and history, on the corrected data. If you have "
        "changed the data yourself, set RESTART=True and no RESUME_FROM."
    )


def _is_next_stage(trained: Sequence[Stage], stage: Stage, stored: Description | None) -> bool:
    """Return whether `stage` follows those that are trained, and no checkpoint has begun it."""
    known = list(trained)
    if stored and stored.stages[: len(trained)] == known:
        known = stored.stages
    return bool(trained) and not any(each.is_like(stage) for each in known)


def _place(stages: Sequence[Stage], stage: Stage) -> int | None:
    """Return which of `stages` is the one that `stage` repeats, perhaps with other settings."""
    alike = [index for index, each in enumerate(stages) if each.is_like(stage)]
    fitting = [index for index, each in enumerate(stages) if each.fits(stage)]
    return min(alike or fitting, default=None)


def _is_finished(stored: Description, asked: Description, patience: int) -> bool:
    """Return whether the last stage has nothing left to train, under the limits asked for."""
    then, steps = stored.stages[-1], asked.stages[0].steps
    if then.ended_by_callback is not None and steps <= then.steps:
        limit, old_limit = asked.settings.get("PATIENCE"), then.ended_by_callback
        if (limit or math.inf) <= (old_limit or math.inf):
            return True
    return stored.step >= then.start + steps or 0 < patience <= stored.stale


def _is_corrected(stored: Description, asked: Description) -> bool:
    """Return whether nothing differs but how an earlier release read the same files."""
    unequal = _unequal(stored, asked)
    return (
        bool(unequal)
        and stored.release != asked.release
        and all(asked.identity[name]["is_data"] for name in unequal)
        and not stored.changed_parameters(asked.settings)
        and _has_same_files(stored, asked)
    )


def _has_same_files(stored: Description, asked: Description) -> bool:
    splits = [name for name, entry in asked.identity.items() if entry.get("origin")]
    then = [stored.identity.get(name, {}).get("origin") or {} for name in splits]
    now = [asked.identity[name]["origin"] for name in splits]
    if not (splits and all(then)):
        return False
    if all("files" in origin for origin in then):
        return [origin["files"] for origin in then] == [origin["files"] for origin in now]
    # Releases 0.1 and 0.2 stored only how many rows they used, and a checksum of those as read.
    used_then, used_now = ([origin["rows_used"] for origin in each] for each in (then, now))
    if used_then == used_now:  # A new reading changes every split, and an edited file only one.
        changed = set(splits).intersection(_unequal(stored, asked))
        return not changed or len(changed) == len(splits) > 1
    return sum(used_now) <= sum(used_then) <= sum(origin["rows_read"] for origin in now)


def _unequal(stored: Description, asked: Description) -> list[str]:
    then, now = stored.identity, asked.identity
    return [
        name for name in now if name in then and then[name]["compared"] != now[name]["compared"]
    ]


def _resized(stored: Description, asked: Description) -> list[str]:
    """Say which of the model's variables have another shape, or are in only one of the runs."""
    then, now = stored.shapes, asked.shapes
    # A stage that unfroze some weights has stored more of them than the stages before it.
    paths = now if len(stored.stages) > 1 else then | now
    return [
        f"{path} was {then.get(path, 'absent')} and is now {now.get(path, 'absent')}"
        for path in paths
        if then.get(path) != now.get(path)
    ]


def _is_text(value: object) -> bool:
    return any(map(_is_text, value)) if isinstance(value, list) else isinstance(value, str)


def _once(reasons: Sequence[str]) -> list[str]:
    """Keep the first reason about each thing: a parameter may be part of the identity too."""
    by_subject: dict[str, str] = {}
    for reason in reasons:
        by_subject.setdefault(reason.partition(" was ")[0], reason)
    return list(by_subject.values())
