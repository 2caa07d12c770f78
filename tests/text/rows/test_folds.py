import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from common import hub, model_folders
from common.errors import InputError
from common.hub import fold_runs
from common.text import ensembles
from common.text.rows import splitting
from common.training import description, fold_state

NAMES = ["folds", "metrics.json"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=5, max_size=80), st.integers(2, 5), st.integers(0, 9))
def test_every_fold_gets_its_share_of_each_class_to_a_row(kinds, count, seed):
    kinds = np.array(kinds)
    folds = splitting.assign_folds(kinds, np.arange(len(kinds)), count, seed)
    for rows in (folds, *(folds[kinds == kind] for kind in set(kinds))):
        assert np.ptp(np.bincount(rows, minlength=count)) <= 1


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), min_size=1), st.integers(2, 5))
def test_no_group_is_split_and_no_fold_is_empty(rows, count):
    kinds, groups = np.array(rows).T
    groups = np.unique(groups, return_inverse=True)[1]
    folds = splitting.assign_folds(kinds, groups, count, 0)
    assert len(set(zip(groups, folds, strict=True))) == groups.max() + 1
    assert len(set(folds)) == min(count, groups.max() + 1)


def test_the_seed_decides_the_folds_and_strata_follow_the_targets():
    first, again, other = (
        splitting.assign_folds(np.zeros(30, int), np.arange(30), 3, s) for s in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    labels = np.array([[1, 0], [1, 1], [1, 0], [0, 0]])
    assert splitting.strata(labels, are_labels=True).tolist() == [0, 1, 0, 2]
    values = np.arange(20.0)[::-1, None]
    assert (
        splitting.strata(values, are_labels=False).tolist()
        == np.repeat(range(10), 2)[::-1].tolist()
    )


def train(folder, numbers, seed=0, earlier=None):
    folder.mkdir(parents=True, exist_ok=True)
    identity = {"SEED": {"shown": str(seed), "compared": seed, "is_data": False}}
    asked = description.Description(identity, {}, [description.Stage(4, 1, {}, {})], {})
    own = fold_state.FoldState(folder, 2, asked, earlier and earlier / "folds")
    own.begin(NAMES, restart=False)
    for number in numbers:
        for name in ("model/config.json", "checkpoints/step-000000001.safetensors"):
            (path := folder / f"folds/{number}/{name}").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(number))
        safetensors.numpy.save_file({}, folder / f"folds/{number}/model/model.safetensors")
        own.finish(number)
    return own


def test_a_run_goes_on_only_if_nothing_has_changed(tmp_path, capsys):
    train(run := tmp_path / "run", [1])
    assert train(run, []).finished == [1] and not (run / "folds/1/checkpoints").exists()
    with pytest.raises(InputError, match=r"finished 1 of its 2 folds.*folds/1/model"):
        fold_runs.members(str(run))
    with pytest.raises(InputError, match="folds is of a different run: SEED was 0"):
        train(tmp_path / "other", [], 1, run)

    assert train(run, [], 1).finished == []
    assert "SEED was 0 and is now 1" in capsys.readouterr().out
    assert (run / "previous/1/folds/1/model/config.json").exists()


def test_the_models_of_a_run_are_found_shared_and_copied(tmp_path):
    train(run := tmp_path / "attached/outputs/05", [1, 2])
    folds = [str(run / f"folds/{number}/model") for number in (1, 2)]
    shares = ensembles.members([str(tmp_path / "attached"), "someone/else"])
    assert shares == {folds[0]: 0.25, folds[1]: 0.25, "someone/else": 0.5}
    with pytest.raises(InputError, match="can predict together and cannot train"):
        ensembles.members(str(run), is_training=True)
    model_folders.copy_files(str(run), tmp_path / "copy")
    assert fold_runs.members(str(tmp_path / "copy")) == [
        f"{tmp_path}/copy/{n}/model" for n in (1, 2)
    ]

    # A later run with no folds has moved these aside.
    (run / "previous/1").mkdir(parents=True)
    (run / "folds").rename(run / "previous/1/folds")
    (run / "model").mkdir()
    (run / "model/config.json").write_text("{}")
    assert fold_runs.members(str(run)) == [str(run)] and hub.locate(str(run)) == run / "model"
