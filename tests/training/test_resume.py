"""The decision, row by row of its table in docs/resuming.md. No model or file is involved."""

from dataclasses import replace

import pytest

from common.errors import InputError
from common.training import resume
from common.training.description import Description, Stage
from common.training.resume import Action

STAGE = Stage(10, 1, {"the loss": None, "the schedule": [1.0, 0.5]}, {"dropout": 0.1})
LATER = Stage(5, 2, STAGE.compiled, STAGE.recipe)


def entry(value, is_data=True, **origin):
    return {"shown": str(value), "compared": value, "is_data": is_data, "origin": origin or None}


def data(checksum, used, read=None, files=7):
    return entry(checksum, files=files, rows_used=used, rows_read=read or used)


IDENTITY = {"TRAIN_DATA": data(1, 90), "VALID_DATA": data(2, 10), "SEED": entry(0, False)}
IDENTITY |= {"LABEL_COLUMN": entry(["a", "b"]), "NUM_BUCKETS": entry([8])}
ASKED = Description(IDENTITY, {"head": (2,)}, [STAGE], {"BEAMS": 4, "MAX_HOURS": 0}, "a", "0.9")
FINISHED, UNFINISHED = replace(ASKED, step=10), replace(ASKED, step=6)


def asking(**changes):
    stage = {name: changes.pop(name) for name in list(changes) if hasattr(STAGE, name)}
    identity = {name: changes.pop(name) for name in list(changes) if name.isupper()}
    return replace(ASKED, stages=[replace(STAGE, **stage)], identity=IDENTITY | identity, **changes)


@pytest.mark.parametrize(
    ("stored", "asked", "options", "action"),
    [
        (FINISHED, asking(structure=2), {"trained": [STAGE], "restart": True}, Action.NEXT_STAGE),
        (FINISHED, ASKED, {"trained": [STAGE]}, Action.NOTHING),
        (None, ASKED, {}, Action.NEW_RUN),
        (UNFINISHED, ASKED, {"restart": True}, Action.NEW_RUN),
        (UNFINISHED, asking(SEED=entry(1, False)), {}, Action.NEW_RUN),
        (UNFINISHED, asking(TRAIN_DATA=data(3, 90)), {}, Action.NEW_RUN),
        (UNFINISHED, asking(shapes={"head": (2,), "lora": (4,)}), {}, Action.NEW_RUN),
        (UNFINISHED, asking(structure=2), {}, Action.NEW_RUN),
        (UNFINISHED, asking(steps=5), {}, Action.NEW_RUN),
        (UNFINISHED, asking(recipe={"dropout": 0}), {}, Action.CONTINUE),
        (FINISHED, asking(steps=11, compiled={"the loss": "mine"}), {}, Action.CONTINUE),
        (replace(UNFINISHED, stale=2), ASKED, {"patience": 3}, Action.CONTINUE),
        (FINISHED, asking(recipe={"dropout": 0}), {}, Action.NEW_RUN),
        (FINISHED, asking(compiled={"the schedule": [1.0, 0.501]}), {}, Action.NEW_RUN),
        (FINISHED, asking(scoring="b"), {}, Action.SCORE_AGAIN),
        (FINISHED, asking(settings={"BEAMS": 5}), {}, Action.SCORE_AGAIN),
        (FINISHED, asking(settings={"BEAMS": None, "MAX_HOURS": 1}), {}, Action.NOTHING),
        (FINISHED, asking(compiled={"the schedule": [1.0, 0.500001]}), {}, Action.NOTHING),
        (
            replace(UNFINISHED, stale=2),
            asking(steps=20, compiled={"the schedule": [1.0, 0.7]}),
            {"patience": 2},
            Action.NOTHING,
        ),
    ],
)
def test_the_first_row_that_applies_decides(stored, asked, options, action):
    assert resume.decide(stored, asked, **options).action is action


def test_run_all_passes_over_a_finished_stage_and_continues_the_later_one():
    stored = replace(ASKED, stages=[STAGE, replace(LATER, start=10)], step=12)
    assert resume.decide(stored, ASKED)[::2] == (Action.NOTHING, 0)
    later = replace(ASKED, stages=[LATER])
    assert resume.decide(stored, later, trained=[STAGE])[::2] == (Action.CONTINUE, 1)


def of_release(release, *, has_files=True):
    """Return the unfinished run. Releases up to 0.2 stored no checksum of the files."""
    rows = {"TRAIN_DATA": entry(1, rows_used=90), "VALID_DATA": entry(2, rows_used=10)}
    return replace(UNFINISHED, release=release, identity=IDENTITY | ({} if has_files else rows))


TOKENS = {"TRAIN_DATA": data(3, 90), "VALID_DATA": data(4, 10), "NUM_BUCKETS": entry([16])}


@pytest.mark.parametrize(
    ("stored", "changes", "goes_on"),
    [
        (of_release("0.8"), {"TRAIN_DATA": data(3, 95)}, True),
        (of_release("0.9"), {"TRAIN_DATA": data(3, 95)}, False),  # The user's own filter.
        (of_release("0.8"), {"TRAIN_DATA": data(3, 90, files=8)}, False),
        (of_release("0.8"), TOKENS | {"settings": {"BEAMS": 5}}, False),
        (of_release("0.8"), TOKENS | {"SEED": entry(1, False)}, False),
        *(
            (of_release("0.2", has_files=False), changes, goes_on)
            for changes, goes_on in [
                (TOKENS, True),
                ({"TRAIN_DATA": data(3, 88), "VALID_DATA": data(4, 12)}, True),  # Another hold-out.
                ({"TRAIN_DATA": data(3, 85, read=90)}, True),  # Some rows are now skipped.
                ({"TRAIN_DATA": data(3, 90)}, False),  # The user has edited a row,
                ({"TRAIN_DATA": data(3, 89)}, False),  # deleted one,
                ({"TRAIN_DATA": data(3, 91)}, False),  # or added one.
            ]
        ),
    ],
)
def test_an_earlier_releases_run_goes_on_only_if_its_files_are_the_same(stored, changes, goes_on):
    decision = resume.decide(stored, asking(**changes))
    assert decision.action is (Action.CONTINUE if goes_on else Action.NEW_RUN)
    assert decision.is_corrected == goes_on


@pytest.mark.parametrize("head", [{"LABEL_COLUMN": entry(["a", "c"])}, {"shapes": {"head": (3,)}}])
def test_if_its_head_no_longer_fits_it_is_offered_as_the_model(head):
    with pytest.raises(InputError, match=r"head no longer fits.*set MODEL="):
        resume.decide(of_release("0.8"), asking(**TOKENS | head))
    assert resume.decide(of_release("0.8"), asking(**head), restart=True).action is Action.NEW_RUN
