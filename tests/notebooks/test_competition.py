"""From a competition's three files to its submission, and again offline from the saved run."""

import functools
import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
import transformers

from benchmarks import cells, kills
from tests.text import helpers

CLASSES = ["cat", "dog", "পাখি"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}
TINY = {"MODEL": "tiny", "NUM_BUCKETS": 1, "BATCH_SIZE": 8, "LEARNING_RATE": 3e-3}


def write_files(folder, train, test, sample):
    names = {"TRAIN_DATA": train, "TEST_DATA": test, "SAMPLE_SUBMISSION": sample}
    for name, table in names.items():
        pd.DataFrame(table).to_csv(folder / f"{name}.csv", index=False)
    return {name: str(folder / f"{name}.csv") for name in names}


def later(files, model):
    return {n: files[n] for n in ("TEST_DATA", "SAMPLE_SUBMISSION")} | {"MODEL": model, "STEPS": 0}


def read(path):
    return pd.read_csv(path, dtype={"pair_id": str, "id": str}, na_filter=False)


def test_folds_give_a_submission_survive_a_kill_and_predict_the_same_offline(tmp_path):
    rows = range(60)
    train = {"pair_id": [f"p{n}" for n in rows], "author": [n // 4 for n in rows]}
    train |= {"first": [str(n) for n in rows], "second": ["abc"[n % 3] * 6 for n in rows]}
    test = {"second": ["aaaaaa", "cccccc", ""], "first": "7", "pair_id": ["007", "7", "NA"]}
    sample = {"pair_id": ["NA", "007", "7"], "পাখি": 0.3, "Cat": 0.3, "dog": 0.3}
    files = write_files(tmp_path, train | {"kind": CLASSES * 20}, test, sample)
    values = (
        TINY | files | {"TEXT_COLUMN": "first", "PAIR_COLUMN": "second", "LABEL_COLUMN": "kind"}
    )
    values |= {"FOLDS": 3, "GROUP_COLUMN": "author", "EPOCHS": 8, "MONITOR": "log_loss"}
    printed = cells.Run("05", whole := tmp_path / "whole", values).finish()
    assert "'Cat': the probability of 'cat'" in printed

    found = read(whole / "predictions.csv")
    assert found["id"].tolist() == train["pair_id"] and found["reference"].tolist() == CLASSES * 20
    assert found.groupby(np.array(train["author"]))["fold"].nunique().max() == 1
    chances = found[[f"probability_{name}" for name in CLASSES]]
    scores = json.loads((whole / "metrics.json").read_text())
    assert scores["log_loss"] == pytest.approx(
        sklearn.metrics.log_loss(CLASSES * 20, chances), 1e-4
    )
    each = pd.read_csv(whole / "fold_scores.csv", index_col="fold")
    assert each.index.tolist() == ["1", "2", "3", "overall"] and scores["accuracy"] > 0.9
    paces = [json.loads((whole / f"folds/{n}/pace.json").read_text()) for n in "123"]
    assert paces[0]["compilations"] > 0 == paces[1]["compilations"] == paces[2]["compilations"]

    # transformers gives the same, from each fold's export.
    def probabilities(fold, table):
        classify = transformers.pipeline("text-classification", f"{whole}/folds/{fold}/model")
        texts = classify.tokenizer(
            list(zip(table["first"], table["second"], strict=True)),
            padding=True,
            return_tensors="pt",
        )
        return classify.model(**texts).logits.softmax(1).detach().numpy()

    held = found["fold"] == 2
    np.testing.assert_allclose(
        chances[held], probabilities(2, pd.DataFrame(train)[held]), atol=1e-4
    )
    own = json.loads((whole / "folds/2/metrics.json").read_text())
    assert each["log_loss"]["2"] == pytest.approx(own["log_loss"], 1e-4)
    submission = read(whole / "submission.csv")
    assert list(submission) == list(sample) and submission["pair_id"].tolist() == sample["pair_id"]
    mean = np.mean([probabilities(fold, pd.DataFrame(test)) for fold in "123"], axis=0)
    np.testing.assert_allclose(submission[["Cat", "dog", "পাখি"]], mean[[2, 0, 1]], atol=1e-4)

    kill = functools.partial(kills.die_writing, "2/checkpoints/.step-000000015.*")
    killed = cells.Run("05", tmp_path / "killed", values, before=kill)
    killed.process.join(600)
    assert killed.process.exitcode == -signal.SIGKILL
    resuming = values | {"RESUME_FROM": str(killed.folder)}
    printed = cells.Run("05", resumed := tmp_path / "resumed", resuming).finish()
    assert "Fold 1 of 3 is finished" in printed and "Resuming after step 10" in printed
    for name in ("submission.csv", "predictions.csv", "metrics.json"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()
    assert not list(resumed.glob("folds/*/checkpoints"))

    with pytest.raises(RuntimeError, match="BATCH_SIZE was 8 and is now 4"):
        cells.Run("05", tmp_path / "unlike", resuming | {"BATCH_SIZE": 4}).finish()

    cells.Run("05", tmp_path / "offline", later(files, str(whole)), environment=OFFLINE).finish()
    offline = read(tmp_path / "offline/submission.csv")  # In batches of another shape.
    pd.testing.assert_frame_equal(offline, submission, rtol=0, atol=1e-6)


def test_regression_on_two_targets_and_the_mean_of_two_kinds_of_model(tmp_path):
    texts = ["a" * 5, "b" * 5] * 20
    train = {"text": texts, "low": np.tile([2.0, 3], 20) + np.arange(40) / 400, "high": 100.5}
    test = {"id": ["x", "y"], "text": texts[:2]}
    files = write_files(tmp_path, train, test, {"id": ["y", "x"], "high": 0, "low": 0})
    values = TINY | files | {"LABEL_COLUMN": '["low", "high"]', "STEPS": 40, "MONITOR": "rmse"}
    values |= {"VALID_DATA": files["TRAIN_DATA"], "CPU_DEVICES": 2}
    run = tmp_path / "run"
    with Path(files["TRAIN_DATA"]).open("a") as table:
        table.write("half,2.5,\nunlabelled,,\n")
    assert "PROBLEM is regression" in cells.Run("05", run, values).finish()
    rejected = pd.read_csv(run / "rejected.csv")[["line", "reason"]].drop_duplicates()
    assert rejected.to_numpy().tolist() == [[42, "some labels are missing"], [43, "no label"]]
    history, alone = pd.read_csv(run / "history.csv"), read(run / "submission.csv")
    assert history["rmse"][0] == pytest.approx(np.std(train["low"]) / 2, abs=0.02)  # At the means.
    np.testing.assert_allclose(alone[["high", "low"]], [[100.5, 3.05], [100.5, 2.05]], atol=0.15)

    names = {"id2label": {0: "high", 1: "low"}, "problem_type": "regression"}
    helpers.save_roberta(tmp_path / "other", "Bert", **names)
    theirs = transformers.pipeline("text-classification", str(tmp_path / "other"), top_k=None)
    other = pd.DataFrame([{e["label"]: e["score"] for e in row} for row in theirs(texts[1::-1])])
    both = later(files, [str(run), str(tmp_path / "other")])
    cells.Run("05", tmp_path / "mean", both, environment=OFFLINE).finish()
    found = read(tmp_path / "mean/submission.csv")[["high", "low"]]
    np.testing.assert_allclose(found, (alone[list(found)] + other[list(found)]) / 2, atol=1e-4)


def test_t5_hands_in_its_samples_and_remembers_its_prefix(tmp_path):
    train = {"source": [f"row {n}" for n in range(24)], "answer": ["yes, it is", "no"] * 12}
    test = {"Key": ["a", "b", "c"], "source": ["row 1", "", "another"]}
    files = write_files(tmp_path, train, test, {"Key": ["c", "a", "b"], "Predicted": "text"})
    sampling = {"DECODING": "sample", "NUM_SAMPLES": 3, "NUM_BUCKETS": 1, "BATCH_SIZE": 8}
    values = TINY | files | sampling | {"TASK": "pairs", "PREFIX": "ask: ", "STEPS": 2}
    values |= {"INPUT_COLUMN": "source", "TARGET_COLUMN": "answer", "MAX_TARGET_TOKENS": 8}
    printed = cells.Run("04", run := tmp_path / "run", values).finish()
    # A space, ten characters and the end.
    assert "the longest at 12 tokens. They are not trained on" in printed
    scores = json.loads((run / "metrics.json").read_text())
    assert scores["cut_outputs"] <= 3 < scores["test_cut_outputs"] <= 9  # The model is random.
    assert f"{scores['test_cut_outputs']} of the 9 generated texts reached the limit" in printed
    tried = read(run / "attempts.csv").pivot(index="id", columns="attempt", values="prediction")
    assert tried.shape == (3, 3) and (tried.nunique(axis=1) == 3).all()
    submission = read(run / "submission.csv")
    assert submission.to_dict("list") == {
        "Key": list("cab"),
        "Predicted": list(tried[1][list("cab")]),
    }

    again = later(files, str(run)) | sampling
    printed = cells.Run("04", tmp_path / "offline", again, environment=OFFLINE).finish()
    assert "PREFIX is 'ask: '" in printed
    later_scores = json.loads((tmp_path / "offline/metrics.json").read_text())
    assert later_scores == {"cut_outputs": scores["test_cut_outputs"]}
    for name in ("submission.csv", "attempts.csv", "test_predictions.csv"):
        assert (tmp_path / "offline" / name).read_bytes() == (run / name).read_bytes()


@pytest.mark.parametrize("notebook", ["04", "05"])
def test_an_id_that_the_test_set_lacks_stops_the_run_before_training(tmp_path, notebook):
    train = {"input": list("abcd"), "text": list("abcd"), "target": "x", "label": list("xyxy")}
    test = {"id": [1], "input": "a", "text": "a"}
    files = write_files(tmp_path, train, test, {"id": [1, 2], "y": "x"})
    values = files | {"MODEL": "tiny"} | ({"TASK": "pairs"} if notebook == "04" else {})
    with pytest.raises(RuntimeError, match="has 1 ids that TEST_DATA lacks: '2'"):
        cells.Run(notebook, tmp_path / "run", values).finish()
    assert not (tmp_path / "run").exists()
