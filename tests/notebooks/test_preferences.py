"""A competition of prompts, two answers and votes: a decoder with LoRA, on the user's own folds."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import scipy.special
import transformers

from benchmarks import cells
from tests import live, support
from tests.text import helpers

TEXTS, SHARES = ["prompt", "response_a", "response_b"], ["winner_a", "winner_b", "winner_tie"]


def synthetic_votes(rows, first_id=0):
    """The last answer's mark decides the shares."""
    marks = np.resize([0, 1, 2], rows)
    table = pd.DataFrame(0.1 + 0.7 * np.eye(3)[marks], columns=SHARES).round(2)
    table["id"] = first_id + np.arange(rows)
    table["prompt"] = [f"Question {number}" + " and so on" * (number % 9) for number in table["id"]]
    answers = {"response_a": "Perhaps", "response_b": [f"So{'!?.'[mark]}" for mark in marks]}
    return table.assign(**answers, kfold=np.arange(rows) % 2)


def test_it_trains_sharded_resumes_and_predicts_later_as_transformers_does(tmp_path):
    helpers.save_decoder(tmp_path / "qwen")
    train, test = synthetic_votes(48), synthetic_votes(5, 100)[["id", *TEXTS]]
    sample = test[["id"]].assign(**dict.fromkeys(SHARES, 1 / 3))
    for name, table in {"train": train, "test": test, "sample": sample}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    later = {"TEST_DATA": str(tmp_path / "test.csv"), "NUM_BUCKETS": 1}
    later |= {"SAMPLE_SUBMISSION": str(tmp_path / "sample.csv")}
    values = later | {"MODEL": str(tmp_path / "qwen"), "TRAIN_DATA": str(tmp_path / "train.csv")}
    values |= {"TEXT_COLUMN": TEXTS, "LABEL_COLUMN": SHARES, "FOLD_COLUMN": "kfold"}
    values |= {"LORA_RANK": 2, "LEARNING_RATE": 0.01, "STEPS": 40, "EVALUATE_EVERY": 20}
    values |= {"MAX_INPUT_TOKENS": 40, "BATCH_SIZE": 8, "SHARD_WEIGHTS": True, "CPU_DEVICES": 2}
    values |= {"PRECISION": "bfloat16"}
    cells.Run("05", run := tmp_path / "run", values).finish()

    scores, table = (
        json.loads((run / "metrics.json").read_text()),
        pd.read_csv(run / "predictions.csv"),
    )
    assert table["fold"].tolist() == train["kfold"].tolist()
    said = table[[f"probability_{name}" for name in SHARES]].to_numpy()
    assert scores["log_loss"] == pytest.approx(-(train[SHARES] * np.log(said)).sum(axis=1).mean())
    # No model can beat the shares' own entropy, 0.639.
    assert 0.639 < scores["log_loss"] < 0.75 and scores["fold_0_accuracy"] == 1
    resumed = values | {"RESUME_FROM": str(run), "TEXT_COLUMN": None}
    assert "Fold 2 of 2 is finished" in cells.Run("05", tmp_path / "on", resumed).finish()

    # The manual's blend, of one fold alone and of both.
    page = (support.ROOT / "docs/competitions.md").read_text()
    (blend,) = re.findall(r"```python\n(WEIGHTS.*?)```", page, re.S)
    folds = [run / f"folds/{number}/model" for number in (1, 2)]
    with live.Kernel(tmp_path) as kernel:
        kernel.open("05", **later, MODEL=[str(folds[0]), str(run)], OUTPUT_DIR="later")
        kernel.cells[kernel.cells.index(kernel.cell("corpus.splits"))] += "\n" + blend
        assert "Nothing was trained" in kernel.run(may_fail=True).text
    expected, short = 0, test["prompt"].str.len() <= 28
    for folder, share in zip(folds, (0.7 + 0.15, 0.15), strict=True):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        texts = [tokenizer.eos_token.join(row) for row in test[short][TEXTS].to_numpy()]
        model = support.load_strictly(transformers.Qwen2ForSequenceClassification, folder)
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach()
        expected += share * scipy.special.softmax(logits.numpy(), axis=1)
    submitted = pd.read_csv(tmp_path / "later/submission.csv")
    assert list(submitted) == list(sample) and short.sum() > 0
    np.testing.assert_allclose(submitted[short][SHARES], expected, atol=1e-5)
