import itertools
import time

import numpy as np
import pytest

from common import planning, runs, runtime
from common.files.fingerprints import Fingerprint
from tests import resumable

DATA = Fingerprint("some rows", 1)
DUMMIES = [(np.zeros((8, 4), "float32"),) * 3]


def planned(folder, rows, *, data=DATA, demo=0, folds=1, **values):
    settings = resumable.DEFAULTS | {"OUTPUT_DIR": str(folder), "STEPS": None} | values
    settings["EVALUATE_EVERY"] = 0
    model, sizes = resumable.Line(), {"rows": rows, "batch_size": settings["BATCH_SIZE"]}
    options = {"data": data, "passes": 3, "at_least": 500, "demo": demo, "folds": folds}
    steps = runs.plan_steps(settings, model, DUMMIES, **sizes, **options)
    return steps, planning.steps_and_interval(model, settings, **sizes)


@pytest.mark.parametrize(
    ("rows", "values", "steps", "every"),
    [
        (80_000, {}, 30_000, 2500),
        (100, {}, 500, 42),
        (100, {"demo": 60}, 60, 15),
        (100, {"demo": 60, "STEPS": 60}, 60, 5),
        (80_000, {"STEPS": 8}, 8, 2),
        (80, {"EPOCHS": 24}, 240, 10),
        (80_000, {"STEPS": 0}, 0, 1),
        (0, {}, 0, 1),
    ],
)
def test_the_length_follows_the_data_unless_it_is_given(tmp_path, rows, values, steps, every):
    assert planned(tmp_path, rows, **values) == (steps, (steps, every))


def test_a_plan_fits_the_time_that_is_left(tmp_path, monkeypatch, capsys):
    def plan(hours, **values):
        monkeypatch.setattr(runtime, "started", 0)
        monkeypatch.setattr(time, "monotonic", itertools.count(0, 0.25).__next__)
        return planned(tmp_path, 80_000, MAX_HOURS=hours, **values)[0]

    monkeypatch.setattr(planning.compiled, "function", lambda *_: lambda batch: None)
    # A forward pass takes a quarter of a second, so a step takes one.
    assert plan(1) == pytest.approx(0.8 * 3600, abs=2)
    assert "as many of 30,000 as fit in 1 hours" in capsys.readouterr().out
    assert plan(1, folds=4) == pytest.approx(0.8 * 900, abs=2)
    assert plan(20) == 30_000
    assert plan(1e-4) == 30_000  # It stops at once, and is resumed.


def test_a_resumed_run_keeps_its_length_and_a_new_one_does_not(tmp_path):
    resumable.run(tmp_path, 4, identity={"TRAIN_DATA": DATA})
    same = {"MAX_HOURS": 1000}  # So that the model is timed, if there is a new plan.
    assert planned(tmp_path, 8, **same)[0] == 4
    assert planned(tmp_path / "next", 8, RESUME_FROM=str(tmp_path))[0] == 4
    for change in ({"data": Fingerprint("others", 2)}, {"RESTART": True}, {"BATCH_SIZE": 16}):
        assert planned(tmp_path, 8, **same | change)[0] == 500


def budget(folder, asked=0, *, data=DATA, demo=0, folds=1, **values):
    settings = resumable.DEFAULTS | {"OUTPUT_DIR": str(folder), "STEPS": None} | values
    options = {"data": data, "passes": 3, "at_least": 500, "demo": demo, "folds": folds}
    return runs.plan_buckets(asked, settings, rows=80, batch_size=8, **options)


def test_a_compilation_costs_ten_of_the_steps_that_are_planned(tmp_path):
    plans = {}, {"demo": 80}, {"STEPS": 20}, {"EPOCHS": 4}, {"STEPS": 20, "folds": 5}
    shares = [budget(tmp_path, **each).compile_share for each in plans]
    assert shares == [10 / steps for steps in (500, 80, 20, 40, 100)]
    assert [budget(tmp_path, asked).count for asked in (0, 3)] == [0, 3]


def test_a_run_keeps_its_buckets_while_it_may_go_on_or_be_scored_again(tmp_path):
    resumable.run(tmp_path, 4, identity={"TRAIN_DATA": DATA, "NUM_BUCKETS": [4, 8, 16]})
    for change in ({}, {"STEPS": 4000}, {"STEPS": 4, "BEAMS": 2}):
        assert budget(tmp_path, **change).count == 3
    assert budget(tmp_path / "next", RESUME_FROM=str(tmp_path)).count == 3
    for change in (
        {"data": Fingerprint("others", 2)},
        {"RESTART": True},
        {"STEPS": 2, "DROPOUT": 0},
    ):
        assert budget(tmp_path, **change).count == 0
